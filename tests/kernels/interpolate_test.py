import jax
import numpy as np
from absl.testing import parameterized

from jaxort.kernels.interpolate import interpolate
from tests import models
from tests.kernels import harness


def make_operands(channel_count, positions=(5, 7)):
    rng, shape = np.random.default_rng(0), (2, 6, 9, channel_count)
    indices = [
        rng.integers(-1, size, (tap_count, *positions), np.int32)
        for size, tap_count in zip(shape, (1, 2, 4), strict=False)
    ]
    weights = [models.sample_array(rng, x.shape) for x in indices[1:]]
    return models.sample_array(rng, shape), indices, weights


class InterpolateTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference(self, target):
        cpu = harness.make_cpu_backend(target)
        harness.assert_matches_reference(interpolate, cpu, *make_operands(131))

    def test_tap_outside_the_image_reads_zero_beside_infinity(self):
        image, indices, weights = make_operands(3)
        indices[1][:] = -1
        cpu = harness.make_cpu_backend(harness.HOST_TARGET)
        y = interpolate.cpu(cpu, *jax.device_put((np.full_like(image, np.inf), indices, weights)))
        np.testing.assert_array_equal(y, np.zeros((5, 7, 3)))

    @parameterized.parameters(0, 2)
    def test_roi_align_on_changing_shapes(self, sampling_ratio):
        model = models.parse_model(f"""
            (float[2, 20, h, w] x, float[n, 4] rois, int64[n] i) => (float[n, 20, 3, 2] y) {{
              y = RoiAlign<output_height=3, output_width=2, sampling_ratio={sampling_ratio}>(
                x, rois, i)
            }}""")
        rng = np.random.default_rng(0)
        calls = [
            {
                "x": models.sample_array(rng, (2, 20, height, width)),
                "rois": np.sort(rng.uniform(-3, 14, (count, 2, 2)), 1).reshape(-1, 4).astype("f"),
                "i": rng.integers(0, 2, count),
            }
            for height, width, count in [(9, 12, 5), (11, 10, 7), (10, 11, 6)]
        ]
        models.assert_agrees_on_all_feeds(model, calls)
