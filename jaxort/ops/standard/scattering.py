"""Operators that write elements into a tensor."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.ops.common import (
    Array,
    HostArray,
    cast_array,
    is_float,
    make_index_grid,
    normalize_axis,
    select_option,
    to_static_ints,
    widen_to_float32,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard.indexing import make_element_indices, require_in_range, unpack_nd_indices
from jaxort.ops.standard.shapes import expand
from jaxort.ops.standard.windows import make_window
from jaxort.shapes import sizes

_UPDATE_METHODS = {"none": "set", "add": "add", "mul": "multiply", "min": "min", "max": "max"}


def _scatter_checked(
    context: LoweringContext,
    data: jax.Array,
    index: tuple[Array, ...],
    updates: jax.Array,
    reduction: str,
) -> jax.Array:
    """Scatters `updates`. If no check can raise, an out-of-range index makes a float result NaN."""
    y = _apply_updates(data, index, updates, reduction)
    if context.collector or not is_float(y.dtype):
        return y
    is_in_range = [((i >= -n) & (i < n)).all() for i, n in zip(index, data.shape, strict=False)]
    return jnp.where(jnp.array(is_in_range, bool).all(), y, np.nan)


def _apply_updates(
    data: jax.Array, index: tuple[Array | slice, ...], updates: jax.Array, reduction: str
) -> jax.Array:
    if sizes.is_empty(data) or sizes.is_empty(updates):
        return data
    if data.dtype == bool and reduction in ("add", "mul"):
        reduction = "max" if reduction == "add" else "min"
    if reduction != "mean":
        method = select_option("reduction", reduction, _UPDATE_METHODS)
        return getattr(data.at[index], method)(updates, mode="drop")
    accumulator = widen_to_float32(data) if is_float(data.dtype) else cast_array(data, np.int64)
    total = accumulator.at[index].add(updates.astype(accumulator.dtype), mode="drop")
    count = jnp.ones_like(accumulator).at[index].add(1, mode="drop")
    return (total / count if is_float(data.dtype) else total // count).astype(data.dtype)


@op("ScatterND")
def scatter_nd(
    data: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    reduction: str = "none",
    context: LoweringContext,
) -> jax.Array:
    if updates.shape != (expected := indices.shape[:-1] + data.shape[indices.shape[-1] :]):
        raise ValueError(f"the updates must have shape {list(expected)}")
    return _scatter_checked(
        context, data, unpack_nd_indices(context, indices, data), updates, reduction
    )


@op("ScatterElements")
@op("Scatter")
def scatter_elements(
    data: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    axis: int = 0,
    reduction: str = "none",
    context: LoweringContext,
) -> jax.Array:
    if updates.shape != indices.shape:
        raise ValueError("the updates and the indices differ in shape")
    return _scatter_checked(
        context, data, make_element_indices(context, data, indices, axis), updates, reduction
    )


@op("ScatterExpanded", domain=INTERNAL, host=["shape"])
def scatter_expanded(
    data: jax.Array,
    indices: jax.Array,
    shape: HostArray,
    updates: jax.Array,
    *,
    axis: int = 0,
    reduction: str = "none",
    context: LoweringContext,
) -> jax.Array:
    """ScatterElements of `Expand(indices, shape)`, which writes whole rows where it can."""
    expanded = jnp.asarray(expand(indices, shape))
    writes_rows = (
        axis == 0
        and indices.shape == (updates.shape[0], *[1] * (data.ndim - 1))
        and expanded.shape == updates.shape == (updates.shape[0], *data.shape[1:])
    )
    if writes_rows:
        return scatter_nd(
            data,
            indices.reshape(updates.shape[0], 1),
            updates,
            reduction=reduction,
            context=context,
        )
    return scatter_elements(
        data, expanded, updates, axis=axis, reduction=reduction, context=context
    )


@op("TensorScatter")
def tensor_scatter(
    cache: jax.Array,
    update: jax.Array,
    starts: jax.Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
    context: LoweringContext,
) -> jax.Array:
    axis = normalize_axis(axis, cache.ndim)
    capacity, length = cache.shape[axis], update.shape[axis]
    if not axis or update.shape != (*cache.shape[:axis], length, *cache.shape[axis + 1 :]):
        raise ValueError(
            "axis must not be 0, and update must match the cache's shape on all other axes"
        )
    index = make_index_grid(jnp, update.shape[: axis + 1])
    if starts is not None:
        index[axis] += starts.reshape(cache.shape[0], *[1] * axis)
    if select_option("mode", mode, {"linear": False, "circular": True}):
        index[axis] %= capacity
    is_in_range = (index[axis] >= 0) & (index[axis] < capacity)
    context.require(
        is_in_range.all(), "a write index is out of range for a cache of length {}", capacity
    )
    return _scatter_checked(context, cache, tuple(index), update, "none")


@op("MaxUnpool", host=["shape"])
def max_unpool(
    x: jax.Array,
    indices: jax.Array,
    shape: HostArray | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    context: LoweringContext,
) -> jax.Array:
    window = make_window(x.shape[2:], kernel_shape, {"pads": pads, "strides": strides})
    axes = zip(x.shape[2:], window.strides, window.spans, window.padding, strict=True)
    spatial = [(n - 1) * stride + span - sum(padding) for n, stride, span, padding in axes]
    output_shape = (*x.shape[:2], *spatial) if shape is None else tuple(shape.tolist())
    require_in_range(context, indices, math.prod(output_shape))
    flat = jnp.zeros(math.prod(output_shape), x.dtype)
    return _scatter_checked(context, flat, (indices.reshape(x.shape),), x, "none").reshape(
        output_shape
    )


@op("Col2Im", host=["image_shape", "block_shape"])
def col2im(
    x: jax.Array,
    image_shape: HostArray,
    block_shape: HostArray,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> jax.Array:
    image_sizes, block_sizes = to_static_ints(image_shape), to_static_ints(block_shape)
    window = make_window(
        image_sizes, block_sizes, {"dilations": dilations, "pads": pads, "strides": strides}
    )
    block_counts, (batch, depth, _) = window.get_output_shape((1, *image_sizes, 1))[1:], x.shape
    blocks = x.reshape(
        batch, channels := depth // math.prod(block_sizes), *block_sizes, *block_counts
    )
    coordinates = window.get_input_coordinates(
        list(map(jnp.asarray, make_index_grid(jnp, (*block_sizes, *block_counts))))
    )
    # Coordinates in the leading padding are moved out of bounds, so that the scatter drops them.
    spatial_index = [jnp.where(i < 0, n, i) for i, n in zip(coordinates, image_sizes, strict=True)]
    index: tuple[Array | slice, ...] = (slice(None), slice(None), *spatial_index)
    return _apply_updates(jnp.zeros((batch, channels, *image_sizes), x.dtype), index, blocks, "add")
