import numpy as np
from absl.testing import parameterized

from jaxort.kernels.linear_attention import compute_recurrence
from tests import models
from tests.kernels import harness


class LinearAttentionTest(parameterized.TestCase):
    @parameterized.parameters((None, None), (1, None), (None, 1), (6, 1))
    def test_matches_reference(self, gates, rates):
        rng = np.random.default_rng(0)
        rows = tuple(
            size and 0.5 * models.sample_array(rng, (5, 2, 3, copies, size))
            for copies, size in [(2, 6), (1, 6), (1, 70), (1, gates), (1, rates)]
        )
        state = models.sample_array(rng, (2, 3, 6, 70))
        harness.assert_matches_reference(
            compute_recurrence, harness.make_cpu_backend(harness.HOST_TARGET), state, rows
        )
