"""Maps each contiguous run of a rearranged array to the run of the operand that it copies.

Each rule applies its primitive to an array of run indices, which is far smaller than the operand.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxort.kernels.backends import UnsupportedError

Shape = Sequence[int]

NO_SOURCE = -1


class RunMap(NamedTuple):
    sources: Array  # The source run of each output run, or `NO_SOURCE` for a run of `fill`.
    length: int  # The length of a source run.
    margins: tuple[int, int] = (0, 0)  # Elements of `fill` before and after. Negative crops.
    fill: ArrayLike = 0


def _make_run_indices(shape: Shape) -> Array:
    return lax.iota(np.int32, math.prod(shape)).reshape(shape)


def _find_last_changed_axis(is_changed: Sequence[bool]) -> int:
    return max((axis for axis, changed in enumerate(is_changed) if changed), default=0)


def _map_pad_runs(
    shape: Shape, fill: Array, *, padding_config: Sequence[tuple[int, int, int]]
) -> RunMap:
    axis = _find_last_changed_axis(list(map(any, padding_config)))
    before, after, interior = padding_config[axis]
    if interior:
        raise UnsupportedError(f"interior padding of {interior} is unsupported")
    sources = lax.pad(_make_run_indices(shape[:axis]), np.int32(NO_SOURCE), padding_config[:axis])
    inner_size = math.prod(shape[axis + 1 :])
    return RunMap(
        sources, shape[axis] * inner_size, (before * inner_size, after * inner_size), fill
    )


def _map_slice_runs(
    shape: Shape, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> RunMap:
    bounds = start_indices, limit_indices, strides or [1] * len(shape)
    axis = _find_last_changed_axis(
        [
            axis_bounds != (0, n, 1)
            for axis_bounds, n in zip(zip(*bounds, strict=True), shape, strict=True)
        ]
    )
    start, limit, stride = (bound[axis] for bound in bounds)
    inner_size, outer_rank = math.prod(shape[axis + 1 :]), axis + (stride > 1)
    sources = lax.slice(
        _make_run_indices(shape[:outer_rank]), *(bound[:outer_rank] for bound in bounds)
    )
    if stride > 1:
        return RunMap(sources, inner_size)
    return RunMap(
        sources, shape[axis] * inner_size, (-start * inner_size, (limit - shape[axis]) * inner_size)
    )


def _map_tile_runs(shape: Shape, *, reps: Shape) -> RunMap:
    axis = _find_last_changed_axis([n != 1 for n in reps])
    return RunMap(
        jnp.tile(_make_run_indices((*shape[:axis], 1)), reps[: axis + 1]), math.prod(shape[axis:])
    )


def _map_broadcast_runs(
    operand_shape: Shape, *, shape: Shape, broadcast_dimensions: Shape, **_: object
) -> RunMap:
    sizes = dict(zip(broadcast_dimensions, operand_shape, strict=True))
    aligned_shape = [sizes.get(axis, 1) for axis in range(len(shape))]
    outer_rank = 1 + _find_last_changed_axis(
        [a != b for a, b in zip(aligned_shape, shape, strict=True)]
    )
    sources = jnp.broadcast_to(_make_run_indices(aligned_shape[:outer_rank]), shape[:outer_rank])
    return RunMap(sources, math.prod(shape[outer_rank:]))


def _map_transpose_runs(shape: Shape, *, permutation: Shape) -> RunMap:
    non_unit_axes = [axis for axis in permutation if shape[axis] != 1]
    outer_rank = 1 + max(
        (a for a, b in zip(non_unit_axes, sorted(non_unit_axes), strict=True) if a != b), default=0
    )
    sources = _make_run_indices(shape[:outer_rank]).transpose(
        [axis for axis in permutation if axis < outer_rank]
    )
    return RunMap(sources, math.prod(shape[outer_rank:]))


def _map_gather_runs(
    shape: Shape,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    **_: object,
) -> RunMap:
    axes = dimension_numbers
    indexed_axes = {*axes.start_index_map, *axes.collapsed_slice_dims, *axes.operand_batching_dims}
    outer_rank = 1 + _find_last_changed_axis(
        [i in indexed_axes or n != shape[i] for i, n in enumerate(slice_sizes)]
    )
    outer_offset_count = len(axes.offset_dims) - (len(shape) - outer_rank)
    rank = indices.ndim - 1 + len(axes.offset_dims)
    if tuple(axes.offset_dims[outer_offset_count:]) != tuple(
        range(rank - len(shape) + outer_rank, rank)
    ):
        raise UnsupportedError("the gather's unsliced axes are not the last axes of its result")
    axes = axes._replace(offset_dims=axes.offset_dims[:outer_offset_count])
    sources = lax.gather(
        _make_run_indices(shape[:outer_rank]),
        indices,
        axes,
        slice_sizes[:outer_rank],
        mode=mode,
        fill_value=NO_SOURCE,
    )
    return RunMap(
        sources, math.prod(shape[outer_rank:]), fill=0 if fill_value is None else fill_value
    )


# A rule takes the first operand's shape, the other operands and the primitive's parameters.
RULES: dict[str, Callable[..., RunMap]] = {
    "broadcast_in_dim": _map_broadcast_runs,
    "gather": _map_gather_runs,
    "pad": _map_pad_runs,
    "slice": _map_slice_runs,
    "tile": _map_tile_runs,
    "transpose": _map_transpose_runs,
}
