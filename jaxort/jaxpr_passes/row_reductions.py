"""Leaves a reduction to XLA unless its operand is in memory, so that XLA can fuse the two."""

from jax.extend.core import jaxpr_as_fun

from jaxort.jaxpr_passes.materialization import is_materialized
from jaxort.jaxpr_rewriter import Operation, Replacement
from jaxort.kernels import rows
from jaxort.pallas_cpu.spans import Span


def inline_fusible_reduction(op: Operation) -> Replacement | None:
    if (call := rows.REDUCE_ROWS.match_call(op)) is None:
        return None
    (x,) = call.arguments
    if isinstance(x, Span) or is_materialized(x):
        return None
    return Replacement(jaxpr_as_fun(op.params["reference"]), op.operands)
