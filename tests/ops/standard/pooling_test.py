import numpy as np
from absl.testing import parameterized

from tests import models


class PoolingTest(parameterized.TestCase):
    @parameterized.parameters(range(12))
    def test_random_windows(self, seed):
        rng = np.random.default_rng(seed)
        rank = seed % 3 + 1
        kernel, strides, dilations = (
            rng.integers(2, 4, rank),
            rng.integers(1, 4, rank),
            rng.integers(1, 3, rank),
        )
        x = models.sample_array(rng, (2, 3, *((kernel - 1) * dilations + rng.integers(1, 6, rank))))
        window = {
            "kernel_shape": kernel.tolist(),
            "strides": strides.tolist(),
            "dilations": dilations.tolist(),
            "pads": rng.integers(0, 2, 2 * rank).tolist(),
            "ceil_mode": seed % 2,
        }
        models.assert_agrees(
            *models.make_node_model("MaxPool", [x], outputs=2, storage_order=seed // 6, **window)
        )
        models.assert_agrees(
            *models.make_node_model("AveragePool", [x], count_include_pad=seed // 6, **window)
        )
