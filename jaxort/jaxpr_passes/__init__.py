"""Rewrites that depend on sizes, which no pass over the ONNX graph knows.

They run on a stage's jaxpr, before padding, so that exact and padded programs share them. Each
module has one rule for `jaxpr_rewriter`.
"""

from jax.extend.core import Jaxpr

from jaxort.jaxpr_passes.materialization import resolve_materialization
from jaxort.jaxpr_passes.reshape_merging import merge_reshapes
from jaxort.jaxpr_passes.row_reductions import inline_fusible_reduction
from jaxort.jaxpr_passes.separable_fusion import fuse_separable_convolution
from jaxort.jaxpr_passes.span_forwarding import forward_spans
from jaxort.jaxpr_passes.transpose_merging import merge_transposes
from jaxort.jaxpr_rewriter import rewrite_jaxpr

_RULES = (
    merge_reshapes,
    merge_transposes,
    resolve_materialization,
    fuse_separable_convolution,
    inline_fusible_reduction,
    forward_spans,
)


def optimize_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    return rewrite_jaxpr(jaxpr, _RULES)
