import numpy as np
from absl.testing import parameterized

from tests import models


class ResizeTest(parameterized.TestCase):
    @parameterized.product(
        mode=["nearest", "linear", "cubic"],
        coordinates=["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"],
    )
    def test_matches_onnxruntime_with_dynamic_shapes(self, mode, coordinates):
        rng = np.random.default_rng(0)
        images = [
            models.sample_array(rng, (1, 2, *size)) for size in [(4, 5), (7, 9), (13, 6), (20, 31)]
        ]
        for target in ([np.float32([1, 1, 2, 0.7])], [None, np.array([1, 2, 9, 4])]):
            model, _ = models.make_node_model(
                "Resize",
                [images[0], None, *target],
                fed=[0],
                mode=mode,
                coordinate_transformation_mode=coordinates,
            )
            calls = [{"x0": image} for image in images]
            models.assert_agrees_on_all_feeds(models.clear_input_sizes(model), calls)
