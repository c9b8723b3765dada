"""Pooling over regions of interest."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.interpolate import interpolate, iter_weighted_pixels
from jaxort.ops.common import make_index_grid, select_option, widen_to_float32
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.ops.standard.division import true_divide
from jaxort.ops.standard.indexing import require_in_range
from jaxort.ops.standard.sampling import Taps, compute_linear_taps, stack_taps
from jaxort.shapes import sizes

_MAX_SAMPLES = 1024  # The limit per bin and axis.
_MAX_UNROLLED_SAMPLES = 3  # Along an axis. One kernel call sums all the samples of such a bin.


@op("RoiAlign", since=16)
def roi_align(
    x: jax.Array,
    rois: jax.Array,
    batch_indices: jax.Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    config: KernelConfig,
    context: LoweringContext,
) -> jax.Array:
    if x.ndim != 4 or rois.shape != (*batch_indices.shape, 4):
        raise ValueError("X must have rank 4, and rois must be [len(batch_indices), 4]")
    require_in_range(context, batch_indices, x.shape[0])
    shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = select_option("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
    is_average = select_option("mode", mode, {"avg": True, "max": False})
    image, shape = (
        jnp.moveaxis(widen_to_float32(x), 1, -1),
        (rois.shape[0], output_height, output_width),
    )

    # The following arrays have the shape [y or x, region, 1, 1].
    corners = (widen_to_float32(rois) * spatial_scale - shift).T[..., None, None]
    starts, ends = jnp.stack([corners[1], corners[0]]), jnp.stack([corners[3], corners[2]])
    extents = ends - starts if shift else jnp.maximum(ends - starts, 1)
    bin_sizes = true_divide(extents, np.array(shape[1:], extents.dtype).reshape(2, 1, 1, 1))
    sample_counts = (
        jnp.full_like(bin_sizes, sampling_ratio) if sampling_ratio > 0 else jnp.ceil(bin_sizes)
    )
    context.require(
        (~(sample_counts > _MAX_SAMPLES)).all(),
        "a bin has over {} samples along an axis",
        _MAX_SAMPLES,
    )
    max_counts = sample_counts.astype(np.int32).clip(0, _MAX_SAMPLES).max((1, 2, 3), initial=0)

    def get_taps(axis: int, sample: jax.Array | int) -> Taps:
        bin_indices = make_index_grid(jnp, shape)[1 + axis].astype(bin_sizes.dtype)
        coordinate = (
            starts[axis]
            + bin_indices * bin_sizes[axis]
            + (sample + 0.5) * bin_sizes[axis] / sample_counts[axis]
        )
        size = x.shape[2 + axis]
        is_outside = (coordinate < -1) | (coordinate > size)
        return compute_linear_taps(jnp.where(is_outside, -2, coordinate.clip(0, size - 1)))

    leading_indices = [batch_indices[:, None, None]]
    if is_average and 0 < sampling_ratio <= _MAX_UNROLLED_SAMPLES:
        axis_taps = [
            [(i, w / sampling_ratio) for n in range(sampling_ratio) for i, w in get_taps(axis, n)]
            for axis in range(2)
        ]
        y = interpolate(config, *stack_taps(image, leading_indices, axis_taps))
        return jnp.moveaxis(y, -1, 1).astype(x.dtype)

    def add_sample(sample_index: jax.Array, total: jax.Array) -> jax.Array:
        i, j = (n.astype(bin_sizes.dtype) for n in jnp.divmod(sample_index, max_counts[1]))
        operands = stack_taps(image, leading_indices, [get_taps(0, i), get_taps(1, j)])
        if is_average:
            updated = total + interpolate(config, *operands)
        else:
            updated = functools.reduce(jnp.maximum, iter_weighted_pixels(*operands), total)
        is_sample = ((i < sample_counts[0]) & (j < sample_counts[1]))[..., None]
        return jnp.where(is_sample, updated, total)

    initial = jnp.full((*shape, x.shape[1]), 0 if is_average else -np.inf, image.dtype)
    trip_count = (
        min(sampling_ratio, _MAX_SAMPLES) ** 2
        if sampling_ratio > 0
        else max_counts[0] * max_counts[1]
    )
    total = lax.fori_loop(0, trip_count, add_sample, initial)
    count = sample_counts.clip(0).prod(0)[..., None]
    y = jnp.where(count > 0, total / count.clip(1) if is_average else total, 0)
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


op("RoiAlign")(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@op("MaxRoiPool")
def max_roi_pool(
    x: jax.Array,
    rois: jax.Array,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float = 1.0,
    context: LoweringContext,
) -> jax.Array:
    """Each row of `rois` is a batch index and two corners, both of which are inclusive."""
    corners = lax.round(widen_to_float32(rois[:, 1:]) * spatial_scale)
    batch_indices = rois[:, 0].astype(np.int32)
    require_in_range(context, batch_indices, x.shape[0])

    def get_bin_bounds(axis: int) -> tuple[jax.Array, jax.Array]:
        """Returns the start and stop of each bin along `axis`, as [region, bin] arrays."""
        count = pooled_shape[axis - 2]
        start, end = (corners[:, i, None] for i in (3 - axis, 5 - axis))
        step = true_divide(jnp.maximum(end - start + 1, 1), np.array(count, start.dtype))
        bin_indices = np.arange(count, dtype=start.dtype)[None]
        edges = jnp.floor(bin_indices * step) + start, jnp.ceil((bin_indices + 1) * step) + start
        low, high = (jnp.clip(edge.astype(np.int32), 0, x.shape[axis]) for edge in edges)
        return low, high

    # This is a sparse table: level n holds the maximum of each 2^n adjacent columns, and two such
    # ranges cover any bin.
    levels = [x.transpose(0, 3, 2, 1)]
    while 2 ** len(levels) <= sizes.get_upper_bound(x.shape[3]):
        shifted_columns = jnp.arange(x.shape[3], dtype=np.int32) + 2 ** (len(levels) - 1)
        levels.append(jnp.maximum(levels[-1], levels[-1].take(shifted_columns, 1, mode="clip")))
    (top, bottom), (left, right) = get_bin_bounds(2), get_bin_bounds(3)
    level_widths = 2 ** np.arange(1, len(levels))[None, None]
    level = ((right - left)[..., None] >= level_widths).sum(2, np.int32)
    lookups = (
        jnp.stack(levels).at[level, batch_indices[:, None], start]
        for start in (left, right - (1 << level))
    )
    # The shape is [region, bin, row, channel].
    row_maxima = jnp.maximum(*(lookup.get(mode="clip") for lookup in lookups))

    def accumulate_row(
        y: jax.Array, indexed_row: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        row_index, row = indexed_row
        is_in_bin = ((top <= row_index) & (row_index < bottom))[..., None, None]
        return jnp.where(is_in_bin, jnp.maximum(y, row[:, None]), y), None

    initial = jnp.full((rois.shape[0], *pooled_shape, x.shape[1]), -np.inf, x.dtype)
    indexed_rows = jnp.arange(x.shape[2], dtype=np.int32), jnp.moveaxis(row_maxima, 2, 0)
    y, _ = lax.scan(accumulate_row, initial, indexed_rows)
    is_empty = (bottom <= top)[:, :, None] | (right <= left)[:, None]
    return jnp.moveaxis(jnp.where(is_empty[..., None], 0, y), -1, 1)
