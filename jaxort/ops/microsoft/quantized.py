"""Quantized operators, as standard operators between DequantizeLinear and QuantizeLinear nodes."""

import functools
import inspect
from collections.abc import Callable
from typing import Unpack

import jax.numpy as jnp
import numpy as np

from jaxort.ops.common import Array, GraphBuilder, OptionalValue, Value
from jaxort.ops.microsoft.fused import emit_sum, microsoft
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard import recurrent
from jaxort.ops.standard.windows import WindowAttributes


@microsoft("QuantizeLinear")
def quantize(
    x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, builder: GraphBuilder
) -> Value:
    return builder.QuantizeLinear(x, scale, zero_point, axis=axis)


@microsoft("DequantizeLinear")
def dequantize(
    x: Value, scale: Value, zero_point: Value | None = None, *, axis: int = 1, builder: GraphBuilder
) -> Value:
    return builder.DequantizeLinear(x, scale, zero_point, axis=axis)


def _emit_requantize(
    builder: GraphBuilder, y: Value, scale: Value, zero_point: Value | None, quantized_input: Value
) -> Value:
    """Quantizes `y`. Without a `zero_point`, the result has the dtype of `quantized_input`."""
    return builder.QuantizeLinear(
        y, scale, zero_point or np.zeros((), builder.get_dtype(quantized_input))
    )


def _emit_quantized_binary(
    op_type: str,
    a: Value,
    a_scale: Value,
    a_zero_point: OptionalValue,
    b: Value,
    b_scale: Value,
    b_zero_point: OptionalValue,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    builder: GraphBuilder,
) -> Value:
    operands = (
        builder.DequantizeLinear(a, a_scale, a_zero_point),
        builder.DequantizeLinear(b, b_scale, b_zero_point),
    )
    return _emit_requantize(builder, getattr(builder, op_type)(*operands), y_scale, y_zero_point, a)


microsoft("QLinearAdd")(functools.partial(_emit_quantized_binary, "Add"))
microsoft("QLinearMul")(functools.partial(_emit_quantized_binary, "Mul"))


def _wrap_quantized_unary(function: Callable[..., Value]) -> Callable[..., Value]:
    """Wraps the float operator `function` as a quantized operator with the same attributes."""

    def emit_quantized(
        x: Value,
        x_scale: Value,
        x_zero_point: OptionalValue,
        y_scale: Value,
        y_zero_point: Value | None = None,
        *,
        builder: GraphBuilder,
        **keywords: object,
    ) -> Value:
        y = function(
            builder.DequantizeLinear(x, x_scale, x_zero_point), builder=builder, **keywords
        )
        return _emit_requantize(builder, y, y_scale, y_zero_point, x)

    inputs, attributes = (
        list(inspect.signature(f).parameters.values()) for f in (emit_quantized, function)
    )
    emit_quantized.__signature__ = inspect.Signature(inputs[:-2] + attributes[1:])  # type: ignore[attr-defined]
    return emit_quantized


@microsoft("QLinearLeakyRelu")
@_wrap_quantized_unary
def leaky_relu(x: Value, *, alpha: float = 0.01, builder: GraphBuilder) -> Value:
    return builder.LeakyRelu(x, alpha=alpha)


@microsoft("QLinearSigmoid")
@_wrap_quantized_unary
def sigmoid(x: Value, *, builder: GraphBuilder) -> Value:
    return builder.Sigmoid(x)


@microsoft("QLinearSoftmax")
@_wrap_quantized_unary
def softmax(x: Value, *, axis: int = -1, opset: int, builder: GraphBuilder) -> Value:
    if opset >= 13:
        return builder.Softmax(x, axis=axis)
    return builder.Reshape(builder.Softmax(builder.Flatten(x, axis=axis)), builder.Shape(x))


def _apply_channels_first(
    builder: GraphBuilder, x: Value, is_channels_last: bool, function: Callable[[Value], Value]
) -> Value:
    """Applies `function`, which requires the channels-first layout, to `x` in either layout."""
    if not is_channels_last:
        return function(x)
    return builder.MoveAxis(function(builder.MoveAxis(x, source=-1, target=1)), source=1, target=-1)


@op("MoveAxis", domain=INTERNAL)
def move_axis(x: Array, *, source: int, target: int) -> Array:
    return jnp.moveaxis(x, source, target)


