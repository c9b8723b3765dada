"""lax primitives that move elements, in NumPy. They return views wherever they can."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from numpy.lib.stride_tricks import as_strided

from jaxort.interpreter.rules.registry import register_rule

type Shape = Sequence[int]


@register_rule("copy", "stop_gradient", "materialize")
def _evaluate_identity(x: np.ndarray, **_: object) -> np.ndarray:
    return x


@register_rule("optimization_barrier")
def _evaluate_barrier(*operands: np.ndarray) -> Sequence[np.ndarray]:
    return operands


@register_rule("reshape")
def _evaluate_reshape(
    x: np.ndarray, *, new_sizes: Shape, dimensions: Shape | None, **_: object
) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


@register_rule("squeeze")
def _evaluate_squeeze(x: np.ndarray, *, dimensions: tuple[int, ...]) -> np.ndarray:
    return x.squeeze(dimensions)


@register_rule("transpose")
def _evaluate_transpose(x: np.ndarray, *, permutation: Shape) -> np.ndarray:
    return x.transpose(permutation)


@register_rule("rev")
def _evaluate_rev(x: np.ndarray, *, dimensions: tuple[int, ...]) -> np.ndarray:
    return np.flip(x, dimensions)


@register_rule("broadcast_in_dim")
def _evaluate_broadcast(
    x: np.ndarray, *, shape: tuple[int, ...], broadcast_dimensions: Shape, **_: object
) -> np.ndarray:
    expanded = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
        expanded[axis] = size
    x = x.reshape(expanded)
    return x if x.shape == shape else np.broadcast_to(x, shape)


@register_rule("iota")
def _evaluate_iota(
    *, dtype: np.dtype, shape: tuple[int, ...], dimension: int, **_: object
) -> np.ndarray:
    indices = np.arange(shape[dimension]).astype(dtype, copy=False)
    return _evaluate_broadcast(indices, shape=shape, broadcast_dimensions=[dimension])


@register_rule("tile")
def _evaluate_tile(x: np.ndarray, *, reps: Shape) -> np.ndarray:
    return np.tile(x, reps)


@register_rule("concatenate")
def _evaluate_concatenate(*operands: np.ndarray, dimension: int) -> np.ndarray:
    return np.concatenate(operands, dimension)


@register_rule("stack")
def _evaluate_stack(*operands: np.ndarray, axis: int) -> np.ndarray:
    return np.stack(operands, axis) if axis else np.array(operands)  # np.stack is slow to start.


@register_rule("unstack")
def _evaluate_unstack(x: np.ndarray, *, axis: int) -> Sequence[np.ndarray]:
    return np.unstack(x, axis=axis)


@register_rule("split")
def _evaluate_split(x: np.ndarray, *, sizes: Shape, axis: int) -> Sequence[np.ndarray]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[*[slice(None)] * axis, slice(*pair)] for pair in bounds]


@register_rule("slice")
def _evaluate_slice(
    x: np.ndarray, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or itertools.repeat(1)))]


def _clamp_window(x: np.ndarray, starts: Sequence[np.ndarray], sizes: Shape) -> tuple[slice, ...]:
    axes = zip(starts, sizes, x.shape, strict=True)
    clamped = ((max(min(int(start), extent - size), 0), size) for start, size, extent in axes)
    return tuple(slice(start, start + size) for start, size in clamped)


@register_rule("dynamic_slice")
def _evaluate_dynamic_slice(x: np.ndarray, *starts: np.ndarray, slice_sizes: Shape) -> np.ndarray:
    return x[_clamp_window(x, starts, slice_sizes)]


@register_rule("dynamic_update_slice")
def _evaluate_update_slice(x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    result = np.array(x, order="C")
    result[_clamp_window(x, starts, update.shape)] = update
    return result


@register_rule("pad")
def evaluate_pad(
    x: np.ndarray, fill: np.ndarray, *, padding_config: Sequence[tuple[int, int, int]]
) -> np.ndarray:
    """Each entry of `padding_config` has the widths before, after and between the elements."""
    if not any(map(any, padding_config)):
        return x
    shape, targets, crops = [], [], []
    for size, (before, after, interior) in zip(x.shape, padding_config, strict=True):
        start, length = max(before, 0), size + max(size - 1, 0) * interior
        shape.append(start + length + max(after, 0))
        targets.append(slice(start, start + length, interior + 1))
        crops.append(slice(start - before, start + length + after))
    result = np.full(shape, fill, x.dtype)
    result[tuple(targets)] = x
    return result[tuple(crops)]


def _index_windows(
    x: np.ndarray,
    indices: np.ndarray,
    window_shape: Shape,
    index_axes: Shape,
    batch_axes: Sequence[tuple[int, int]],
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Returns a view of all windows of `x`, the index of those selected, and which are in bounds.

    Args:
        x: The operand of a gather or a scatter.
        indices: [..., len(index_axes)], the windows' starts. They are clamped.
        window_shape: The window's size along each axis of `x`.
        index_axes: The axes of `x` that `indices` refer to.
        batch_axes: Pairs of an axis of `x` and the axis of `indices` that runs along with it.
    """
    batch_shape = indices.shape[:-1]
    counts = [extent - size + 1 for extent, size in zip(x.shape, window_shape, strict=True)]
    windows = as_strided(x.view(f"V{x.itemsize}"), (*counts, *window_shape), 2 * x.strides)
    starts = [np.zeros(batch_shape, np.intp)] * x.ndim
    is_valid = np.ones(batch_shape, bool)
    for i, axis in enumerate(index_axes):
        start = indices[..., i].astype(np.intp)
        starts[axis] = np.minimum(np.maximum(start, 0), counts[axis] - 1)
        is_valid &= starts[axis] == start
    for axis, batch_axis in batch_axes:
        starts[axis] = _evaluate_iota(
            dtype=np.dtype(np.intp), shape=batch_shape, dimension=batch_axis
        )
    return windows.view(x.dtype), starts, is_valid


