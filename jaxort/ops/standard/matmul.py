"""Matrix multiplication. Packed weights already include the transpose that `transB` selects."""

import functools
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort import pallas_cpu
from jaxort.kernels import convolution
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.convolution.weights import PackedWeights, pack_panels, pack_rows
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.precision import cast_to_precision, multiply_with_precision
from jaxort.kernels.window import Window
from jaxort.ops.common import (
    Array,
    HostArray,
    cast_array,
    ensure_jax_array,
    is_float,
    widen_to_float32,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import INTERNAL, MICROSOFT, op
from jaxort.ops.standard import quantization
from jaxort.ops.standard.indexing import gather, require_in_range
from jaxort.ops.standard.shapes import reshape
from jaxort.shapes import sizes

# A float32 sum of this many 8-bit products is exact, and XLA multiplies float32 much faster than
# int32.
_MAX_EXACT_CONTRACTION_SIZE = 256


class _GemmAttributes(TypedDict, total=False):
    alpha: float
    beta: float
    transB: bool


@op("PackWeights", domain=INTERNAL, numpy=True)
def pack_weights(
    w: Array, *, layout: str, groups: int, transposed: bool, context: LoweringContext
) -> PackedWeights:
    w = w.T if transposed else w
    packing = context.packing
    if layout == "rows" or packing.is_per_call:
        return pack_rows(w, context.config.precision)
    target = pallas_cpu.get_host_target()
    assert target is not None
    return pack_panels(
        w,
        groups,
        target,
        round_to_bfloat16=packing.rounds_to_bfloat16,
        compress=packing.may_compress,
    )


def _to_output_major(b: jax.Array | PackedWeights) -> jax.Array | PackedWeights:
    return b if isinstance(b, PackedWeights) else b.T


def _transpose_if(x: jax.Array, transposed: bool) -> jax.Array:
    return x.mT if transposed and x.ndim > 1 else x


def _transpose_weights_if(
    b: jax.Array | PackedWeights, transposed: bool
) -> jax.Array | PackedWeights:
    return b if isinstance(b, PackedWeights) else _transpose_if(b, transposed)


@op("MatMul", contraction="matmul")
def matmul(
    a: jax.Array,
    b: jax.Array | PackedWeights,
    *,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
) -> jax.Array:
    if isinstance(b, PackedWeights):
        return convolution.convolve(config, a, b, Window(), epilogue=epilogue)
    return epilogue(multiply_with_precision(jnp.matmul, a, b, config.precision))


@op("Gemm", contraction="matmul")
def gemm(
    a: jax.Array,
    b: jax.Array | PackedWeights,
    c: jax.Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
) -> jax.Array:
    if c is not None and beta != 0:
        epilogue = (
            Epilogue.from_function(
                jnp.add, c if beta == 1 else _multiply_by_scalar(c, jnp.float32(beta))
            )
            + epilogue
        )
    if alpha != 1:
        epilogue = Epilogue.from_function(_multiply_by_scalar, np.float32(alpha)) + epilogue
    return matmul(
        _transpose_if(a, transA), _transpose_weights_if(b, transB), config=config, epilogue=epilogue
    )


@op("ReshapedGemm", domain=INTERNAL, host=["shape"])
def reshaped_gemm(
    a: jax.Array,
    b: jax.Array | PackedWeights,
    c: jax.Array | None,
    shape: HostArray,
    *,
    allowzero: bool = False,
    transA: bool = False,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
    **attributes: Unpack[_GemmAttributes],
) -> jax.Array:
    """A Gemm and a Reshape. If that only regroups rows, `a` is reshaped, to fuse `epilogue`."""
    a = _transpose_if(a, transA)
    y = gemm(a, b, c, config=config, **attributes)
    reshaped = reshape(y, shape, allowzero=allowzero)
    if reshaped.shape[-1:] != y.shape[-1:] or (c is not None and c.ndim > 1):
        return epilogue(ensure_jax_array(reshaped))
    rows = a.reshape(*reshaped.shape[:-1], a.shape[-1])
    return gemm(rows, b, c, config=config, epilogue=epilogue, **attributes)


@op("Einsum")
def einsum(first: jax.Array, *rest: jax.Array, equation: str, config: KernelConfig) -> jax.Array:
    accumulator_dtype = widen_to_float32(first).dtype
    operands = (cast_to_precision(x, config.precision) for x in (first, *rest))
    y = jnp.einsum(
        equation, *operands, precision=config.precision, preferred_element_type=accumulator_dtype
    )
    return y.astype(first.dtype)


@op("GroupedMatMul")
def grouped_matmul(
    x: jax.Array,
    w: jax.Array,
    groups: jax.Array,
    bias: jax.Array | None = None,
    *,
    transB: bool = False,
    config: KernelConfig,
    context: LoweringContext,
) -> jax.Array:
    require_in_range(context, groups, w.shape[0])
    w = _transpose_if(w, transB)
    if sizes.get_upper_bound(groups.size) <= sizes.get_upper_bound(w.shape[0]):
        y = einsum(
            x,
            ensure_jax_array(gather(w, groups, context=context)),
            equation="mk,mskn->msn",
            config=config,
        )
    else:  # Gathering a matrix for each selection would cost more than the unused matmuls.

        def select_group(
            y: jax.Array, group: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, None]:
            group_result = matmul(x, group[1], config=config)
            return jnp.where((groups == group[0])[..., None], group_result[:, None], y), None

        zeros = jnp.zeros((*groups.shape, w.shape[2]), x.dtype)
        y, _ = lax.scan(select_group, zeros, (jnp.arange(w.shape[0], dtype=groups.dtype), w))
    return y if bias is None else y + gather(bias, groups, context=context)


@op("Det")
def det(x: jax.Array) -> jax.Array:
    return jnp.linalg.det(widen_to_float32(x)).astype(x.dtype)


def _multiply_by_scalar(x: jax.Array, factor: jax.Array) -> jax.Array:
    wide = widen_to_float32(x) if is_float(x.dtype) else cast_array(x, np.float64)
    return (wide * factor.astype(wide.dtype)).astype(x.dtype)


def _broadcast_per_row(parameter: jax.Array) -> jax.Array:
    """Reshapes a quantization parameter of the left operand to broadcast along its rows."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


def _broadcast_per_column(parameter: jax.Array) -> jax.Array:
    return parameter.reshape(()) if parameter is not None and parameter.size == 1 else parameter


@op("MatMulInteger", static=["b_zero_point"], contraction="matmul")
def matmul_integer(
    a: jax.Array,
    b: jax.Array | PackedWeights,
    a_zero_point: jax.Array | None = None,
    b_zero_point: jax.Array | None = None,
    *,
    context: LoweringContext,
    epilogue: Epilogue = IDENTITY,
) -> jax.Array:
    if b.ndim == 2 and (a_zero_point is None or a_zero_point.size == 1):
        w = _to_output_major(b)
        return quantization.convolve_quantized(
            context, a, w, a_zero_point, b_zero_point, epilogue, Window()
        )
    assert not isinstance(b, PackedWeights), "packing requires a per-tensor a_zero_point"
    a, b = a.astype(np.float32), b.astype(np.float32)
    a = a if a_zero_point is None else a - _broadcast_per_row(a_zero_point).astype(np.float32)
    b = b if b_zero_point is None else b - _broadcast_per_column(b_zero_point).astype(np.float32)
    exact_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    if context.straight_through:
        return epilogue(exact_matmul(a, b))
    depth, axis = sizes.get_upper_bound(a.shape[-1]), max(b.ndim - 2, 0)
    if depth > _MAX_EXACT_CONTRACTION_SIZE * (16 if isinstance(a.shape[-1], int) else 1):
        return epilogue(exact_matmul(a.astype(np.int32), b.astype(np.int32)))
    split_points = list(range(_MAX_EXACT_CONTRACTION_SIZE, depth, _MAX_EXACT_CONTRACTION_SIZE))
    pairs = (
        zip(jnp.split(a, split_points, -1), jnp.split(b, split_points, axis), strict=True)
        if split_points
        else [(a, b)]
    )
    return epilogue(
        functools.reduce(jnp.add, (exact_matmul(*pair).astype(np.int32) for pair in pairs))
    )


_QUANTIZATION_PARAMETERS = [
    "a_scale",
    "a_zero_point",
    "b_scale",
    "b_zero_point",
    "y_scale",
    "y_zero_point",
]


@op("QLinearMatMul", static=_QUANTIZATION_PARAMETERS, contraction="matmul", weight_index=3)
def qlinear_matmul(
    a: jax.Array,
    a_scale: jax.Array,
    a_zero_point: jax.Array,
    b: jax.Array | PackedWeights,
    b_scale: jax.Array,
    b_zero_point: jax.Array,
    y_scale: jax.Array | None,
    y_zero_point: jax.Array | None,
    *,
    context: LoweringContext,
    epilogue: Epilogue = IDENTITY,
) -> jax.Array:
    zero_points = a_zero_point, b_zero_point, y_zero_point
    may_overflow = sizes.get_upper_bound(a.shape[-1]) * quantization.MAX_PRODUCT >= 2**31
    if any(x is not None and is_float(x.dtype) for x in zero_points) or (
        may_overflow and not isinstance(b, PackedWeights)
    ):
        if isinstance(b, PackedWeights):
            raise ValueError("a float8 zero point is unsupported with packed weights")
        left = quantization.dequantize(a, a_scale, a_zero_point, axis=-2, output_dtype=1)
        right = quantization.dequantize(b, b_scale, b_zero_point, axis=-1, output_dtype=1)
        y = matmul(ensure_jax_array(left), ensure_jax_array(right), config=context.config)
        if y_scale is None:
            return epilogue(y)
        codes = quantization.quantize(
            y, widen_to_float32(y_scale), y_zero_point, axis=-2, context=context
        )
        return epilogue(ensure_jax_array(codes))
    scale = _broadcast_per_row(a_scale).astype(np.float32) * _broadcast_per_column(b_scale).astype(
        np.float32
    )
    y_parameters = (p if p is None else _broadcast_per_row(p) for p in (y_scale, y_zero_point))
    epilogue = quantization.make_rescale_epilogue(context, None, scale, *y_parameters) + epilogue
    return matmul_integer(a, b, a_zero_point, b_zero_point, context=context, epilogue=epilogue)


@op(
    "QGemm", domain=MICROSOFT, static=_QUANTIZATION_PARAMETERS, contraction="matmul", weight_index=3
)
def qgemm(
    a: jax.Array,
    a_scale: jax.Array,
    a_zero_point: jax.Array,
    b: jax.Array | PackedWeights,
    b_scale: jax.Array,
    b_zero_point: jax.Array,
    c: jax.Array | None = None,
    y_scale: jax.Array | None = None,
    y_zero_point: jax.Array | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    context: LoweringContext,
    epilogue: Epilogue = IDENTITY,
) -> jax.Array:
    scale = np.float32(alpha) * a_scale.reshape(()) * b_scale
    epilogue = (
        quantization.make_rescale_epilogue(context, c, scale, y_scale, y_zero_point) + epilogue
    )
    a, b = _transpose_if(a, transA), _transpose_weights_if(b, transB)
    return matmul_integer(a, b, a_zero_point, b_zero_point, context=context, epilogue=epilogue)
