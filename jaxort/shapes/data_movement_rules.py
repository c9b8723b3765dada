"""Padding rules for data movement, in which an element's index depends on the actual sizes."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Atom
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from jaxort.shapes import padding, sizes
from jaxort.shapes.dynamic_padder import DynamicPadder, get_aval, register_padding_rule
from jaxort.shapes.sizes import Dim, SymbolicSize

_MODE = lax.GatherScatterMode


@register_padding_rule("broadcast_in_dim", "iota")
def _pad_broadcast(padder: DynamicPadder, eqn: JaxprEqn, *operands: Array) -> Array:
    return padder.bind_primitive(eqn, *operands, shape=padder.get_padded_shape(eqn.params["shape"]))


def _slice_axis(
    padder: DynamicPadder,
    x: Array,
    axis: int,
    start: Dim,
    padded_size: int,
    fill: ArrayLike | None = None,
) -> Array:
    """Returns `padded_size` elements of `axis` from `start`. Out-of-range elements are `fill`."""
    low, high = sizes.get_bounds(start)
    before, after = max(-low, 0), max(high + padded_size - x.shape[axis], 0)
    if before or after:  # XLA would clamp the start of an out-of-range slice.
        widths = [(before, after, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, padding.get_padding_value(x.dtype) if fill is None else fill, widths)
    if not isinstance(start, SymbolicSize):
        return lax.slice_in_dim(x, start + before, start + before + padded_size, axis=axis)
    start_index = padder.compute_int32_size(start + before)
    return lax.dynamic_slice_in_dim(x, start_index, padded_size, axis, allow_negative_indices=False)


@register_padding_rule("slice")
def _pad_slice(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    strides = [int(n) for n in eqn.params["strides"] or [1] * x.ndim]
    padded_shape = padder.get_padded_shape(padder.get_shape(eqn.outvars[0]))
    for axis, start in enumerate(eqn.params["start_indices"]):
        x = _slice_axis(
            padder, x, axis, start, max((padded_shape[axis] - 1) * strides[axis] + 1, 0)
        )
    return lax.slice(x, [0] * x.ndim, x.shape, strides)


@register_padding_rule("split")
def _pad_split(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> list[Array]:
    lengths = [n if isinstance(n, SymbolicSize) else int(n) for n in eqn.params["sizes"]]
    pairs = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return [
        _slice_axis(padder, x, eqn.params["axis"], start, padder.get_padded_size(n))
        for start, n in pairs
    ]


@register_padding_rule("pad")
def _pad_pad(padder: DynamicPadder, eqn: JaxprEqn, x: Array, fill: Array) -> Array:
    widths, padded_shape = (
        eqn.params["padding_config"],
        padder.get_padded_shape(padder.get_shape(eqn.outvars[0])),
    )
    masked_axes = [
        axis for axis, (_, after, _) in enumerate(widths) if sizes.get_upper_bound(after) > 0
    ]
    x = padder.mask_padding(x, eqn.invars[0], masked_axes, fill)
    x = lax.pad(x, fill, [(0, 0, int(interior)) for _, _, interior in widths])
    for axis, (before, _, _) in enumerate(widths):
        x = _slice_axis(padder, x, axis, -before, padded_shape[axis], fill)
    return x


@register_padding_rule("rev")
def _pad_rev(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    x = padder.bind_primitive(eqn, x)
    for axis in eqn.params["dimensions"]:
        padded_size = x.shape[axis]
        x = _slice_axis(
            padder, x, axis, padded_size - padder.get_shape(eqn.invars[0])[axis], padded_size
        )
    return x


@register_padding_rule("concatenate")
def _pad_concatenate(padder: DynamicPadder, eqn: JaxprEqn, *parts: Array) -> Array:
    axis = eqn.params["dimension"]
    lengths = padder.compute_dynamic_sizes(padder.get_shape(atom)[axis] for atom in eqn.invars)
    return padding.concatenate_padded(parts, lengths, axis)


@register_padding_rule("tile")
def _pad_tile(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    padded_shape = padder.get_padded_shape(padder.get_shape(eqn.outvars[0]))
    for axis, size in enumerate(padder.get_shape(eqn.invars[0])):
        if sizes.get_upper_bound(eqn.params["reps"][axis]) != 1 and x.shape[axis]:
            x = _gather_clipped(
                x, lax.iota(np.int32, padded_shape[axis]) % padder.compute_int32_size(size), axis
            )
    return x


def _gather_clipped(x: Array, indices: Array, axis: int) -> Array:
    return jnp.take(x, indices, axis, mode="clip")


@register_padding_rule("reshape")
def _pad_reshape(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    """Splits the axes into groups that exchange no elements, and reshapes each group."""
    old_shape, new_shape = padder.get_shape(eqn.invars[0]), padder.get_shape(eqn.outvars[0])
    if (order := eqn.params["dimensions"]) is not None:
        x, old_shape = x.transpose(order), tuple(old_shape[axis] for axis in order)
    if not x.size or 0 in padder.get_padded_shape(new_shape):
        return jnp.zeros(padder.get_padded_shape(new_shape), x.dtype)
    groups = list(
        _group_reshape_axes(
            *(
                [n for n in shape if padder.get_padded_size(n) != 1]
                for shape in (old_shape, new_shape)
            )
        )
    )
    x = x.reshape([math.prod(padder.get_padded_shape(old_group)) for old_group, _ in groups])
    for axis, (old_group, new_group) in enumerate(groups):
        if sizes.has_symbolic_size([*old_group[1:], *new_group[1:]]):
            x = _convert_padded_layout(padder, x, axis, old_group, new_group)
        else:  # Only the group's leading axis is dynamic, so the padding stays at the end.
            x = padding.pad_axis_to_size(x, axis, math.prod(padder.get_padded_shape(new_group)))
    return x.reshape(padder.get_padded_shape(new_shape))


def _group_reshape_axes(
    old_shape: Sequence[Dim], new_shape: Sequence[Dim]
) -> Iterator[tuple[Sequence[Dim], Sequence[Dim]]]:
    """Yields the shortest pairs of consecutive dimensions whose products are equal."""

    def is_group_boundary(i: int, j: int) -> bool:
        sides = ((old_shape[:i], new_shape[:j]), (old_shape[i:], new_shape[j:]))
        return any(sizes.get_terms(math.prod(a)) == sizes.get_terms(math.prod(b)) for a, b in sides)

    for i, j in itertools.product(range(1, len(old_shape)), range(1, len(new_shape))):
        if is_group_boundary(i, j):
            yield old_shape[:i], new_shape[:j]
            yield from _group_reshape_axes(old_shape[i:], new_shape[j:])
            return
    yield old_shape, new_shape


def _convert_padded_layout(
    padder: DynamicPadder, x: Array, axis: int, old_group: Sequence[Dim], new_group: Sequence[Dim]
) -> Array:
    """Converts the flattened `axis` from the padded layout of `old_group` to that of `new_group`.

    It gathers whole rows if the trailing dimensions have a static common factor.
    """
    trailing_sizes = [
        group[-1] if group and not isinstance(group[-1], SymbolicSize) else 1
        for group in (old_group, new_group)
    ]
    row_size = math.gcd(*trailing_sizes)
    old_group, new_group = (
        [*group[:-1], group[-1] // row_size] if group else [1] for group in (old_group, new_group)
    )
    padded_shape = [sizes.get_upper_bound(n) for n in new_group]
    flat_index: ArrayLike = 0
    for i, size in enumerate(new_group):
        flat_index = flat_index * padder.compute_int32_size(size) + lax.broadcasted_iota(
            np.int32, padded_shape, i
        )
    source_index: ArrayLike = 0
    stride = 1
    for size in reversed(old_group[1:]):
        source_index += lax.rem(flat_index, padder.compute_int32_size(size)) * stride
        flat_index, stride = (
            lax.div(flat_index, padder.compute_int32_size(size)),
            stride * sizes.get_upper_bound(size),
        )
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    rows = _gather_clipped(
        x.reshape(*outer, -1, row_size, *inner), jnp.ravel(source_index + flat_index * stride), axis
    )
    return rows.reshape(*outer, -1, *inner)


def _clamp_starts(
    padder: DynamicPadder, x: Array, atom: Atom, lengths: Sequence[Dim], starts: Sequence[Array]
) -> tuple[Array, list[Array]]:
    """Returns `x`, padded so that XLA does not clamp, and `starts`, clamped to the actual shape."""
    max_starts = [n - length for n, length in zip(get_aval(atom).shape, lengths, strict=True)]
    required_shape = [
        sizes.get_upper_bound(n) + padder.get_padded_size(m)
        for n, m in zip(max_starts, lengths, strict=True)
    ]
    pairs = zip(starts, max_starts, strict=True)
    clamped = [jnp.clip(i, 0, padder.compute_size(n)).astype(np.int32) for i, n in pairs]
    return padding.pad_to_shape(x, tuple(map(max, x.shape, required_shape))), clamped


@register_padding_rule("dynamic_slice")
def _pad_dynamic_slice(padder: DynamicPadder, eqn: JaxprEqn, x: Array, *starts: Array) -> Array:
    lengths = eqn.params["slice_sizes"]
    x, clamped = _clamp_starts(padder, x, eqn.invars[0], lengths, starts)
    return padder.bind_primitive(eqn, x, *clamped, slice_sizes=padder.get_padded_shape(lengths))


@register_padding_rule("dynamic_update_slice")
def _pad_dynamic_update_slice(
    padder: DynamicPadder, eqn: JaxprEqn, x: Array, update: Array, *starts: Array
) -> Array:
    shape = padder.get_shape(eqn.invars[1])
    x, clamped = _clamp_starts(padder, x, eqn.invars[0], shape, starts)
    if sizes.has_symbolic_size(shape):
        current = lax.dynamic_slice(x, clamped, update.shape)
        update = jnp.where(
            padding.make_data_mask(update.shape, padder.compute_dynamic_sizes(shape)),
            update,
            current,
        )
    return padder.bind_primitive(eqn, x, update, *clamped)


def _clamp_indices(
    padder: DynamicPadder, indices: Array, max_starts: Sequence[Dim], mode: lax.GatherScatterMode
) -> Array:
    """Clamps each index above `max_starts`, or makes it out of bounds, according to `mode`."""
    if not sizes.has_symbolic_size(max_starts):
        return indices
    indices = indices.astype(jnp.promote_types(indices.dtype, np.int32))
    limits = jnp.stack([padder.compute_int32_size(n) for n in max_starts]).astype(indices.dtype)
    limits = lax.expand_dims(limits, range(indices.ndim - 1))
    return jnp.where(indices > limits, limits if mode == _MODE.CLIP else -1, indices)


@register_padding_rule("gather")
def _pad_gather(padder: DynamicPadder, eqn: JaxprEqn, x: Array, indices: Array) -> Array:
    lengths, axes = eqn.params["slice_sizes"], eqn.params["dimension_numbers"].start_index_map
    max_starts = [padder.get_shape(eqn.invars[0])[axis] - lengths[axis] for axis in axes]
    for axis, start in zip(axes, max_starts, strict=True):
        required_size = sizes.get_upper_bound(start) + padder.get_padded_size(lengths[axis])
        x = padding.pad_axis_to_size(x, axis, max(required_size, x.shape[axis]))
    indices = _clamp_indices(padder, indices, max_starts, eqn.params["mode"])
    overrides = {"indices_are_sorted": False, "unique_indices": False}
    return padder.bind_primitive(
        eqn, x, indices, slice_sizes=padder.get_padded_shape(lengths), **overrides
    )


@register_padding_rule("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")
def _pad_scatter(
    padder: DynamicPadder, eqn: JaxprEqn, x: Array, indices: Array, updates: Array
) -> Array:
    dimension_numbers, (shape, _, update_shape) = (
        eqn.params["dimension_numbers"],
        map(padder.get_shape, eqn.invars),
    )
    collapsed_axes = (
        *dimension_numbers.inserted_window_dims,
        *dimension_numbers.operand_batching_dims,
    )
    window_axes = [axis for axis in range(x.ndim) if axis not in collapsed_axes]
    window = dict(
        zip(
            window_axes,
            (update_shape[i] for i in dimension_numbers.update_window_dims),
            strict=True,
        )
    )
    if any(isinstance(n, SymbolicSize) and n is not shape[axis] for axis, n in window.items()):
        raise NotImplementedError("its update window is a dynamic part of an axis")
    max_starts = [
        shape[axis] - window.get(axis, 1) for axis in dimension_numbers.scatter_dims_to_operand_dims
    ]
    if eqn.params["mode"] == _MODE.CLIP or not max_starts:
        raise NotImplementedError("it cannot drop the padding of its updates")
    indices = _clamp_indices(padder, indices, max_starts, _MODE.FILL_OR_DROP)
    indices = padder.mask_padding(indices, eqn.invars[1], range(indices.ndim - 1), -1)
    overrides = {"indices_are_sorted": False, "unique_indices": False, "mode": _MODE.FILL_OR_DROP}
    return padder.bind_primitive(eqn, x, indices, updates, **overrides)
