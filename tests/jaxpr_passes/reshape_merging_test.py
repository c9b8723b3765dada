from absl.testing import absltest
from jax import lax

from jaxort.jaxpr_passes.reshape_merging import merge_reshapes
from tests.jaxpr_passes.harness import apply_rule, sample_floats


def count_reshapes(function):
    return apply_rule(merge_reshapes, function, sample_floats(4, 6))["reshape"]


class ReshapeMergingTest(absltest.TestCase):
    def test_consecutive_reshapes_are_merged(self):
        self.assertEqual(count_reshapes(lambda x: x.reshape(2, 12).reshape(24).reshape(3, 8)), 1)

    def test_reshape_that_permutes_is_kept(self):
        self.assertEqual(count_reshapes(lambda x: lax.reshape(x, (24,), (1, 0)).reshape(3, 8)), 2)
        self.assertEqual(count_reshapes(lambda x: lax.reshape(x.reshape(3, 8), (24,), (1, 0))), 2)

    def test_reshapes_around_arithmetic_are_kept(self):
        self.assertEqual(count_reshapes(lambda x: (-x.reshape(24)).reshape(3, 8)), 2)