@microsoft("QLinearAveragePool")
@_wrap_quantized_unary
def average_pool(
    x: Value,
    *,
    ceil_mode: int = 0,
    channels_last: bool = False,
    count_include_pad: int = 0,
    builder: GraphBuilder,
    **geometry: Unpack[WindowAttributes],
) -> Value:
    pool = functools.partial(
        builder.AveragePool, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **geometry
    )
    return _apply_channels_first(builder, x, channels_last, pool)


@microsoft("QLinearGlobalAveragePool")
@_wrap_quantized_unary
def global_average_pool(x: Value, *, channels_last: bool = False, builder: GraphBuilder) -> Value:
    return _apply_channels_first(builder, x, channels_last, builder.GlobalAveragePool)


@microsoft("NhwcMaxPool")
def nhwc_max_pool(
    x: Value, *, ceil_mode: int = 0, builder: GraphBuilder, **geometry: Unpack[WindowAttributes]
) -> Value:
    return _apply_channels_first(
        builder, x, True, functools.partial(builder.MaxPool, ceil_mode=ceil_mode, **geometry)
    )


@microsoft("QLinearConv")
def qlinear_conv(
    x: Value,
    *inputs: Value | None,
    channels_last: bool = False,
    group: int = 1,
    builder: GraphBuilder,
    **geometry: Unpack[WindowAttributes],
) -> Value:
    return _apply_channels_first(
        builder,
        x,
        channels_last,
        lambda x: builder.QLinearConv(x, *inputs, group=group, **geometry),
    )


@microsoft("QLinearConcat")
def qlinear_concat(
    y_scale: Value, y_zero_point: Value, *triples: Value, axis: int, builder: GraphBuilder
) -> Value:
    parts = [builder.DequantizeLinear(*triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return builder.Concat(
        *(builder.QuantizeLinear(x, y_scale, y_zero_point) for x in parts), axis=axis
    )


@microsoft("QLinearWhere")
def qlinear_where(condition: Value, *inputs: Value, builder: GraphBuilder) -> Value:
    selected = builder.Where(
        condition, builder.DequantizeLinear(*inputs[:3]), builder.DequantizeLinear(*inputs[3:6])
    )
    return builder.QuantizeLinear(selected, *inputs[6:])


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    builder: GraphBuilder,
) -> Value:
    accumulators = builder.emit_cast(
        builder.MatMulInteger(a, b, a_zero_point, b_zero_point), np.float32
    )
    y = builder.Mul(
        accumulators,
        builder.Mul(*(builder.emit_cast(scale, np.float32) for scale in (a_scale, b_scale))),
    )
    return emit_sum(builder, builder.emit_cast(y, builder.get_dtype(b_scale)), bias)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
    *,
    builder: GraphBuilder,
) -> Value:
    codes, scale, zero_point = builder.DynamicQuantizeLinear(a, outputs=3)
    return builder.MatMulIntegerToFloat(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@microsoft("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    *inputs: Value,
    input_forget: int = 0,
    builder: GraphBuilder,
    **attributes: Unpack[recurrent.RecurrentAttributes],
) -> tuple[Value, ...]:
    """The activations are not quantized, which is closer to the original float model."""

    def dequantize_weights(codes: Value, *parameters: Value) -> Value:
        scale, zero_point = (
            builder.Unsqueeze(builder.Flatten(builder.emit_cast(p, np.float32)), [2])
            for p in parameters
        )
        return builder.Mul(
            builder.Sub(
                builder.emit_cast(builder.Transpose(codes, perm=[0, 2, 1]), np.float32), zero_point
            ),
            scale,
        )

    matrices = dequantize_weights(w, *inputs[5:7]), dequantize_weights(r, *inputs[7:9])
    return builder.LSTM(
        x, *matrices, *inputs[:5], input_forget=input_forget, outputs=3, **attributes
    )


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    input_ids: Value,
    segment_ids: OptionalValue,
    *inputs: Value,
    epsilon: float = 1e-12,
    builder: GraphBuilder,
) -> tuple[Value, ...]:
    """`inputs` are five tables, a mask, the tables' scales, and their zero points."""
    triples = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    tables = [triple[0] and builder.DequantizeLinear(*triple) for triple in triples]
    return builder.EmbedLayerNormalization(
        input_ids, segment_ids, *tables, inputs[5], epsilon=epsilon, outputs=2
    )
