import numpy as np
from absl.testing import parameterized

from tests import models


class QuantizationTest(parameterized.TestCase):
    @parameterized.parameters((None,), ([0],), ([],))
    def test_quantize_uses_correctly_rounded_division(self, fed):
        y = models.run_node(
            "QuantizeLinear", [np.full(64, 45.5, np.float32), np.float32(7)], fed=fed
        )
        np.testing.assert_array_equal(y, np.full(64, 6))

    def test_per_axis_quantization_on_axis_0(self):
        inputs = [np.full((2, 2), 10, np.float32), np.float32([1, 4]), np.int8([0, -1])]
        self.assertEqual(
            models.run_node("QuantizeLinear", inputs, axis=0).tolist(), [[10, 10], [1, 1]]
        )

    @parameterized.parameters((0, 0), (1, 0), (0, 5), (1, -9))
    def test_dynamic_quantization_matches_onnxruntime(self, scale, offset):
        x = scale * models.sample_array(np.random.default_rng(0), (33, 1001)) + offset
        models.assert_agrees(
            *models.make_node_model("DynamicQuantizeLinear", [x], outputs=3), tolerance=0
        )
