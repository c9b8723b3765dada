"""Access to an epilogue's operands, which broadcast against the kernel's result."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref


def collapse_axes(operand: Array, shape: Sequence[int], ranks: Sequence[int]) -> Array:
    """Merges consecutive axes of an `operand` that broadcasts to `shape`, `ranks[i]` into axis i.

    Each merged axis has its full size or size 1. If `operand` varies along only some of the axes in
    a group, it is broadcast along the others.
    """
    aligned_shape = (1,) * (len(shape) - operand.ndim) + operand.shape
    ends = np.cumsum(ranks).tolist()
    groups = [slice(end - rank, end) for end, rank in zip(ends, ranks, strict=True)]
    group_shapes = [
        aligned_shape[group] if math.prod(aligned_shape[group]) == 1 else tuple(shape[group])
        for group in groups
    ]
    return jnp.broadcast_to(operand, sum(group_shapes, ())).reshape(
        [math.prod(group_shape) for group_shape in group_shapes]
    )


def merge_axes(arrays: Sequence[Array]) -> list[Array]:
    """Merges adjacent axes along which the same `arrays` vary, leaving at least two axes."""
    shape = (1, 1, *np.broadcast_shapes(*(array.shape for array in arrays)))
    shapes = [(1,) * (len(shape) - array.ndim) + array.shape for array in arrays]
    patterns = [tuple(n > 1 for n in sizes) for sizes in zip(*shapes, strict=True)]
    for axis in range(1, len(shape)):
        if shape[axis] == 1:  # A unit axis merges into the preceding axis.
            patterns[axis] = patterns[axis - 1]
    ranks = [1, *(len(list(run)) for _, run in itertools.groupby(patterns[1:]))]
    return [collapse_axes(array, shape, ranks) for array in arrays]


def make_block_specs(operands: Sequence[Array], spec: pl.BlockSpec) -> list[Any]:
    """Derives block specs from the result's `spec`, for same-rank `operands` that broadcast."""
    return [_make_broadcast_spec(x, spec) if x.size > 1 else pl.no_block_spec for x in operands]


def _make_broadcast_spec(operand: Array, spec: pl.BlockSpec) -> pl.BlockSpec:
    block_shape, index_map = spec.block_shape, spec.index_map
    assert block_shape is not None and index_map is not None
    varies = [size > 1 for size in operand.shape]
    return pl.BlockSpec(
        tuple(
            n if is_varying or n is None else 1
            for n, is_varying in zip(block_shape, varies, strict=True)
        ),
        lambda *ids: tuple(
            i if is_varying else 0 for i, is_varying in zip(index_map(*ids), varies, strict=True)
        ),
    )


def read_operand(ref: Ref, index: Sequence[Index | pl.Slice]) -> Array:
    """Loads a value that broadcasts to `ref[index]`. Axes of size 1 ignore their index."""
    if ref.size == 1:
        return ref[(0,) * ref.ndim]
    unit_index = [slice(None) if isinstance(i, pl.Slice) else 0 for i in index]
    return ref[
        tuple(i if n > 1 else unit for n, i, unit in zip(ref.shape, index, unit_index, strict=True))
    ]


def store_with_epilogue(
    y: Array, epilogue: Epilogue, operand_refs: Sequence[Ref], out_ref: Ref, index: tuple
) -> None:
    """Applies `epilogue` to the tile `y`, and stores the result in `out_ref[index]`."""
    result = epilogue.apply_in_kernel(y, [read_operand(ref, index) for ref in operand_refs])
    out_ref[index] = jnp.broadcast_to(result, [i.size for i in index if isinstance(i, pl.Slice)])
