"""Computes 16-bit floats in float32 on a CPU, which has no arithmetic for them.

- Matmuls, convolutions, normalizations and pools read float32 copies of their inputs, and a Cast
  rounds their results for other consumers.
- Continuous elementwise nodes and data movement are widened too if they read such a result. The
  Casts between them become dead code.
"""

import numpy as np
import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.graph.host_values import SHAPE_QUERY_OP_TYPES
from jaxort.passes import rewriting

_16_BIT_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_ALWAYS_WIDENED_OP_TYPES = frozenset(
    """Attention AveragePool BlockProduct Conv ConvTranspose Gemm GlobalAveragePool GlobalMaxPool
    GroupNormalization GroupQueryAttention GRU InstanceNormalization LayerNormalization LogSoftmax
    LSTM MatMul MaxPool MultiHeadAttention RMSNormalization RNN SimplifiedLayerNormalization
    Softmax""".split()  # noqa: SIM905
)
_PROPAGATING_OP_TYPES = frozenset(
    """BatchNormalization Concat DepthToSpace Expand Flatten Gather Pad Pow ReduceMean Reshape
    Resize RotaryEmbedding Slice Split Squeeze Tile Transpose Unsqueeze""".split()  # noqa: SIM905
)
_DISCONTINUOUS_OP_TYPES = ("Cast", "Ceil", "Floor", "Round", "Sign", "Shrink", "ThresholdedRelu")


def widen_floats(graph: ir.Graph) -> None:
    widened: dict[ir.Value, ir.Value] = {}  # Maps a 16-bit value to its float32 equivalent.
    for node in list(graph):
        if rewriting.match_op_type(node, "Cast"):
            _widen_cast(node, widened)
        elif _can_widen(node) and (
            node.op_type in _ALWAYS_WIDENED_OP_TYPES or widened.keys() & set(node.inputs)
        ):
            for index, value in enumerate(node.inputs):
                if value and value.dtype in _16_BIT_DTYPES:
                    node.replace_input_with(index, widened.get(value) or _widen_input(node, value))
            for result in node.outputs:
                if result.dtype in _16_BIT_DTYPES:
                    needs_rounding = not all(map(_can_read_unrounded, result.consumers()))
                    rounded = _widen_result(node, result)
                    widened[rounded] = _insert_upcast(rounded) if needs_rounding else result


def _can_widen(node: ir.Node) -> bool:
    if not placement.is_rewritable(node) or node.outputs[0].dtype not in _16_BIT_DTYPES:
        return False
    operator = nodes.get_operator(node)
    host_inputs = (rewriting.get_input(node, i) for i in operator.host_indices)
    if any(value and value.dtype in _16_BIT_DTYPES for value in host_inputs):
        return False
    is_continuous = operator.elementwise and node.op_type not in _DISCONTINUOUS_OP_TYPES
    return (
        is_continuous
        or node.op_type in _ALWAYS_WIDENED_OP_TYPES
        or node.op_type in _PROPAGATING_OP_TYPES
    )


def _can_read_unrounded(consumer: ir.Node) -> bool:
    """Returns whether `consumer` may read the unrounded value.

    If one consumer needs the rounded value, all must read it, or `x - Floor(x)` could be negative.
    """
    output_dtype = consumer.outputs[0].dtype
    if consumer.op_type == "Cast":
        return output_dtype in (ir.DataType.FLOAT, nodes.get_inputs(consumer)[0].dtype)
    return (
        _can_widen(consumer)
        or output_dtype == ir.DataType.BOOL
        or consumer.op_type in SHAPE_QUERY_OP_TYPES
    )


def _widen_cast(cast: ir.Node, widened: dict[ir.Value, ir.Value]) -> None:
    """Preserves the rounding of the model's own Cast, and lets its consumers be widened."""
    (x,), (y,) = nodes.get_inputs(cast), cast.outputs
    if y.dtype == ir.DataType.FLOAT and x in widened and not y.is_graph_output():
        rewriting.replace_value(y, widened[x])
    elif y.dtype == x.dtype and x in widened and all(map(_can_read_unrounded, y.consumers())):
        widened[y] = widened[x]
    elif y.dtype in _16_BIT_DTYPES and x.dtype == ir.DataType.FLOAT:
        widened[y] = _insert_upcast(y)


def _insert_upcast(value: ir.Value) -> ir.Value:
    producer = value.producer()
    assert producer is not None
    producer.append(cast := _insert_cast(producer, value, ir.DataType.FLOAT))
    return cast.outputs[0]


def _widen_input(consumer: ir.Node, value: ir.Value) -> ir.Value:
    if (content := nodes.get_constant(value)) is not None and nodes.is_static(value):
        return rewriting.make_literal(content.astype(np.float32))
    return _insert_cast(consumer, value, ir.DataType.FLOAT).outputs[0]


def _widen_result(node: ir.Node, result: ir.Value) -> ir.Value:
    """Makes `result` float32, and returns the rounded value that its consumers now read."""
    assert result.dtype is not None
    node.append(cast := _insert_cast(node, result, result.dtype))
    rewriting.replace_value(result, cast.outputs[0])
    cast.replace_input_with(0, result)
    result.type = ir.TensorType(ir.DataType.FLOAT)
    return cast.outputs[0]


def _insert_cast(before: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Node:
    cast = rewriting.insert_node(before, "Cast", [value], to=dtype.value)
    cast.outputs[0].type, cast.outputs[0].shape = ir.TensorType(dtype), value.shape
    return cast
