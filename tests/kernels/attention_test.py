import numpy as np
from absl.testing import parameterized

from jaxort.kernels.attention import attention
from tests import models
from tests.kernels import harness


class AttentionTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference(self, target):
        rng = np.random.default_rng(0)
        for batch, queries, keys, heads, size, value_size, bias_shape in [
            (2, 13, 70, 2, 10, 21, (2, 1, 1, 70)),
            (1, 29, 5, 1, 8, 3, (29, 5)),
            (1, 1, 33, 3, 16, 64, None),
        ]:
            q = models.sample_array(rng, (batch, queries, heads, size))
            k, v = (models.sample_array(rng, (batch, keys, heads, n)) for n in (size, value_size))
            bias = bias_shape and np.where(
                rng.random(bias_shape) < 0.2, -np.inf, models.sample_array(rng, bias_shape)
            )
            substitute = np.float32(0.25) if batch == 1 else None
            if bias is not None:
                bias[1] = -np.inf
            harness.assert_matches_reference(
                attention,
                harness.make_cpu_backend(target),
                q,
                k,
                v,
                np.float32(0.7),
                bias,
                substitute,
            )
