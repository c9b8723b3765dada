"""Pooling operators."""

import dataclasses
import math
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.kernels import stencil
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.channel_moments import channel_moments
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.window import Window
from jaxort.ops.common import Array, cast_array, widen_to_float32
from jaxort.ops.registry import op
from jaxort.ops.standard.reductions import reduce_max, reduce_mean
from jaxort.ops.standard.windows import WindowAttributes, make_window
from jaxort.shapes.sizes import has_symbolic_size, is_empty


def _make_windows(
    x: jax.Array, ceil_mode: bool, geometry: WindowAttributes
) -> tuple[Window, Window]:
    """Returns the window with its declared padding, and with the padding for `ceil_mode`."""
    if "kernel_shape" not in geometry:
        raise ValueError("kernel_shape is missing")
    sizes = x.shape[1:-1]
    window = make_window(sizes, geometry["kernel_shape"], geometry)
    padding = []
    for n, span, stride, (before, after) in zip(
        sizes, window.spans, window.strides, window.padding, strict=True
    ):
        output_size = (before + n + after - span + stride - 1) // stride + 1
        starts_in_padding = ceil_mode and (output_size - 1) * stride >= before + n
        ceil_padding = (output_size - 1) * stride + span - before - n
        padding.append((before, after if starts_in_padding or not ceil_mode else ceil_padding))
    return window, dataclasses.replace(window, padding=tuple(padding))


@op("MaxPool")
def max_pool(
    x: jax.Array,
    *,
    ceil_mode: bool = False,
    storage_order: int = 0,
    outputs: int,
    config: KernelConfig,
    channels_last: bool = False,
    **geometry: Unpack[WindowAttributes],
) -> tuple[jax.Array, ...]:
    x = x if channels_last else jnp.moveaxis(x, 1, -1)
    _, window = _make_windows(x, ceil_mode, geometry)
    results = [stencil.compute_max_pool(config, x, window)]
    if outputs > 1:
        results.append(_find_max_indices(x, results[0], window, column_major=storage_order == 1))
    return tuple(y if channels_last else jnp.moveaxis(y, -1, 1) for y in results)


def _find_max_indices(
    x: jax.Array, maxima: jax.Array, window: Window, *, column_major: bool
) -> jax.Array:
    """Returns the flat channels-first index into `x` of each window's first maximum."""
    batch, *sizes, channels = x.shape
    pixel_indices = jnp.arange(math.prod(sizes)).reshape(
        1, *sizes, 1, order="F" if column_major else "C"
    )
    plane_indices = jnp.arange(batch * channels).reshape(batch, *[1] * len(sizes), channels)
    indices = jnp.full(maxima.shape, -1, pixel_indices.dtype)
    for (_, values), (_, pixel_index) in zip(
        window.iter_taps(x, 0), window.iter_taps(pixel_indices, -1), strict=True
    ):
        indices = jnp.where(
            (indices < 0) & ((values == maxima) | (values != values)), pixel_index, indices
        )
    return cast_array(plane_indices * math.prod(sizes) + indices, np.int64)


@op("AveragePool")
def average_pool(
    x: jax.Array,
    *,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    config: KernelConfig,
    channels_last: bool = False,
    **geometry: Unpack[WindowAttributes],
) -> jax.Array:
    x = x if channels_last else jnp.moveaxis(x, 1, -1)
    declared_window, window = _make_windows(x, ceil_mode, geometry)
    xp = jnp if has_symbolic_size(x.shape[1:-1]) else np
    counts = np.ones((), np.float32)
    for axis, (size, output_size) in enumerate(
        zip(x.shape[1:-1], window.get_output_shape(x.shape)[1:], strict=True)
    ):
        before, after = declared_window.padding[axis]
        starts = xp.arange(output_size) * window.strides[axis] - before
        coordinates = starts[:, None] + np.arange(window.shape[axis])[None] * window.dilations[axis]
        is_counted = (
            coordinates < size + after
            if count_include_pad
            else (coordinates >= 0) & (coordinates < size)
        )
        counts = counts[..., None] * is_counted.sum(1, dtype=np.float32)[(None,) * axis]
    y = _compute_window_average(config, x, window, counts[None, ..., None])
    return y if channels_last else jnp.moveaxis(y, -1, 1)


def _compute_window_average(
    config: KernelConfig, x: jax.Array, window: Window, counts: Array
) -> jax.Array:
    wide = widen_to_float32(x)
    division = Epilogue.from_function(jnp.divide, counts.astype(wide.dtype))
    return stencil.compute_sum_pool(config, wide, window, division).astype(x.dtype)


@op("LpPool", since=2)
def lp_pool(
    x: jax.Array,
    *,
    ceil_mode: bool = False,
    p: int = 2,
    config: KernelConfig,
    channels_last: bool = False,
    **geometry: Unpack[WindowAttributes],
) -> jax.Array:
    powers = abs(widen_to_float32(x if channels_last else jnp.moveaxis(x, 1, -1))) ** p
    _, window = _make_windows(powers, ceil_mode, geometry)
    y = (stencil.compute_sum_pool(config, powers, window, Epilogue()) ** (1 / p)).astype(x.dtype)
    return y if channels_last else jnp.moveaxis(y, -1, 1)


def _get_spatial_axes(x: jax.Array, channels_last: bool) -> tuple[int, ...]:
    return tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))


@op("GlobalAveragePool")
def global_average_pool(
    x: jax.Array, *, config: KernelConfig, channels_last: bool = False
) -> Array:
    if not channels_last or is_empty(x):
        return reduce_mean(
            x, _get_spatial_axes(x, channels_last), noop_with_empty_axes=True, config=config
        )
    if has_symbolic_size(sizes := x.shape[1:-1]):
        return channel_moments(config, widen_to_float32(x))[0].astype(x.dtype)
    return _compute_window_average(
        config, x, make_window(sizes, sizes, {}), np.array(math.prod(sizes))
    )


@op("GlobalLpPool", since=2)
def global_lp_pool(x: jax.Array, *, p: int = 2, channels_last: bool = False) -> jax.Array:
    total = (abs(widen_to_float32(x)) ** p).sum(_get_spatial_axes(x, channels_last), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)


@op("GlobalMaxPool")
def global_max_pool(x: jax.Array, *, config: KernelConfig, channels_last: bool = False) -> Array:
    return reduce_max(
        x, _get_spatial_axes(x, channels_last), noop_with_empty_axes=True, config=config
    )
