"""Operators that read a shape, change a shape, or create a tensor of a given shape."""

import math
import operator
from collections.abc import Sequence
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.concatenate import concatenate
from jaxort.ops.common import (
    Array,
    HostArray,
    cast_array,
    ensure_jax_array,
    get_array_namespace,
    get_numpy_dtype,
    is_float,
    make_zero,
    normalize_axis,
    select_option,
    to_static_ints,
)
from jaxort.ops.registry import op
from jaxort.shapes import arrays, sizes


@op("Identity", numpy=True, is_reshape=True)
def identity(x: Array) -> Array:
    return x


@op("Shape", numpy=True)
def shape_of(data: Array, *, start: int = 0, end: int | None = None) -> HostArray:
    return arrays.create_array(data.shape[start:end])


@op("Size", numpy=True)
def size_of(data: Array) -> HostArray:
    return arrays.create_array(data.size)


@op("Reshape", since=5, host=["shape"], numpy=True, is_reshape=True)
def reshape(data: Array, shape: HostArray, *, allowzero: bool = False) -> Array:
    if (shape < -1).any():
        raise ValueError(f"the shape {shape.tolist()} has a size below -1")
    new_shape = shape.tolist()
    for axis, size in enumerate(new_shape):
        # A data-dependent size is not replaced: if it is 0, `data` has no elements either.
        if not allowzero and sizes.get_hint(size) is not None and size == 0:
            new_shape[axis] = data.shape[axis]
    return data.reshape(new_shape)


@op("Flatten", numpy=True, is_reshape=True)
def flatten(x: Array, *, axis: int = 1) -> Array:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", since=13, host=["axes"], numpy=True, is_reshape=True)
def squeeze(data: Array, axes: HostArray | Sequence[int] | None = None) -> Array:
    unit_axes = (axis for axis, size in enumerate(data.shape) if size == 1)
    return data.squeeze(tuple(unit_axes) if axes is None else to_static_ints(axes))


@op("Squeeze", numpy=True, is_reshape=True)
def squeeze_1(data: Array, *, axes: Sequence[int] | None = None) -> Array:
    return squeeze(data, axes or None)


@op("Unsqueeze", since=13, host=["axes"], numpy=True, is_reshape=True)
def unsqueeze(data: Array, axes: HostArray | Sequence[int]) -> Array:
    return get_array_namespace(data).expand_dims(data, to_static_ints(axes))


@op("Unsqueeze", numpy=True, is_reshape=True)
def unsqueeze_1(data: Array, *, axes: Sequence[int]) -> Array:
    return unsqueeze(data, axes)


@op("Transpose", numpy=True)
def transpose(data: Array, *, perm: Sequence[int] | None = None) -> Array:
    return get_array_namespace(data).transpose(data, perm)


@op("Concat", since=4, numpy=True)
def concat(first: Array, *rest: Array, axis: int, config: KernelConfig) -> Array:
    # Exporters write an empty initial cache with mismatched other sizes, which onnxruntime accepts.
    xp = get_array_namespace(first, *rest)
    parts = [x for x in (first, *rest) if (x.size if xp is np else not sizes.is_empty(x))]
    if xp is np or len(parts) < 2:
        return xp.concatenate(parts or (first, *rest), axis)
    return concatenate(config, parts, axis=normalize_axis(axis, parts[0].ndim))


@op("Split", since=13, host=["split"], numpy=True)
def split_13(
    x: Array,
    split: HostArray | Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
    channels_last: bool = False,
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim, channels_last)
    length = x.shape[axis]
    if split is None:
        part_size = (length + outputs - 1) // outputs
        last_size = length - part_size * (outputs - 1) if num_outputs else part_size
        split = [part_size] * (outputs - 1) + [last_size]
    part_sizes = np.array(split, object).tolist()
    if len(part_sizes) != outputs or sum(part_sizes) != length or any(n < 0 for n in part_sizes):
        raise ValueError(f"an axis of {length} cannot split into {outputs} parts of {part_sizes}")
    if get_array_namespace(x) is np:
        return tuple(np.split(x, np.cumsum(part_sizes)[:-1], axis))
    return tuple(lax.split(x, part_sizes, axis))


@op("Split", since=2, numpy=True)
def split_2(
    x: Array,
    *,
    axis: int = 0,
    split: Sequence[int] | None = None,
    outputs: int,
    channels_last: bool = False,
) -> tuple[Array, ...]:
    return split_13(x, split, axis=axis, outputs=outputs, channels_last=channels_last)


@op("Expand", host=["shape"], numpy=True, unbounded_output=True)
def expand(x: Array, shape: HostArray) -> Array:
    return get_array_namespace(x).broadcast_to(
        x, jnp.broadcast_shapes(x.shape, tuple(shape.tolist()))
    )


@op("Tile", since=6, host=["repeats"], numpy=True, unbounded_output=True)
def tile(x: Array, repeats: HostArray) -> Array:
    if len(repeats) != x.ndim:
        raise ValueError(f"{len(repeats)} repeats do not match rank {x.ndim}")
    return get_array_namespace(x).tile(x, repeats.tolist())


