import numpy as np
from absl.testing import parameterized

from tests import models


class ScatterFusionTest(parameterized.TestCase):
    @parameterized.parameters(
        ((3, 1, 1), (3, 4, 5), ""),
        ((3, 1, 1), (3, 4, 5), '<reduction = "add">'),
        ((3, 1, 1), (3, 2, 5), ""),
        ((3, 1), (6, 3, 5), "<axis = 1>"),
        ((1, 4, 1), (3, 4, 5), '<reduction = "add">'),
    )
    def test_matches_onnxruntime(self, index_shape, update_shape, attributes):
        rng = np.random.default_rng(0)
        feeds = {
            "x": models.sample_array(rng, (6, 4, 5)),
            "i": np.resize([2, -1, 0], index_shape),
            "u": models.sample_array(rng, update_shape),
        }
        inputs = f"float[6, 4, 5] x, int64{list(index_shape)} i, float{list(update_shape)} u"
        model = models.parse_model(
            f"""({inputs}) => (y) {{
                s = Shape(u)  e = Expand(i, s)  y = ScatterElements{attributes}(x, e, u)
            }}"""
        )
        steps = models.count_device_steps(models.assert_agrees(model, feeds))
        self.assertEqual(steps["Expand"], 0)
