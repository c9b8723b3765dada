from absl.testing import absltest

from jaxort.jaxpr_passes.transpose_merging import merge_transposes
from tests.jaxpr_passes.harness import apply_rule, sample_floats


def count_transposes(function):
    return apply_rule(merge_transposes, function, sample_floats(2, 3, 4, 5))["transpose"]


def to_tokens(x):
    return x.transpose(0, 2, 3, 1).reshape(2, 20, 3)


class TransposeMergingTest(absltest.TestCase):
    def test_consecutive_transposes_are_composed(self):
        count = count_transposes(lambda x: x.transpose(0, 2, 3, 1).transpose(1, 0, 2, 3))
        self.assertEqual(count, 1)

    def test_inverse_transposes_cancel_across_reshape(self):
        self.assertEqual(count_transposes(lambda x: to_tokens(x).transpose(0, 2, 1)), 0)

    def test_other_transposes_across_reshape_are_kept(self):
        self.assertEqual(count_transposes(lambda x: to_tokens(x).transpose(1, 0, 2)), 2)
        self.assertEqual(count_transposes(lambda x: to_tokens(x).reshape(2, 6, 10).mT), 2)
