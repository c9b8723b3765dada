"""Conv, ConvInteger and QLinearConv."""

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp

from jaxort.kernels import convolution
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.convolution.weights import PackedWeights
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.window import Window
from jaxort.ops.common import Array
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.ops.standard import quantization
from jaxort.ops.standard.windows import WindowAttributes, make_window


def check_kernel_shape(w: Array | PackedWeights, geometry: WindowAttributes) -> tuple[int, ...]:
    """Returns the spatial shape of `w`. Raises if `kernel_shape` differs from it."""
    shape = w.shape[2:]
    if tuple(geometry.get("kernel_shape") or shape) != shape:
        raise ValueError(
            f"kernel_shape is {geometry['kernel_shape']}, but the weights have {shape}"
        )
    return shape


def _make_window(x: jax.Array, w: Array | PackedWeights, geometry: WindowAttributes) -> Window:
    window = make_window(x.shape[1:-1], check_kernel_shape(w, geometry), geometry)
    if 0 in window.get_output_shape(x.shape)[1:]:
        raise ValueError(f"a window spanning {window.spans} does not fit in the padded image")
    return window


def apply_channels_last(
    function: Callable[[jax.Array, Epilogue], jax.Array],
    x: jax.Array,
    epilogue: Epilogue,
    channels_last: bool,
) -> jax.Array:
    """Applies the channels-last `function`, then `epilogue`, to `x` in either layout."""
    if channels_last:
        return function(x, epilogue)
    return epilogue(jnp.moveaxis(function(jnp.moveaxis(x, 1, -1), Epilogue()), -1, 1))


def check_bias[T: Array | None](bias: T, channels: int) -> T:
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"the bias has shape {bias.shape}, but expected ({channels},)")
    return bias


@op("Conv", contraction="convolution")
def conv(
    x: jax.Array,
    w: Array | PackedWeights,
    b: jax.Array | None = None,
    *,
    group: int = 1,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
    channels_last: bool = False,
    **geometry: Unpack[WindowAttributes],
) -> jax.Array:
    bias = IDENTITY if b is None else Epilogue.from_function(jnp.add, check_bias(b, w.shape[0]))

    def compute_convolution(x: jax.Array, epilogue: Epilogue) -> jax.Array:
        window = _make_window(x, w, geometry)
        return convolution.convolve(config, x, w, window, groups=group, epilogue=bias + epilogue)

    return apply_channels_last(compute_convolution, x, epilogue, channels_last)


@op("ConvInteger", static=["w_zero_point"], contraction="convolution")
def conv_integer(
    x: jax.Array,
    w: Array | PackedWeights,
    x_zero_point: jax.Array | None = None,
    w_zero_point: jax.Array | None = None,
    *,
    group: int = 1,
    context: LoweringContext,
    epilogue: Epilogue = IDENTITY,
    channels_last: bool = False,
    **geometry: Unpack[WindowAttributes],
) -> jax.Array:
    def compute_convolution(x: jax.Array, epilogue: Epilogue) -> jax.Array:
        window = _make_window(x, w, geometry)
        return quantization.convolve_quantized(
            context, x, w, x_zero_point, w_zero_point, epilogue, window, group
        )

    return apply_channels_last(compute_convolution, x, epilogue, channels_last)


@op(
    "QLinearConv",
    contraction="convolution",
    weight_index=3,
    static=["x_scale", "x_zero_point", "w_scale", "w_zero_point", "y_scale", "y_zero_point"],
)
def qlinear_conv(
    x: jax.Array,
    x_scale: jax.Array,
    x_zero_point: jax.Array,
    w: Array | PackedWeights,
    w_scale: jax.Array,
    w_zero_point: jax.Array,
    y_scale: jax.Array,
    y_zero_point: jax.Array,
    b: jax.Array | None = None,
    *,
    group: int = 1,
    context: LoweringContext,
    epilogue: Epilogue = IDENTITY,
    channels_last: bool = False,
    **geometry: Unpack[WindowAttributes],
) -> jax.Array:
    rescaling = quantization.make_rescale_epilogue(
        context, check_bias(b, w.shape[0]), x_scale * w_scale, y_scale, y_zero_point
    )

    def compute_convolution(x: jax.Array, epilogue: Epilogue) -> jax.Array:
        window, epilogue = _make_window(x, w, geometry), rescaling + epilogue
        return quantization.convolve_quantized(
            context, x, w, x_zero_point, w_zero_point, epilogue, window, group
        )

    return apply_channels_last(compute_convolution, x, epilogue, channels_last)
