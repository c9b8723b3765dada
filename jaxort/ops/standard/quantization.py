"""Quantization and dequantization, and the arithmetic of quantized matmuls and convolutions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels import convolution
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.convolution import weights
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import Epilogue, apply_zero_point_correction
from jaxort.kernels.value_range import value_range
from jaxort.kernels.window import Window
from jaxort.ops.common import (
    Array,
    as_scalar,
    get_array_namespace,
    get_numpy_dtype,
    is_float,
    normalize_axis,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.ops.standard import casts
from jaxort.ops.standard.division import true_divide

MAX_PRODUCT = 255 * 255  # The largest product of two 8-bit integers minus their zero points.

# Adding this rounds a small float32 half to even, and leaves the integer in the low mantissa bits.
_ROUNDING_OFFSET = np.float32(1.5 * 2**23)


def _broadcast_parameter(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """Returns a per-tensor, per-axis or blocked `parameter` in a shape that broadcasts to `x`."""
    if parameter.size == 1:
        return as_scalar(parameter)
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        xp = get_array_namespace(x, parameter)
        return xp.take(parameter, xp.arange(x.shape[axis]) // block_size, axis)
    return parameter.reshape([x.shape[axis] if i == axis else 1 for i in range(x.ndim)])


def _apply_straight_through(
    codes: Array, unrounded: Array, minimum: float, maximum: float
) -> Array:
    """Returns `codes` as floats, with the tangent of `unrounded` where that does not saturate.

    This is the straight-through estimator. Integers carry no tangent, so a quantized model is
    differentiated through a second trace in which its codes stay floats.
    """
    unsaturated = jnp.where((unrounded >= minimum) & (unrounded <= maximum), unrounded, 0)
    primal = lax.stop_gradient(codes.astype(unrounded.dtype))
    return primal + (unsaturated - lax.stop_gradient(unsaturated))


def _round_and_saturate(x: Array, zero_point: Array, *, context: LoweringContext) -> Array:
    """Rounds `x` before adding `zero_point`, because the other order differs on ties."""
    xp, limits = get_array_namespace(x, zero_point), jnp.iinfo(zero_point.dtype)
    if xp is jnp and context.enclosing_kernel == "mosaic_gpu":  # Rounding is 8 times slower there.
        offset = zero_point.astype(np.float32)
        clipped = x.astype(np.float32).clip(limits.min - offset, limits.max - offset)
        bits = lax.bitcast_convert_type(clipped + _ROUNDING_OFFSET, np.int32)
        bias = zero_point.astype(np.int32) - _ROUNDING_OFFSET.view(np.int32)
        return (bits + bias).astype(zero_point.dtype)
    shifted = xp.rint(x.astype(np.float32)) + zero_point.astype(np.float32)
    codes = shifted.clip(limits.min, limits.max)
    if context.straight_through and xp is jnp:
        unrounded = x.astype(np.float32) + zero_point.astype(np.float32)
        return _apply_straight_through(codes, unrounded, limits.min - 0.5, limits.max + 0.5)
    return codes.astype(zero_point.dtype)


@op("QuantizeLinear", static=["scale", "zero_point"], numpy=True)
def quantize(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,
    context: LoweringContext,
) -> Array:
    if zero_point is None:
        zero_point = np.zeros((), get_numpy_dtype(output_dtype) if output_dtype else np.uint8)
    scale, zero_point = (_broadcast_parameter(p, x, axis, block_size) for p in (scale, zero_point))
    dtype = get_numpy_dtype(precision) if precision else scale.dtype
    dtype = dtype if is_float(dtype) and dtype.itemsize > 1 else np.dtype(np.float32)
    scaled = true_divide(x.astype(dtype), scale.astype(dtype), context.enclosing_kernel)
    if not is_float(zero_point.dtype):
        return _round_and_saturate(scaled, zero_point, context=context)
    offset = zero_point.astype(dtype)
    unrounded = get_array_namespace(scaled).where(offset == 0, scaled, scaled + offset)
    codes = casts.convert_dtype(unrounded, zero_point.dtype, saturate)
    maximum = float(jnp.finfo(zero_point.dtype).max)
    if context.straight_through and get_array_namespace(unrounded) is jnp:
        return _apply_straight_through(codes, unrounded, -maximum, maximum)
    return codes


@op("DequantizeLinear", static=["scale", "zero_point"], numpy=True)
def dequantize(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    exact_dtype = np.float32 if is_float(x.dtype) else np.int32
    centered = x.astype(exact_dtype)
    if zero_point is not None:
        centered = centered - _broadcast_parameter(zero_point, x, axis, block_size).astype(
            exact_dtype
        )
    y = centered.astype(np.float32) * _broadcast_parameter(scale, x, axis, block_size).astype(
        np.float32
    )
    return y.astype(get_numpy_dtype(output_dtype) if output_dtype else scale.dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize(
    x: jax.Array, *, config: KernelConfig, context: LoweringContext
) -> tuple[jax.Array, jax.Array, jax.Array]:
    range_input = lax.stop_gradient(x) if context.straight_through else x
    minimum, maximum = value_range(config, range_input)
    scale = jnp.where(maximum == minimum, 1, true_divide(maximum - minimum, 255))
    zero_point = jnp.rint(-minimum / scale).clip(0, 255).astype(np.uint8)
    y = elementwise(
        config, x, Epilogue.from_function(context.make_stage(quantize), scale, zero_point)
    )
    return y, scale, zero_point


def convolve_quantized(
    context: LoweringContext,
    x: jax.Array,
    w: Array | weights.PackedWeights,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    epilogue: Epilogue,
    window: Window,
    groups: int = 1,
) -> jax.Array:
    """Convolves `x - x_zero_point` with `w - w_zero_point`.

    `w_zero_point` is a scalar, or has one element per output channel.
    """
    config = context.config
    if context.straight_through:
        return _compute_float_convolution(
            config, x, w, x_zero_point, w_zero_point, epilogue, window, groups
        )
    zero_point = jnp.zeros((), x.dtype) if x_zero_point is None else jnp.reshape(x_zero_point, ())
    offset = weights.to_signed(
        np.zeros(1, w.dtype) if w_zero_point is None else w_zero_point.reshape(-1)
    )
    if not isinstance(offset, np.ndarray) or offset.any():
        # With asymmetric weights, each sum is too large by `w_zero_point` times the patch's sum.
        ones = jnp.ones((groups, *w.shape[1:]), np.int8)
        patch_sums = convolution.convolve(
            config, x, ones, window, groups=groups, zero_point=zero_point
        )
        if groups > 1:
            patch_sums = jnp.repeat(patch_sums, w.shape[0] // groups, axis=-1)
        epilogue = (
            Epilogue.from_function(apply_zero_point_correction, offset.astype(np.int32), patch_sums)
            + epilogue
        )
    return convolution.convolve(
        config, x, w, window, groups=groups, zero_point=zero_point, epilogue=epilogue
    )


def _compute_float_convolution(
    config: KernelConfig,
    x: jax.Array,
    w: Array | weights.PackedWeights,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    epilogue: Epilogue,
    window: Window,
    groups: int,
) -> jax.Array:
    """Computes `convolve_quantized` in float32, for the straight-through trace."""
    kernel = weights.to_hwio(w).astype(np.float32) + 128 * (w.dtype == np.uint8)
    if w_zero_point is not None:
        kernel -= w_zero_point.astype(np.float32).reshape(*[1] * (kernel.ndim - 1), -1)
    x = x.astype(np.float32) - (
        0 if x_zero_point is None else x_zero_point.astype(np.float32).reshape(())
    )
    centered = kernel.transpose(-1, -2, *range(kernel.ndim - 2))
    return convolution.convolve(config, x, centered, window, groups=groups, epilogue=epilogue)


def make_rescale_epilogue(
    context: LoweringContext,
    bias: Array | None,
    scale: Array,
    y_scale: Array | None,
    y_zero_point: Array | None,
) -> Epilogue:
    """Returns the epilogue that requantizes int32 accumulators, which are in units of `scale`.

    If `y_scale` is None, the epilogue produces float32.
    """
    epilogue = Epilogue() if bias is None else Epilogue.from_function(jnp.add, bias)
    if y_scale is None:
        return epilogue + Epilogue.from_function(_scale_accumulator, scale)
    multiplier = true_divide(scale, y_scale.astype(np.float32))
    zero_point = np.zeros((), np.uint8) if y_zero_point is None else y_zero_point
    return (
        epilogue
        + Epilogue.from_function(_scale_accumulator, multiplier)
        + Epilogue.from_function(context.make_stage(_round_and_saturate), zero_point)
    )


def _scale_accumulator(accumulator: jax.Array, scale: jax.Array) -> jax.Array:
    return accumulator.astype(np.float32) * scale
