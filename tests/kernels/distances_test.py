import numpy as np
from absl.testing import parameterized

from jaxort.kernels.distances import squared_distances
from tests import models
from tests.kernels import harness


def make_operands(rows, columns, depth):
    rng = np.random.default_rng(0)
    return [models.sample_array(rng, (rows, depth)), models.sample_array(rng, (columns, depth))]


class DistancesTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference(self, target):
        harness.assert_matches_reference(
            squared_distances, harness.make_cpu_backend(target), *make_operands(23, 150, 37)
        )

    @parameterized.parameters((1, 1, 1), (3, 19, 4), (3001, 7, 33))
    def test_small_dimensions(self, *sizes):
        harness.assert_matches_reference(
            squared_distances, harness.make_cpu_backend(harness.HOST_TARGET), *make_operands(*sizes)
        )

    def test_padding_is_skipped(self):
        cpu, extents = harness.make_cpu_backend(harness.HOST_TARGET), [(64, 9), (80, 9)]
        harness.assert_skips_padding(squared_distances, cpu, make_operands(23, 70, 9), extents)

    def test_large_offset_causes_no_cancellation(self):
        a = np.full((2, 40), 1e4, np.float32)
        y = models.run_node("CDist", [a, a + 0.5], domain="com.microsoft")
        np.testing.assert_array_equal(y, np.full((2, 2), 10))