@op("Pad", since=11, host=["pads", "axes"], static=["fill"], numpy=True, unbounded_output=True)
def pad(
    data: Array,
    pads: HostArray | Sequence[int],
    fill: Array | None = None,
    axes: HostArray | Sequence[int] | None = None,
    *,
    mode: str = "constant",
    channels_last: bool = False,
) -> Array:
    widths = np.zeros((data.ndim, 2), object)
    requested_axes = range(data.ndim) if axes is None else to_static_ints(axes)
    padded_axes = [normalize_axis(axis, data.ndim, channels_last) for axis in requested_axes]
    widths[padded_axes] = np.reshape(pads, (2, -1)).T
    if mode == "constant" and get_array_namespace(data, fill) is jnp:
        fill = np.zeros((), data.dtype) if fill is None else fill.reshape(())
        with sizes.assume_distinct(*widths.flat):
            return lax.pad(data, fill, [(before, after, 0) for before, after in widths.tolist()])
    for axis, (before, after) in enumerate(widths.tolist()):
        if before != 0 or after != 0:
            data = _pad_axis(data, axis, before, after, mode, fill)
    return data


def _pad_axis(x: Array, axis: int, before: int, after: int, mode: str, fill: Array | None) -> Array:
    """Pads one axis by a gather. Negative widths crop `x` before its elements are repeated."""
    xp, size = get_array_namespace(x), x.shape[axis]
    first = max_dim(-before, 0)
    cropped_size = size - first - max_dim(-after, 0)
    indices = xp.arange(before + size + after) - max_dim(before, 0)
    match mode:
        case "constant":
            fill_slice = np.full(
                (*x.shape[:axis], 1, *x.shape[axis + 1 :]),
                make_zero(x.dtype) if fill is None else fill.reshape(()),
                x.dtype,
            )
            x = np.concatenate([x, fill_slice], axis)
            indices = np.where((indices >= 0) & (indices < cropped_size), indices, size - first)
        case "edge" | "wrap" | "reflect" if cropped_size < 1:
            raise ValueError(f"an empty axis cannot be padded in the mode {mode!r}")
        case "edge":
            indices = xp.clip(indices, 0, cropped_size - 1)
        case "wrap":
            indices = indices % cropped_size
        case "reflect":
            last_index = cropped_size - 1
            indices = last_index - abs(indices % max_dim(2 * last_index, 1) - last_index)
        case _:
            raise ValueError(f"the mode is {mode!r}, not constant, edge, wrap or reflect")
    return xp.take(x, indices + first, axis, mode="clip")


@op("Pad", since=2, numpy=True, unbounded_output=True)
def pad_2(data: Array, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad(data, pads, np.array(value, data.dtype), mode=mode)


@op("CenterCropPad", host=["shape"], numpy=True, unbounded_output=True)
def center_crop_pad(x: Array, shape: HostArray, *, axes: Sequence[int] | None = None) -> Array:
    axes = axes or range(x.ndim)
    size_deltas = [n - x.shape[axis] for n, axis in zip(shape.tolist(), axes, strict=True)]
    before = [n // 2 if n >= 0 else -(-n // 2) for n in size_deltas]
    pads = np.array([*before, *map(operator.sub, size_deltas, before)], object)
    return pad(x, pads, None, axes)


# By mode, the permutation from [batch, *channel and block axes, y, x] to [batch, channel, y, dy, x,
# dx].
_BLOCK_PERMUTATIONS = {"DCR": (0, 3, 4, 1, 5, 2), "CRD": (0, 1, 4, 2, 5, 3)}


@op("DepthToSpace", numpy=True)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (batch, channels, height, width), order = (
        x.shape,
        select_option("mode", mode, _BLOCK_PERMUTATIONS),
    )
    shape = batch, channels // blocksize**2, height, blocksize, width, blocksize
    blocks = x.reshape([shape[axis] for axis in np.argsort(order)]).transpose(order)
    return blocks.reshape(*shape[:2], height * blocksize, width * blocksize)


@op("SpaceToDepth", numpy=True)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (batch, channels, height, width), order = (
        x.shape,
        select_option("mode", mode, _BLOCK_PERMUTATIONS),
    )
    height, width = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    return blocks.transpose(np.argsort(order).tolist()).reshape(
        batch, channels * blocksize**2, height, width
    )


@op("ConstantOfShape", host=["shape"], numpy=True, unbounded_output=True)
def constant_of_shape(shape: HostArray, *, value: HostArray | None = None, xp: ModuleType) -> Array:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return xp.broadcast_to(fill if xp is np else ensure_jax_array(fill), shape.tolist())


@op("Range", host=["start", "limit", "delta"], numpy=True, unbounded_output=True)
def range_(
    start: HostArray, limit: HostArray, delta: HostArray, *, stash_type: int = 1, xp: ModuleType
) -> Array:
    dtype = arrays.get_element_type(start)
    first, end, step = scalars = [x.item() for x in (start, limit, delta)]
    if all(map(sizes.is_integral, scalars)):
        first, end = (n if isinstance(n, sizes.SymbolicSize) else int(n) for n in (first, end))
        count = _count_steps(first, end, int(step))
    else:
        count = sizes.apply_on_host("Range", _count_steps, *scalars)
    compute_dtype = (
        jnp.promote_types(dtype, get_numpy_dtype(stash_type)) if is_float(dtype) else dtype
    )
    first, step = (
        cast_array(x if xp is np else ensure_jax_array(x), compute_dtype).reshape(())
        for x in (start, delta)
    )
    return cast_array(first + cast_array(xp.arange(max_dim(count, 0)), compute_dtype) * step, dtype)


def _count_steps(
    first: sizes.Dim | float, end: sizes.Dim | float, step: sizes.Dim | float
) -> sizes.Dim:
    if step == 0:
        raise ValueError("delta is 0")
    if isinstance(first, float) or isinstance(end, float) or isinstance(step, float):
        return math.ceil((float(end) - float(first)) / float(step))
    return (end - first + step - (1 if step > 0 else -1)) // step
