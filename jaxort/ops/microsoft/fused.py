"""Fusions of standard operators, and the experimental ONNX operators that onnxruntime retains."""

import functools
from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
import numpy as np

from jaxort.ops.common import Array, GraphBuilder, OptionalValue, Value, select_option
from jaxort.ops.registry import INTERNAL, MICROSOFT, op
from jaxort.ops.standard.indexing import slice_
from jaxort.ops.standard.windows import WindowAttributes

microsoft = functools.partial(op, domain=MICROSOFT)


def emit_sum(builder: GraphBuilder, x: Value, *terms: Value | None) -> Value:
    """Emits the sum of `x` and the `terms` that are not None."""
    return functools.reduce(builder.Add, [term for term in terms if term is not None], x)


@microsoft("Gelu")
def gelu(x: Value, *, builder: GraphBuilder) -> Value:
    return builder.Gelu(x)


@microsoft("BiasGelu")
def bias_gelu(x: Value, bias: Value, *, builder: GraphBuilder) -> Value:
    return builder.Gelu(builder.Add(x, bias))


@microsoft("FastGelu")
def fast_gelu(x: Value, bias: Value | None = None, *, builder: GraphBuilder) -> Value:
    return builder.Gelu(emit_sum(builder, x, bias), approximate="tanh")


@microsoft("QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702, builder: GraphBuilder) -> Value:
    return builder.Swish(x, alpha=alpha)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value, *, builder: GraphBuilder) -> Value:
    value, gate = builder.Split(builder.Add(x, bias), axis=-1, num_outputs=2, outputs=2)
    return builder.GeGLU(gate, value)


@microsoft("BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value, *, builder: GraphBuilder) -> Value:
    return emit_sum(builder, x, bias, skip)


def _emit_activation(
    builder: GraphBuilder, x: Value, name: str, parameters: Sequence[float | None]
) -> Value:
    if name == "Clip":
        return builder.Clip(
            x, *(builder.emit_constant_like(np.asarray(limit), x) for limit in parameters)
        )
    attributes = dict(zip(("alpha", "beta", "gamma"), parameters, strict=False))
    names = "Elu HardSigmoid HardSwish LeakyRelu ParametricSoftplus Relu ScaledTanh Selu Sigmoid"
    op_types = {each: each for each in f"{names} Softplus Softsign Tanh ThresholdedRelu".split()}
    return (
        getattr(builder, select_option("activation", name, op_types))(x, **attributes)
        if name
        else x
    )


@microsoft("FusedConv")
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    builder: GraphBuilder,
    **geometry: Unpack[WindowAttributes],
) -> Value:
    y = emit_sum(builder, builder.Conv(x, w, b, group=group, **geometry), z)
    return _emit_activation(builder, y, activation, activation_params)


@microsoft("FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    builder: GraphBuilder,
) -> Value:
    y = builder.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _emit_activation(
        builder, y, activation, (activation_alpha, activation_beta, activation_gamma)
    )


@microsoft("FusedMatMul")
@microsoft("TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
    builder: GraphBuilder,
) -> Value:
    def transpose_operand(x: Value, transpose_matrix: bool, transpose_batch: bool) -> Value:
        if not (transpose_matrix or transpose_batch):
            return x
        # A standard Transpose preserves the shape, which weight packing requires.
        if x.shape is not None and len(x.shape) == 2:
            return builder.Transpose(x) if transpose_matrix else x
        return builder.TransposeMatrices(
            x, transpose_matrix=transpose_matrix, transpose_batch=transpose_batch
        )

    y = builder.MatMul(
        transpose_operand(a, transA, transBatchA), transpose_operand(b, transB, transBatchB)
    )
    return y if alpha == 1 else builder.Mul(y, builder.emit_constant_like(alpha, a))


