"""Gathers, slices and other operators that select elements by index."""

import itertools
from collections.abc import Sequence
from types import EllipsisType

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.top_k import SortOrder, select_top_k
from jaxort.ops.common import (
    Array,
    HostArray,
    cast_array,
    ensure_jax_array,
    get_array_namespace,
    get_numpy_dtype,
    make_index_grid,
    make_zero,
    normalize_axis,
    to_static_ints,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import INTERNAL, op
from jaxort.shapes import sizes


def require_in_range(
    context: LoweringContext, indices: Array, size: int, *, allows_negative: bool = True
) -> None:
    if not sizes.is_empty(indices):
        xp, sentinel = get_array_namespace(indices), np.iinfo(indices.dtype).min
        is_valid = (indices >= (-size if allows_negative else 0)) & (indices < size)
        # One reduction both detects an invalid index and finds its value.
        invalid_index = xp.where(is_valid, sentinel, xp.maximum(indices, sentinel + 1)).max()
        context.require(
            invalid_index == sentinel,
            "index {} is out of range for an axis of size {}",
            invalid_index,
            size,
        )


def unpack_nd_indices(
    context: LoweringContext, indices: Array, data: Array, first_axis: int = 0
) -> tuple[Array, ...]:
    """Splits the last axis of `indices` into one range-checked index array per axis."""
    columns = tuple(indices[..., i] for i in range(indices.shape[-1]))
    for axis, column in enumerate(columns, first_axis):
        require_in_range(context, column, data.shape[axis])
    return columns


def _gather_with_fill(data: Array, index: tuple[Array | slice, ...]) -> Array:
    """Returns `data[index]`. If no check can raise, an invalid index reads NaN, unclamped."""
    if get_array_namespace(data, *index) is np:
        return data[index]
    if sizes.is_empty(data):  # JAX rejects a gather from an empty axis, even with no indices.
        data = jnp.zeros(
            [
                max_dim(n, int(not isinstance(i, slice)))
                for n, i in itertools.zip_longest(data.shape, index, fillvalue=slice(None))
            ],
            data.dtype,
        )
    return jnp.asarray(data).at[index].get(mode="fill")


@op("Gather", static=["indices"], numpy=True)
def gather(data: Array, indices: Array, *, axis: int = 0, context: LoweringContext) -> Array:
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    is_static = get_array_namespace(indices) is np and isinstance(size, int)
    is_in_range = is_static and ((indices >= -size) & (indices < size)).all()
    indices = indices if get_array_namespace(data) is np else ensure_jax_array(indices)
    if not is_in_range:  # Checked at run time: a branch with an invalid constant may never run.
        require_in_range(context, indices, size)
    return _gather_with_fill(data, (*[slice(None)] * axis, indices))


@op("LookUpRows", domain=INTERNAL)
def look_up_rows(table: Array, indices: Array, *, context: LoweringContext) -> Array:
    """Gathers rows by token ID or position. Unlike Gather, it rejects negative `indices`."""
    require_in_range(context, indices, table.shape[0], allows_negative=False)
    return _gather_with_fill(table, (jnp.where(indices < 0, table.shape[0], indices),))


def make_element_indices(
    context: LoweringContext, data: Array, indices: Array, axis: int
) -> tuple[Array, ...]:
    """Returns the coordinates of each element of `indices`, with its value along `axis`."""
    axis = normalize_axis(axis, data.ndim)
    if any(indices.shape[i] > data.shape[i] for i in range(data.ndim) if i != axis):
        raise ValueError(f"the indices are larger than the data along an axis other than {axis}")
    require_in_range(context, indices, data.shape[axis])
    index = make_index_grid(get_array_namespace(data, indices), indices.shape)
    index[axis] = indices
    return tuple(index)


@op("GatherElements", numpy=True)
def gather_elements(
    data: Array, indices: Array, *, axis: int = 0, context: LoweringContext
) -> Array:
    index, axis = (
        make_element_indices(context, data, indices, axis),
        normalize_axis(axis, data.ndim),
    )
    if get_array_namespace(data, indices) is np or sizes.is_empty(data):
        return _gather_with_fill(data, index)
    # take_along_axis avoids materializing the coordinates of every element.
    limits = (*indices.shape[:axis], data.shape[axis], *indices.shape[axis + 1 :])
    return jnp.take_along_axis(lax.slice(data, [0] * data.ndim, limits), indices, axis, mode="fill")


@op("GatherND", numpy=True)
def gather_nd(
    data: Array, indices: Array, *, batch_dims: int = 0, context: LoweringContext
) -> Array:
    if indices.shape[:batch_dims] != data.shape[:batch_dims]:
        raise ValueError(f"the first {batch_dims} dimensions of the data and the indices differ")
    columns = unpack_nd_indices(context, indices, data, batch_dims)
    batch = make_index_grid(get_array_namespace(data, indices), indices.shape[:-1])[:batch_dims]
    return _gather_with_fill(data, (*batch, *columns))


@op("DynamicSlice", host=["starts", "ends", "axes", "steps"], numpy=True)
@op("Slice", since=10, host=["starts", "ends", "axes", "steps"], numpy=True)
def slice_(
    data: Array,
    starts: HostArray | Sequence[int],
    ends: HostArray | Sequence[int],
    axes: HostArray | Sequence[int] | None = None,
    steps: HostArray | Sequence[int] | None = None,
    *,
    channels_last: bool = False,
) -> Array:
    given_axes = range(len(starts)) if axes is None else to_static_ints(axes)
    sliced_axes = [normalize_axis(axis, data.ndim, channels_last) for axis in given_axes]
    if len(set(sliced_axes)) < len(sliced_axes):
        raise ValueError(f"the axes {list(given_axes)} contain a duplicate")
    steps = [1] * len(starts) if steps is None else to_static_ints(steps)
    bounds = (np.asarray(x).tolist() for x in (starts, ends))
    offsets, limits, strides = [0] * data.ndim, list(data.shape), [1] * data.ndim
    for start, end, axis, step in zip(*bounds, sliced_axes, steps, strict=True):
        data = get_array_namespace(data).flip(data, axis) if step < 0 else data
        offsets[axis], limits[axis], strides[axis] = _normalize_slice(
            data.shape[axis], start, end, step
        )
    if get_array_namespace(data) is np:
        index: tuple[EllipsisType | slice, ...] = (..., *map(slice, offsets, limits, strides))
        return data[index]
    with sizes.assume_distinct(*data.shape, *offsets, *limits):
        return lax.slice(data, offsets, limits, strides)


def _normalize_slice(size: int, start: int, end: int, step: int) -> tuple[int, int, int]:
    """Returns a slice's start, limit and stride, on the flipped axis if `step` is negative."""
    if step == 0:
        raise ValueError("steps must not contain 0")
    start, end = (i + size if i < 0 else i for i in (start, end))
    if step < 0:  # ONNX clamps a start below 0 to the first element; Python selects nothing.
        start, end = size - 1 - max_dim(start, 0), size - 1 - end
    start = min_dim(max_dim(start, 0), size)
    end = max_dim(min_dim(end, size), start)
    return start, end, min(abs(step), max(sizes.get_upper_bound(size), 1))


@op("Slice", numpy=True)
def slice_1(
    data: Array, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Array:
    return slice_(data, starts, ends, axes)


@op("Trilu", host=["k"], numpy=True)
def trilu(x: Array, k: HostArray | None = None, *, upper: bool = True) -> Array:
    (*_, rows, columns), xp = x.shape, get_array_namespace(x)
    diagonal = 0 if k is None else min_dim(max_dim(k.item(), -rows), columns)
    offsets = xp.arange(columns) - xp.arange(rows)[:, None] - diagonal
    return xp.where(offsets >= 0 if upper else offsets <= 0, x, make_zero(x.dtype))


@op("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = make_index_grid(jnp, x.shape)
    return cast_array(
        columns - rows == min(max(k, -(2**31)), 2**31 - 1),
        get_numpy_dtype(dtype) if dtype else x.dtype,
    )


@op("OneHot", since=11, host=["depth"], static=["values"], numpy=True, unbounded_output=True)
def one_hot(indices: Array, depth: HostArray, values: Array, *, axis: int = -1) -> Array:
    indices = cast_array(indices, np.int64)
    indices = get_array_namespace(indices).where(indices < 0, indices + int(depth.item()), indices)
    return one_hot_9(indices, depth, values, axis=axis)


@op("OneHot", host=["depth"], static=["values"], numpy=True, unbounded_output=True)
def one_hot_9(indices: Array, depth: HostArray, values: Array, *, axis: int = -1) -> Array:
    if values.shape != (2,) or depth.item() < 1:
        raise ValueError("values must have shape (2,), and depth must be positive")
    xp, axis = get_array_namespace(indices, values), normalize_axis(axis, indices.ndim + 1)
    classes = xp.expand_dims(
        xp.arange(int(depth.item())), [i for i in range(indices.ndim + 1) if i != axis]
    )
    is_hot = xp.expand_dims(cast_array(indices, np.int64), axis) == classes
    return xp.where(is_hot, values[1, ...], values[0, ...])


@op("ReverseSequence")
def reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0, context: LoweringContext
) -> Array:
    if {batch_axis, time_axis} != {0, 1} or lengths.shape != (x.shape[batch_axis],):
        raise ValueError(
            "batch_axis and time_axis must be 0 and 1 in either order, "
            "with one sequence length for each batch element"
        )
    max_length = x.shape[time_axis]
    context.require(
        ((lengths >= 0) & (lengths <= max_length)).all(),
        "a sequence length is not in [0, {}]",
        max_length,
    )
    index, ends = make_index_grid(jnp, x.shape[:2]), jnp.expand_dims(lengths, time_axis)
    time = index[time_axis]
    index[time_axis] = jnp.where(time < ends, ends - 1 - time, time)
    return _gather_with_fill(x, tuple(index))


@op("TopK", since=10, host=["k"])
def top_k(
    x: Array,
    k: HostArray,
    *,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,  # noqa: A002
    config: KernelConfig,
) -> tuple[Array, Array]:
    """Ties select the lower index, and NaN compares greater than every number."""
    axis, count = normalize_axis(axis, x.ndim), k.item()
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, which is out of range for an axis of size {x.shape[axis]}")
    order = SortOrder(descending=bool(largest), nan_first=bool(largest))
    values, indices = select_top_k(config, x, axis=axis, k=count, order=order)
    return values, cast_array(indices, np.int64)


@op("TopK")
def top_k_1(x: Array, *, axis: int = -1, k: int, config: KernelConfig) -> tuple[Array, Array]:
    return top_k(x, np.array(k), axis=axis, config=config)
