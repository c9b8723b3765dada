"""Runs a kernel under `vmap` as one call, by merging the mapped axis into its leading axis."""

import dataclasses
from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxort.kernels.epilogue import Epilogue
from jaxort.typing import PyTree


@dataclasses.dataclass(frozen=True)
class MappedArray:
    """An operand under `vmap`. `axis` is None if it is the same for every element of the batch."""

    array: Array
    axis: int | None


def merge_mapped_axis(
    arguments: Sequence[PyTree],
    row_arguments: Container[int],
    batch_size: int,
    result_shape: tuple[int, ...],
) -> list[PyTree] | None:
    """Returns the arguments for a result whose leading axis spans the whole batch.

    The leaves of `arguments` are `MappedArray`s. Those at the indices `row_arguments`, and those of
    every epilogue, broadcast along the result's leading axis. If any other is mapped, as weights
    may be, the result is None.
    """
    rank, first = len(result_shape), arguments[0]
    if not rank or first.array.ndim - (first.axis is not None) != rank:
        return None
    # A result of rank 1 is a single row, and has no leading axis yet.
    rank, row_count = max(rank, 2), result_shape[0] if rank > 1 else 1

    def merge_array(x: MappedArray, *, may_broadcast: bool = True) -> Array:
        array = x.array[None] if x.axis is None else jnp.moveaxis(x.array, x.axis, 0)
        array = jnp.expand_dims(array, range(1, 2 + rank - array.ndim))
        if may_broadcast and array.shape[:2] == (1, 1):
            return x.array
        array = jnp.broadcast_to(array, (batch_size, row_count, *array.shape[2:]))
        return array.reshape(batch_size * row_count, *array.shape[2:])

    def merge_node(node: Epilogue | MappedArray) -> PyTree:
        if isinstance(node, Epilogue):
            return jax.tree.map(merge_array, node)
        return node.array if node.axis is None else node

    merged = [
        jax.tree.map(lambda x: merge_array(x, may_broadcast=False), argument)
        if index in row_arguments
        else jax.tree.map(merge_node, argument, is_leaf=lambda x: isinstance(x, Epilogue))
        for index, argument in enumerate(arguments)
    ]
    return None if any(isinstance(x, MappedArray) for x in jax.tree.leaves(merged)) else merged
