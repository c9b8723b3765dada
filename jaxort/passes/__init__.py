"""Graph rewrites, one per file. No pass changes what the model computes, except for rounding."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from jaxort.passes import (
    attention_fusion,
    batch_norm_expansion,
    cache_externalization,
    channels_last,
    constant_folding,
    conv_transpose_decomposition,
    dead_code_elimination,
    epilogue_fusion,
    float_widening,
    gemm_reshape_fusion,
    group_norm_fusion,
    layer_norm_fusion,
    pad_fusion,
    past_externalization,
    pow_expansion,
    qdq_fusion,
    scatter_fusion,
    weight_packing,
)


class _GraphPass(ir.passes.InPlacePass):
    """Applies `rewrite` to a model's main graph, and then eliminates dead code."""

    def __init__[*Ts](self, rewrite: Callable[[ir.Graph, *Ts], None], *arguments: *Ts) -> None:
        self._name = rewrite.__name__
        self._rewrite: Callable[[ir.Graph], None] = lambda graph: rewrite(graph, *arguments)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self._rewrite(model.graph)
        dead_code_elimination.eliminate_dead_code(model.graph)
        # Passes run once and not to a fixed point, so they do not track their changes.
        return ir.passes.PassResult(model, modified=True)

    def __repr__(self) -> str:
        return self._name


def run_passes(
    graph: ir.Graph,
    evaluate_node: constant_folding.NodeEvaluator,
    *,
    use_channels_last: bool,
    weight_layout: str | None,
    use_external_caches: bool = False,
) -> None:
    """Runs the optimization passes on a placed graph, but not on its subgraphs."""
    sequence = ir.passes.Sequential(
        _GraphPass(constant_folding.fold_constants, evaluate_node),
        *([_GraphPass(float_widening.widen_floats)] if weight_layout == "panels" else []),
        *([_GraphPass(cache_externalization.externalize_caches)] if use_external_caches else []),
        _GraphPass(pow_expansion.expand_powers),
        _GraphPass(qdq_fusion.fuse_qdq),
        _GraphPass(pad_fusion.fuse_pads),
        _GraphPass(scatter_fusion.fuse_scatter_indices),
        _GraphPass(layer_norm_fusion.fuse_layer_norms),
        _GraphPass(group_norm_fusion.fuse_group_norms),
        _GraphPass(batch_norm_expansion.expand_batch_norms),
        _GraphPass(conv_transpose_decomposition.decompose_transposed_convolutions),
        _GraphPass(attention_fusion.fuse_attention),
        *([_GraphPass(channels_last.convert_to_channels_last)] if use_channels_last else []),
        *([_GraphPass(weight_packing.pack_weights, weight_layout)] if weight_layout else []),
        *([_GraphPass(past_externalization.externalize_pasts)] if use_external_caches else []),
        _GraphPass(gemm_reshape_fusion.fuse_gemm_reshapes),
        _GraphPass(epilogue_fusion.fuse_epilogues),
    )
    try:
        # onnx-ir's passes take a model. This one only wraps `graph`, and is never serialized.
        sequence(ir.Model(graph, ir_version=onnx.IR_VERSION))
    except ir.passes.PassError as wrapper:
        error = wrapper.__cause__ or wrapper  # Callers depend on the type that the pass raised.
        raise error from error.__cause__
