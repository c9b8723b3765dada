"""Convolutions and matmuls, in floats and in 8-bit integers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels import stencil
from jaxort.kernels.backends import KernelConfig, UnsupportedError
from jaxort.kernels.convolution import gradients, reference, weights
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.kernel import Kernel, PaddingRule, import_lazily
from jaxort.kernels.rearrange import mark_materialized
from jaxort.kernels.window import Window
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes

type _Weights = Array | np.ndarray | weights.PackedWeights


def _get_dynamic_sizes(
    x: Array, w: _Weights, *_: object, window: Window, groups: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    require_static("channel count", (x.shape[-1], w.shape))
    return window.get_dynamic_sizes(x.shape)


def _mask_padding(
    true_sizes: Sequence[DynamicSizes],
    x: Array,
    w: _Weights,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    groups: int,
) -> tuple[Array, _Weights, Array | None, Epilogue]:
    fill = 0 if zero_point is None else zero_point
    return window.mask_padding(x, true_sizes[0], fill), w, zero_point, epilogue


def _convolve_differentiably(
    config: KernelConfig,
    x: Array,
    w: _Weights,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    groups: int,
) -> Array:
    is_float32 = x.dtype == w.dtype == np.float32 and config.precision == lax.Precision.HIGHEST
    if not (is_float32 and window.shape and groups == 1):
        raise UnsupportedError("only a float32 convolution of one group has its own derivatives")
    y_shape, aval = window.get_output_shape(x.shape), jax.typeof(x)
    if (
        not all(isinstance(n, int) and n for n in (*x.shape, *y_shape))
        or not aval.sharding.mesh.empty
    ):
        raise UnsupportedError("an array is empty, symbolic or sharded")
    return epilogue(gradients.convolve(KERNEL, config, x, jnp.asarray(weights.to_hwio(w)), window))


KERNEL: Kernel = Kernel(
    "convolution",
    reference.compute_convolution,
    import_lazily("convolution.cpu:compute_convolution"),
    import_lazily("convolution.gpu:compute_convolution"),
    import_lazily("convolution.tpu:compute_convolution"),
    padding=PaddingRule(_get_dynamic_sizes, _mask_padding),
    row_arguments=(0,),
    differentiable=_convolve_differentiably,
)


def convolve(
    config: KernelConfig,
    x: Array,
    w: _Weights,
    window: Window,
    *,
    groups: int = 1,
    zero_point: Array | None = None,
    epilogue: Epilogue = IDENTITY,
) -> Array:
    """Returns `epilogue` applied to the convolution of `x` with `w`.

    Args:
        config: The precision, and the choice of kernels.
        x: [batch, *spatial, inputs]; or [..., inputs] if the window has no axes.
        w: [outputs, inputs per group, *window], packed or not.
        window: The window's shape, strides, dilations and padding.
        groups: The number of independent groups of channels.
        zero_point: A scalar of `x`'s type, required for 8-bit integers. The sums are then those of
            `(x - zero_point) * signed(w)`, exact in int32, and padding reads as the zero point.
        epilogue: The elementwise functions to apply to the sums.
    """
    if x.shape[-1:] != (w.shape[1] * groups,) or w.shape[0] % groups:
        raise ValueError(
            f"weights of {w.shape[0]} outputs by {w.shape[1]} inputs, in {groups} group(s), "
            f"do not fit {x.shape[-1] if x.ndim else 'no'} input channels"
        )
    x, window = window.resolve_symbolic_padding(
        mark_materialized(config, x), 0 if zero_point is None else zero_point
    )
    if not weights.is_depthwise(w.shape, groups):
        return KERNEL(config, x, w, zero_point, epilogue, window=window, groups=groups)
    taps = weights.to_hwio(w)[..., 0, :]
    offset = None if zero_point is None else zero_point.astype(np.int32)
    return stencil.KERNEL(config, x, taps, offset, epilogue, window=window)
