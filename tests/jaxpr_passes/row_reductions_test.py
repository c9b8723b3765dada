from absl.testing import absltest

from jaxort.jaxpr_passes.row_reductions import inline_fusible_reduction
from jaxort.kernels import rows
from jaxort.pallas_cpu import spans
from tests.jaxpr_passes.harness import CONFIG, apply_rule, sample_span


def count_reductions(function):
    """Returns the number of reductions of `function(x)` by the kernel, and by XLA."""

    def sum_rows(x):
        return rows.try_reduce_rows(CONFIG, "sum", function(spans.to_arrays(x)), (1,))

    counts = apply_rule(inline_fusible_reduction, sum_rows, sample_span(4, 64))
    return counts["reduce_rows"], counts["reduce_sum"]


class RowReductionsTest(absltest.TestCase):
    def test_reduction_of_fusible_operand_is_inlined(self):
        self.assertEqual(count_reductions(abs), (0, 1))

    def test_reduction_of_materialized_operand_keeps_kernel(self):
        self.assertEqual(count_reductions(lambda x: x.reshape(8, 32)), (1, 0))
