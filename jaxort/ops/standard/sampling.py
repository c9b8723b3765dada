"""Operators that sample an image at data-dependent coordinates."""

import math
from collections.abc import Iterable, Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.interpolate import interpolate
from jaxort.ops.common import (
    Array,
    HostArray,
    cast_array,
    is_float,
    make_index_grid,
    select_option,
    widen_to_float32,
)
from jaxort.ops.registry import op
from jaxort.ops.standard import resizing
from jaxort.ops.standard.matmul import einsum
from jaxort.ops.standard.windows import WindowAttributes, make_window

# The taps along one axis: integral coordinates, stored as floats, and their weights.
type Taps = list[tuple[jax.Array, jax.Array]]


def compute_linear_taps(coordinate: jax.Array) -> Taps:
    floor = jnp.floor(coordinate)
    return [(floor, 1 - (coordinate - floor)), (floor + 1, coordinate - floor)]


def _compute_cubic_taps(coordinate: jax.Array) -> Taps:
    taps = (jnp.floor(coordinate) + offset for offset in range(-1, 3))
    return [(tap, resizing.compute_cubic_weight(-0.75, abs(tap - coordinate))) for tap in taps]


def stack_taps(
    image: jax.Array, leading_indices: Sequence[Array], axis_taps: Sequence[Taps]
) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
    """Returns the operands of `interpolate` for a zero-padded, channels-last `image`."""
    shape = jnp.broadcast_shapes(
        *(i.shape for i in leading_indices), *(taps[0][0].shape for taps in axis_taps)
    )

    def stack_arrays(arrays: Iterable[Array]) -> jax.Array:
        return jnp.stack([jnp.broadcast_to(x, shape) for x in arrays])

    indices = [stack_arrays([i]) for i in leading_indices]
    indices += [stack_arrays(i for i, _ in taps).clip(-1, 2**30) for taps in axis_taps]
    indices = [
        jnp.where((i >= 0) & (i < size), i, -1)
        for i, size in zip((i.astype(np.int32) for i in indices), image.shape[:-1], strict=True)
    ]
    return image, indices, [stack_arrays(weight for _, weight in taps) for taps in axis_taps]


def _apply_reflection(i: jax.Array, size: jax.Array, align_corners: bool) -> jax.Array:
    if align_corners:
        return size - 1 - abs(i % jnp.maximum(2 * size - 2, 1) - (size - 1))
    return size - 0.5 - abs(i % (2 * size) - (size - 0.5))


_INTERPOLATION_MODES = {
    "nearest": lambda coordinate: [(jnp.rint(coordinate), jnp.ones_like(coordinate))],
    "linear": compute_linear_taps,
    "cubic": _compute_cubic_taps,
}
_PADDING_MODES = {
    "zeros": lambda i, *_: i,
    "border": lambda i, size, _: i.clip(0, size - 1),
    "reflection": _apply_reflection,
}


@op("GridSample", since=20)
def grid_sample(
    x: jax.Array,
    points: jax.Array,
    *,
    align_corners: bool = False,
    mode: str = "linear",
    padding_mode: str = "zeros",
    config: KernelConfig,
) -> jax.Array:
    if points.ndim != x.ndim or (points.shape[0], points.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise ValueError("the grid must be [batch, *spatial, number of spatial axes]")
    get_taps = select_option("mode", mode, _INTERPOLATION_MODES)
    apply_padding = select_option("padding_mode", padding_mode, _PADDING_MODES)
    points, axis_taps = widen_to_float32(points), []
    for axis, n in enumerate(x.shape[2:]):
        size, shifted = jnp.zeros((), points.dtype) + n, points[..., -1 - axis] + 1
        coordinate = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        axis_taps.append(
            [(apply_padding(i, size, align_corners), weight) for i, weight in get_taps(coordinate)]
        )
    image = (
        widen_to_float32(x) if is_float(x.dtype) or mode == "nearest" else cast_array(x, np.float64)
    )
    batch_indices = make_index_grid(jnp, points.shape[:-1])[:1]
    y = interpolate(config, *stack_taps(jnp.moveaxis(image, 1, -1), batch_indices, axis_taps))
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


@op("GridSample")
def grid_sample_16(
    x: jax.Array,
    points: jax.Array,
    *,
    align_corners: bool = False,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    config: KernelConfig,
) -> jax.Array:
    mode = mode.removeprefix("bi")
    return grid_sample(
        x, points, align_corners=align_corners, mode=mode, padding_mode=padding_mode, config=config
    )


@op("AffineGrid", host=["size"])
def affine_grid(theta: jax.Array, size: HostArray, *, align_corners: bool = False) -> jax.Array:
    spatial, matrix = size.tolist()[2:], widen_to_float32(theta)
    if theta.shape[1:] != (len(spatial), len(spatial) + 1):
        raise ValueError(
            f"theta has shape {theta.shape}, which does not match {len(spatial)} spatial axes"
        )
    columns = jnp.expand_dims(matrix, range(1, 1 + len(spatial)))
    y = columns[..., -1]
    for axis, (n, i) in enumerate(zip(spatial, make_index_grid(jnp, spatial), strict=True)):
        length = jnp.zeros((), matrix.dtype) + n
        doubled = 2 * i[None, ..., None].astype(matrix.dtype)
        shifted = doubled / jnp.maximum(length - 1, 1) if align_corners else (doubled + 1) / length
        y += (shifted - 1) * columns[..., -2 - axis]
    return y.astype(theta.dtype)


@op("DeformConv")
def deform_conv(
    x: jax.Array,
    w: jax.Array,
    offset: jax.Array,
    b: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    config: KernelConfig,
    **geometry: Unpack[WindowAttributes],
) -> jax.Array:
    (batch, channels, *spatial), (output_channels, group_channels, *kernel_shape) = x.shape, w.shape
    window = make_window(spatial, kernel_shape, geometry)
    output_shape, tap_count = window.get_output_shape((1, *spatial, 1))[1:], math.prod(kernel_shape)
    sample_shape = batch, offset_group, *kernel_shape, *output_shape
    index = list(map(jnp.asarray, make_index_grid(jnp, sample_shape)))
    offset = widen_to_float32(offset).reshape(
        batch, offset_group, *kernel_shape, len(kernel_shape), *output_shape
    )
    shifts = jnp.unstack(offset, axis=2 + len(kernel_shape))
    axis_taps = [
        compute_linear_taps(i.astype(offset.dtype) + shift)
        for i, shift in zip(window.get_input_coordinates(index[2:]), shifts, strict=True)
    ]
    image = widen_to_float32(x).reshape(batch, offset_group, channels // offset_group, *spatial)
    patches = interpolate(config, *stack_taps(jnp.moveaxis(image, 2, -1), index[:2], axis_taps))
    if mask is not None:
        patches *= widen_to_float32(mask).reshape(*sample_shape, 1)
    patches = jnp.moveaxis(patches, -1, 2).reshape(
        batch, group, group_channels * tap_count, math.prod(output_shape)
    )
    matrices = widen_to_float32(w).reshape(
        group, output_channels // group, group_channels * tap_count
    )
    y = einsum(patches, matrices, equation="ngip,goi->ngop", config=config)
    y = y.reshape(batch, output_channels, *output_shape)
    if b is not None:
        y = y + widen_to_float32(b).reshape(1, output_channels, *[1] * len(kernel_shape))
    return y.astype(x.dtype)
