"""Packs the weights of convolutions, matmuls and recurrent operators into the kernels' layout.

- A weight must be the same in every call, and have a dtype and a shape that the kernel supports.
- The new nodes depend only on weights, so weight preparation runs them.
"""

import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.graph.invariance import analyze_invariance
from jaxort.ops.registry import INTERNAL
from jaxort.passes import rewriting

_8_BIT_DTYPES = (ir.DataType.INT8, ir.DataType.UINT8)
_DTYPES_BY_LAYOUT = {
    "panels": (*_8_BIT_DTYPES, ir.DataType.FLOAT),
    "rows": (*_8_BIT_DTYPES, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16),
}


def pack_weights(graph: ir.Graph, layout: str) -> None:
    is_invariant = analyze_invariance(graph)
    packed: dict[tuple, ir.Value] = {}
    for node in list(graph):
        operator = nodes.get_operator(node)
        if not operator.contraction or not placement.is_rewritable(node):
            continue
        w = rewriting.get_weights(node)
        if (
            w.dtype not in _DTYPES_BY_LAYOUT[layout]
            or not is_invariant(w)
            or not _is_supported_by_kernel(node, w)
        ):
            continue
        attributes = {
            "layout": layout,
            "groups": node.attributes.get_int("group", 1),
            "transposed": operator.contraction == "matmul"
            and not node.attributes.get_int("transB"),
        }
        variadic_indices = range(len(operator.input_names), len(node.inputs))
        for position in (operator.weight_index, *variadic_indices):
            if (key := (source := node.inputs[position], *attributes.values())) not in packed:
                packed[key] = rewriting.emit_op(
                    node, "PackWeights", source, domain=INTERNAL, **attributes
                )
            node.replace_input_with(position, packed[key])
    for node in rewriting.iter_nodes(graph, "RNN", "GRU", "LSTM"):
        for position, w in enumerate(nodes.get_inputs(node)[1:3], 1):
            is_supported = w.dtype == ir.DataType.FLOAT and nodes.get_rank(w) == 3
            if is_supported and is_invariant(w):
                directions = rewriting.emit_op(
                    node, "PackDirections", w, domain=INTERNAL, layout=layout, cell=node.op_type
                )
                node.replace_input_with(position, directions)


def _is_supported_by_kernel(node: ir.Node, w: ir.Value) -> bool:
    if node.op_type == "PhasedConv":  # The decomposition has validated its weights.
        return True
    if w.shape is None or not nodes.get_element_count(w):
        return False
    if nodes.get_operator(node).contraction == "convolution":
        groups = node.attributes.get_int("group", 1)
        return len(w.shape) > 2 and groups > 0 and w.shape.numpy()[0] % groups == 0
    if node.op_type == "QLinearMatMul" and not _has_integer_zero_points(node):
        return False
    # The kernel supports only a per-tensor zero point for the left operand.
    zero_point = rewriting.get_input(node, 2) if w.dtype in _8_BIT_DTYPES else None
    return len(w.shape) == 2 and (zero_point is None or nodes.get_element_count(zero_point) == 1)


def _has_integer_zero_points(qlinear_matmul: ir.Node) -> bool:
    zero_points = (rewriting.get_input(qlinear_matmul, index) for index in (2, 5, 7))
    return all(x is None or x.dtype in _8_BIT_DTYPES for x in zero_points)