@op("TransposeMatrices", domain=INTERNAL)
def transpose_matrices(x: Array, *, transpose_matrix: bool, transpose_batch: bool) -> Array:
    x = jnp.moveaxis(x, 0, -2) if transpose_batch else x
    return x.mT if transpose_matrix and x.ndim > 1 else x


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    builder: GraphBuilder,
) -> tuple[Value, ...]:
    input_sum = emit_sum(builder, x, bias, skip)
    y = builder.LayerNormalization(input_sum, gamma, beta, epsilon=epsilon)
    _, *moments = builder.LayerNormalization(input_sum, gamma, epsilon=epsilon, outputs=3)
    return y, *moments, input_sum


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    builder: GraphBuilder,
) -> tuple[Value, None, Value, Value]:
    input_sum = emit_sum(builder, x, bias, skip)
    y, inverse_rms = builder.SimplifiedLayerNormalization(
        input_sum, gamma, epsilon=epsilon, outputs=2
    )
    return y, None, inverse_rms, input_sum


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: OptionalValue,
    word_table: Value,
    position_table: Value,
    segment_table: OptionalValue,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
    builder: GraphBuilder,
) -> tuple[Value, ...]:
    if position_ids is None:
        position_ids = builder.Range(0, builder.Gather(builder.Shape(input_ids), 1), 1)
    lookups = [
        (word_table, input_ids),
        (position_table, position_ids),
        (segment_table, segment_ids),
    ]
    input_sum = emit_sum(
        builder, *(builder.LookUpRows(*lookup) for lookup in lookups if None not in lookup)
    )
    is_token = (
        builder.Sub(input_ids, input_ids)
        if mask is None
        else builder.emit_cast(builder.Equal(mask, np.int32(1)), np.int32)
    )
    lengths = builder.ReduceSum(is_token, [1], keepdims=0)
    return builder.LayerNormalization(input_sum, gamma, beta, epsilon=epsilon), lengths, input_sum


@microsoft("GroupNorm")
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: bool,
    channels_last: bool = True,
    epsilon: float = 1e-5,
    groups: int,
    builder: GraphBuilder,
) -> Value:
    y = builder.Transpose(x, perm=[0, 3, 1, 2]) if channels_last else x
    y = builder.GroupNormalization(
        builder.CastLike(y, gamma), gamma, beta, epsilon=epsilon, num_groups=groups
    )
    y = builder.CastLike(builder.Swish(y) if activation else y, x)
    return builder.Transpose(y, perm=[0, 2, 3, 1]) if channels_last else y


@microsoft("SkipGroupNorm")
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: bool,
    channels_last: bool = True,
    epsilon: float = 1e-5,
    groups: int,
    builder: GraphBuilder,
) -> tuple[Value, Value]:
    if not channels_last:
        raise NotImplementedError("channels_last must be 1")
    input_sum = emit_sum(builder, x, builder.ExpandToImage(skip), bias)
    return group_norm(
        input_sum,
        gamma,
        beta,
        activation=activation,
        epsilon=epsilon,
        groups=groups,
        builder=builder,
    ), input_sum


@op("ExpandToImage", domain=INTERNAL)
def expand_to_image(x: Array) -> Array:
    """Expands [batch, channels] to [batch, 1, 1, channels]. Other ranks are unchanged."""
    return x[:, None, None] if x.ndim == 2 else x


@op("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0, builder: GraphBuilder) -> Value:
    return builder.Add(
        builder.Mul(x, builder.emit_constant_like(alpha, x)), builder.emit_constant_like(beta, x)
    )


@op("ImageScaler")
def image_scaler(
    x: Value, *, bias: Sequence[float] = (0,), scale: float = 1.0, builder: GraphBuilder
) -> Value:
    return builder.Add(
        builder.Mul(x, builder.emit_constant_like(scale, x)),
        builder.emit_constant_like(np.reshape(bias, (-1, 1, 1)), x),
    )


@op("Scale")
def scale_(x: Value, *, scale: float = 1.0, builder: GraphBuilder) -> Value:
    return builder.Mul(x, builder.emit_constant_like(scale, x))


@op("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float, builder: GraphBuilder) -> Value:
    return builder.Scale(builder.Tanh(builder.Scale(x, scale=beta)), scale=alpha)


@op("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float, builder: GraphBuilder) -> Value:
    return builder.Scale(builder.Softplus(builder.Scale(x, scale=beta)), scale=alpha)


@op("Crop", numpy=True)
def crop(x: Array, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return slice_(x, [top, left], [top + height, left + width], [2, 3])
