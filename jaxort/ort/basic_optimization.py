"""onnxruntime's basic optimization level, for a model that is saved as standard ONNX.

- Nodes whose inputs are all constants are folded, and Identity nodes are removed.
- BatchNormalization is folded into the preceding Conv.

Unlike the passes, this reads float weights. It does not modify subgraphs.
"""

import numpy as np
import onnx_ir as ir

from jaxort import errors, jax_internals
from jaxort.graph import nodes
from jaxort.kernels.backends import KernelConfig
from jaxort.lowering.step_builder import build_step
from jaxort.ops.context import LoweringContext
from jaxort.passes import constant_lifting, rewriting


def apply_basic_optimizations(model: ir.Model) -> None:
    graph = model.graph
    graph.sort()
    constant_lifting.lift_constants(graph, ())
    for node in list(graph):
        if any(value.is_graph_output() for value in node.outputs):
            _fold_batch_norm(graph, node)
        elif (node.domain, node.op_type) == ("", "Identity"):
            node.outputs[0].replace_all_uses_with(nodes.get_inputs(node)[0])
            graph.remove(node, safe=True)
        elif not _try_fold_node(graph, node):
            _fold_batch_norm(graph, node)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output()):
            del graph.initializers[name]


def _is_constant(value: ir.Value | None) -> bool:
    """Returns whether `value` is omitted, or is an initializer that no feed can override."""
    return value is None or (value.const_value is not None and not value.is_graph_input())


def _try_fold_node(graph: ir.Graph, node: ir.Node) -> bool:
    """Replaces `node` with its results if they are constant, and returns whether it did.

    DequantizeLinear is never folded, since it marks a weight as quantized.
    """
    operator = nodes.get_operator(node)
    is_excluded = operator.is_composite or operator.is_custom or operator.has_keyword("rng_state")
    if is_excluded or nodes.get_subgraphs(node) or node.op_type == "DequantizeLinear":
        return False
    if not all(map(_is_constant, node.inputs)):
        return False
    arguments = [value and nodes.read_initializer(value) for value in node.inputs]
    try:
        with jax_internals.use_default_config():
            results = build_step(node, id).run(
                arguments, LoweringContext(KernelConfig(kernels="xla")), prefer_numpy=True
            )
    except errors.Error:  # Running the model reports the error.
        return False
    if not all(hasattr(y, "dtype") for y in results):
        return False
    for output, y in zip(node.outputs, results, strict=False):
        if output.uses():
            folded = nodes.add_constant(graph, output.name or "", nodes.to_tensor(np.array(y)))
            output.replace_all_uses_with(folded)
    graph.remove(node, safe=True)
    return True


def _fold_batch_norm(graph: ir.Graph, norm: ir.Node) -> None:
    if (norm.domain, norm.op_type) != ("", "BatchNormalization") or len(norm.outputs) > 1:
        return
    x, *parameters = nodes.get_inputs(norm)
    conv = rewriting.match_producer(x, "Conv")
    if conv is None or conv.domain or rewriting.match_only_consumer(x, norm.op_type) is not norm:
        return
    has_constant_weights = all(map(_is_constant, [*conv.inputs[1:], *parameters]))
    if not has_constant_weights or norm.attributes.get_int("training_mode"):
        return
    scale, shift, mean, variance = (
        nodes.read_initializer(each).astype(float) for each in parameters
    )
    w, *bias = map(nodes.read_initializer, nodes.get_inputs(conv)[1:])
    if scale.shape != w.shape[:1]:
        return
    factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    folded = (w.T * factor).T, ((bias[0] if bias else 0) - mean) * factor + shift
    conv.resize_inputs(3)
    for index, (suffix, y) in enumerate(zip(("weight", "bias"), folded, strict=True), 1):
        tensor = ir.tensor(np.ascontiguousarray(y, w.dtype))
        conv.replace_input_with(index, nodes.add_constant(graph, f"{conv.name}_{suffix}", tensor))
    (result,) = norm.outputs
    x.name, x.type, x.shape = result.name, result.type, result.shape
    result.replace_all_uses_with(x, replace_graph_outputs=True)
    graph.remove(norm, safe=True)
