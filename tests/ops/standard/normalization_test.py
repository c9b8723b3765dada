import numpy as np
from absl.testing import parameterized

from tests import models


class NormalizationTest(parameterized.TestCase):
    @parameterized.parameters(11, 13)
    def test_softmax_flattens_before_opset_13(self, opset):
        models.assert_node_agrees(
            "Softmax",
            [models.sample_array(np.random.default_rng(0), (2, 3, 4))],
            axis=1,
            opset=opset,
        )

    @parameterized.product(axis=[-1, 1], dtype=[np.float32, np.float64])
    def test_layer_normalization(self, axis, dtype):
        rng, shape = np.random.default_rng(0), (3, 5, 41)
        inputs = [models.sample_array(rng, s, dtype) for s in (shape, shape[axis:], shape[axis:])]
        models.assert_node_agrees("LayerNormalization", inputs, axis=axis)
