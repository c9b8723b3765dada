"""Rewrites operators between DequantizeLinear and QuantizeLinear nodes to run on the integers.

- Conv, MatMul and Gemm of dequantized 8-bit operands become QLinearConv, QLinearMatMul and QGemm.
  The activations must be quantized per tensor, and the weights per tensor or per output channel.
- A bias is added to the accumulator if it is dequantized int32 with the accumulator's scale.
  Otherwise, or if no QuantizeLinear follows, the result is float32.
- A node whose int32 accumulator could overflow is not rewritten.
- A pair with equal parameters is removed around an operator that only moves or selects elements.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.ops.standard.quantization import MAX_PRODUCT
from jaxort.passes import rewriting

_8_BIT_DTYPES = (ir.DataType.INT8, ir.DataType.UINT8)
_DATA_MOVEMENT_OP_TYPES = (
    "Flatten",
    "MaxPool",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def fuse_qdq(graph: ir.Graph) -> None:
    for node in rewriting.iter_nodes(graph, *_DATA_MOVEMENT_OP_TYPES):
        _remove_qdq_pair(node)
    for node in rewriting.iter_nodes(graph, "Conv", "MatMul", "Gemm"):
        _fuse_contraction(node)


def _get_scale_and_zero_point(node: ir.Node) -> list[ir.Value | None]:
    return [rewriting.get_input(node, 1), rewriting.get_input(node, 2)]


def _match_dequantizer(
    value: ir.Value | None, types: tuple[ir.DataType, ...] = _8_BIT_DTYPES
) -> ir.Node | None:
    node = rewriting.match_producer(value, "DequantizeLinear")
    if node is None or node.attributes.get_int("block_size"):
        return None
    x, scale, *_ = nodes.get_inputs(node)
    return (
        node
        if x.dtype in types and scale.dtype == node.outputs[0].dtype == ir.DataType.FLOAT
        else None
    )


def _match_quantizer(value: ir.Value) -> ir.Node | None:
    """Returns the only consumer of `value` if it is a per-tensor 8-bit QuantizeLinear, or None."""
    consumer = rewriting.match_only_consumer(value, "QuantizeLinear")
    if consumer is None or consumer.inputs[0] is not value:
        return None
    is_per_tensor = consumer.attributes.keys() <= {"axis", "saturate"} and rewriting.is_elementwise(
        consumer
    )
    return consumer if is_per_tensor and consumer.outputs[0].dtype in _8_BIT_DTYPES else None


def _remove_qdq_pair(node: ir.Node) -> None:
    dequantizer = _match_dequantizer(node.inputs[0])
    quantizers = [each for each in map(_match_quantizer, node.outputs) if each]
    if dequantizer is None or len(quantizers) < len(node.outputs):
        return
    if all(_is_inverse(quantizer, dequantizer) for quantizer in quantizers):
        node.replace_input_with(0, dequantizer.inputs[0])
        for result, quantizer in zip(node.outputs, quantizers, strict=True):
            result.type = quantizer.outputs[0].type
            rewriting.replace_value(quantizer.outputs[0], result)


def _is_inverse(quantizer: ir.Node, dequantizer: ir.Node) -> bool:
    for first, second in zip(
        _get_scale_and_zero_point(dequantizer), _get_scale_and_zero_point(quantizer), strict=True
    ):
        a, b = nodes.get_constant(first), nodes.get_constant(second)
        if (first, second) != (None, None) and (a is None or b is None or not np.array_equal(a, b)):
            return False
    is_monotonic = nodes.get_constant(dequantizer.inputs[1]) > 0  # type: ignore[operator]
    return (
        bool(is_monotonic) and nodes.get_inputs(dequantizer)[0].dtype == quantizer.outputs[0].dtype
    )


def _fuse_contraction(node: ir.Node) -> None:
    x, w = _match_dequantizer(node.inputs[0]), _match_dequantizer(node.inputs[1])
    if (
        x is None
        or w is None
        or not rewriting.is_elementwise(x)
        or not _is_per_output_channel(w, node)
    ):
        return
    attributes = nodes.get_attributes(node)
    if attributes.pop("beta", 1) != 1 or attributes.get("alpha", 1) != 1:
        return
    if (headroom := _measure_headroom(node, w)) is None or headroom < 0:
        return
    float_bias = rewriting.get_input(node, 2)
    bias = None if float_bias is None else _match_integer_bias(float_bias, x, w, headroom)
    y = _match_quantizer(node.outputs[0]) if bias is not None or float_bias is None else None
    operands = [
        x.inputs[0],
        *_get_scale_and_zero_point(x),
        w.inputs[0],
        *_get_scale_and_zero_point(w),
    ]
    output_parameters = _get_scale_and_zero_point(y) if y else [None, None]
    last_node = y or node  # The output scale may be computed after `node`.
    match node.op_type:
        case "Conv":
            fused = rewriting.insert_node(
                last_node, "QLinearConv", [*operands, *output_parameters, bias], **attributes
            )
        case "Gemm":
            inputs = [*operands, bias, *output_parameters]
            fused = rewriting.insert_node(
                last_node, "QGemm", inputs, domain="com.microsoft", **attributes
            )
        case _:
            fused = rewriting.insert_node(
                last_node, "QLinearMatMul", [*operands, *output_parameters]
            )
    fused.name = node.name
    (output,) = fused.outputs
    if float_bias is not None and bias is None:
        output.shape = node.outputs[0].shape
        spatial_axes = range(1, (nodes.get_rank(w.outputs[0]) or 0) - 1)
        output = rewriting.emit_op(
            node, "Add", output, rewriting.emit_unsqueeze(node, float_bias, spatial_axes)
        )
    rewriting.replace_value(last_node.outputs[0], output)


def _is_per_output_channel(dequantizer: ir.Node, node: ir.Node) -> bool:
    rank = nodes.get_rank(dequantizer.outputs[0])
    if rank is None or rewriting.is_elementwise(dequantizer):
        return rank is not None
    outputs_first = node.op_type == "Conv" or node.attributes.get_int("transB")
    axis = dequantizer.attributes.get_int("axis", 1)
    return rank > 1 and axis % rank == (0 if outputs_first else rank - 1)


def _measure_headroom(node: ir.Node, w: ir.Node) -> int | None:
    """Returns the largest bias that cannot overflow int32, or None if that is unknown."""
    shape: list[Any] = list(w.outputs[0].shape or ())
    if node.op_type == "Conv":
        contracted = shape[1:]
    else:
        contracted = shape[-1:] if node.attributes.get_int("transB") else shape[-2:][:1]
    if all(isinstance(size, int) for size in contracted):
        return np.iinfo(np.int32).max - MAX_PRODUCT * math.prod(contracted)
    return 0 if node.op_type == "MatMul" else None  # QLinearMatMul checks when it is traced.


def _match_integer_bias(bias: ir.Value, x: ir.Node, w: ir.Node, headroom: int) -> ir.Value | None:
    """Returns the int32 values of `bias` if they can be added to the accumulator, or None."""
    node = _match_dequantizer(bias, (ir.DataType.INT32,))
    if node is None:
        return None
    scale, zero_point = _get_scale_and_zero_point(node)
    x_scale, w_scale, bias_scale = (
        nodes.get_constant(value) for value in (x.inputs[1], w.inputs[1], scale)
    )
    offset = np.zeros(()) if zero_point is None else nodes.get_constant(zero_point)
    if x_scale is None or w_scale is None or bias_scale is None or offset is None or offset.any():
        return None
    if (quantized := nodes.get_constant(node.inputs[0])) is None or (
        abs(np.int64(quantized)) > headroom
    ).any():
        return None
    has_accumulator_scale = bias_scale.size in (1, w_scale.size) and np.allclose(
        bias_scale, x_scale * w_scale, rtol=1e-6, atol=0
    )
    return node.inputs[0] if has_accumulator_scale else None