def _selects_whole_rows(
    x: np.ndarray, indices: np.ndarray, numbers: lax.GatherDimensionNumbers, slice_sizes: Shape
) -> bool:
    """Whether a gather is `x[i, j, ...]`, with every index in bounds."""
    count = indices.shape[-1]
    leading_axes = tuple(range(count))
    return (
        numbers.start_index_map == numbers.collapsed_slice_dims == leading_axes
        and not numbers.operand_batching_dims
        and count > 0
        and tuple(slice_sizes[count:]) == x.shape[count:]
        and bool(((indices >= 0) & (indices < x.shape[:count])).all())
    )


@register_rule("gather")
def _evaluate_gather(
    x: np.ndarray,
    indices: np.ndarray,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: np.generic | None,
    **_: object,
) -> np.ndarray:
    offset_axes, collapsed_axes, index_axes, *batch_axes = dimension_numbers
    batch_shape = indices.shape[:-1]
    if _selects_whole_rows(x, indices, dimension_numbers, slice_sizes):
        rows = np.asarray(x[tuple(np.unstack(indices, axis=-1))])
        return np.moveaxis(rows, range(len(batch_shape), rows.ndim), offset_axes)
    if any(size > extent for size, extent in zip(slice_sizes, x.shape, strict=True)):
        if indices.size and mode != lax.GatherScatterMode.FILL_OR_DROP:
            raise ValueError(f"cannot gather from an empty axis of an array of shape {x.shape}")
        result, is_valid = np.zeros((*batch_shape, *slice_sizes), x.dtype), np.zeros((), bool)
    else:
        pairs = list(zip(*batch_axes, strict=True))
        windows, starts, is_valid = _index_windows(x, indices, slice_sizes, index_axes, pairs)
        result = np.asarray(windows[tuple(starts)])
    if mode == lax.GatherScatterMode.FILL_OR_DROP and not is_valid.all():
        is_valid = is_valid.reshape(*is_valid.shape, *[1] * x.ndim)
        result = np.where(is_valid, result, np.array(fill_value, x.dtype))
    dropped = (*collapsed_axes, *batch_axes[0])
    result = result.reshape(
        [*batch_shape, *(n for i, n in enumerate(slice_sizes) if i not in dropped)]
    )
    return np.moveaxis(result, range(len(batch_shape), result.ndim), offset_axes)


def _evaluate_scatter(
    ufunc: np.ufunc | None,
    x: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> np.ndarray:
    if not x.size or not updates.size:
        return x
    window_axes, inserted_axes, index_axes, *batch_axes = dimension_numbers
    batch_shape = indices.shape[:-1]
    updates = np.moveaxis(updates, window_axes, range(len(batch_shape), updates.ndim))
    sizes, dropped = iter(updates.shape[len(batch_shape) :]), (*inserted_axes, *batch_axes[0])
    window_shape = [1 if axis in dropped else next(sizes) for axis in range(x.ndim)]
    result, pairs = np.array(x, order="C"), list(zip(*batch_axes, strict=True))
    windows, starts, is_valid = _index_windows(result, indices, window_shape, index_axes, pairs)
    updates = updates.reshape([*batch_shape, *window_shape])
    if mode != lax.GatherScatterMode.CLIP and not is_valid.all():
        starts, updates = [np.asarray(start)[is_valid] for start in starts], updates[is_valid]
    if ufunc is None:
        windows[tuple(starts)] = updates
    else:
        ufunc.at(windows, tuple(starts), updates)
    return result


register_rule("scatter")(functools.partial(_evaluate_scatter, None))
for _name, _ufunc in {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}.items():
    register_rule(f"scatter-{_name}", f"scatter_{_name}", computes=True)(
        functools.partial(_evaluate_scatter, _ufunc)
    )


@register_rule("numpy_call")
def _call_numpy(*operands: np.ndarray, function: Callable[..., object], **_: object) -> object:
    return function(*operands)
