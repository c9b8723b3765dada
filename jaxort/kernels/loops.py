"""Loops, index arithmetic and the matmul microkernel for use inside Pallas kernels."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from jaxort import pallas_cpu

# An index or a count inside a kernel: an int if it is static, otherwise a traced int32 scalar.
type Index = int | Array

_UNROLL = 4  # The unroll factor of the matmul microkernel's loop over the depth.


class Ref(Protocol):
    """A Pallas reference or a view of one. Unlike `jax.Ref`, it declares `reshape`."""

    shape: tuple[int, ...]
    size: int
    ndim: int
    dtype: np.dtype
    at: Any  # `ref.at[index]` is a view. Pallas does not export the indexer's type.

    def __getitem__(self, index: object) -> Array: ...

    def __setitem__(self, index: object, value: ArrayLike) -> None: ...

    def reshape(self, *shape: int) -> "Ref": ...


def divmod_index(index: Index, size: Index) -> tuple[Index, Index]:
    """Returns `divmod(index, size)` for a non-negative `index`."""
    quotient = _apply_index_op(operator.floordiv, lax.div, index, size)
    return quotient, _apply_index_op(operator.mod, lax.rem, index, size)


def cdiv(count: Index, size: Index) -> Index:
    return _apply_index_op(operator.floordiv, lax.div, count + (size - 1), size)


def min_index(a: Index, b: Index) -> Index:
    return _apply_index_op(min, lax.min, a, b)


def max_index(a: Index, b: Index) -> Index:
    return _apply_index_op(max, lax.max, a, b)


def _apply_index_op(
    static_op: Callable[..., int], traced_op: Callable[..., Array], *operands: Index
) -> Index:
    """Applies `static_op` if all `operands` are ints, and otherwise `traced_op` in int32."""
    if all(isinstance(n, int) for n in operands):
        return static_op(*operands)
    return traced_op(*(np.int32(n) if isinstance(n, int) else n for n in operands))


def run_loop[Carry](count: Index, body: Callable[[Any, Carry], Carry], carry: Carry) -> Carry:
    """Runs `fori_loop` from 0 to `count`, but emits no loop for a static count of 0 or 1."""
    if not isinstance(count, int):
        return lax.fori_loop(np.int32(0), count, body, carry)
    if count <= 1:
        return body(0, carry) if count else carry
    # In JAX's 64-bit mode, a loop with static bounds has an int64 counter whatever their dtype.
    return lax.fori_loop(
        0, count, lambda i, carry: body(lax.convert_element_type(i, np.int32), carry), carry
    )


def run_loop_nest(counts: Sequence[Index], body: Callable[..., None], *outer: Index) -> None:
    """Runs `body(*outer, i, j, ...)` in nested loops whose trip counts are `counts`."""
    if not counts:
        return body(*outer)
    return run_loop(counts[0], lambda i, _: run_loop_nest(counts[1:], body, *outer, i), None)


def fold_slices[Carry](
    size: Index, width: int, body: Callable[[pl.Slice, Carry], Carry], carry: Carry
) -> Carry:
    """Folds `body` over the slices of `width` elements in `range(size)`, and then over the tail.

    If `size` is traced, the tail is processed one element at a time.
    """
    full_count, tail = divmod_index(size, width)
    carry = run_loop(full_count, lambda i, carry: body(pl.Slice(i * width, width), carry), carry)
    if not isinstance(tail, int):
        return run_loop(
            tail, lambda i, carry: body(pl.Slice(full_count * width + i, 1), carry), carry
        )
    return body(pl.Slice(full_count * width, tail), carry) if tail else carry


def iterate_slices(size: Index, width: int, body: Callable[[pl.Slice], None]) -> None:
    fold_slices(size, width, lambda chunk, _: body(chunk), None)


def reduce_row(
    size: int, width: int, read: Callable[[pl.Slice], Array], combine: Callable, reduce: Callable
) -> Array:
    """Reduces the `size` elements that `read` loads along the last axis.

    Vectors of `width` elements are merged with `combine`, and then their lanes with `reduce`.
    """
    width = min(width, size)
    full_count, tail = divmod(size, width)

    def combine_vector(i: Array, accumulator: Array) -> Array:
        return combine(accumulator, read(pl.Slice((i + 1) * width, width)))

    accumulator = reduce(
        run_loop(full_count - 1, combine_vector, read(pl.Slice(0, width))), axis=-1
    )
    return (
        combine(accumulator, reduce(read(pl.Slice(size - tail, tail)), axis=-1))
        if tail
        else accumulator
    )


def accumulate_matmul(
    accumulator: Array, depth: Index, read: Callable[[pl.Slice], tuple[Array, Array]]
) -> Array:
    """Returns `accumulator + lhs @ rhs`. This is the matmul microkernel.

    `read` loads `lhs` and `rhs` for one slice of the contracted axis, whose size is `depth`.
    """

    def accumulate_slice(depth_slice: pl.Slice, accumulator: Array) -> Array:
        lhs, rhs = read(depth_slice)
        axes = pallas_cpu.GROUPED_DIMENSIONS if lhs.ndim == 3 else pallas_cpu.MATMUL_DIMENSIONS
        return accumulator + lax.dot_general(
            lhs, rhs, axes, preferred_element_type=accumulator.dtype
        )

    return fold_slices(depth, _UNROLL, accumulate_slice, accumulator)


def compute_matmul_tile(
    shape: tuple[Index, Index], depth: Index, read: Callable[[pl.Slice], tuple[Array, Array]]
) -> Array:
    """Runs `accumulate_matmul` on a float32 accumulator of `shape` that starts at zero."""
    return accumulate_matmul(lax.full(shape, 0, np.float32), depth, read)


def with_prefetch(chunk: pl.Slice, upcoming: Array) -> pl.Slice:
    """Returns `chunk`, with a dependency so that its use prefetches `upcoming`, a `ref[...]`."""
    return pl.Slice(pallas_cpu.prefetch(chunk.start, upcoming), chunk.size)


def make_prefetcher(
    ref: Ref, start: Index, count: int, call_index: Index, call_count: int, depth: int | None = None
) -> Callable[[pl.Slice], pl.Slice]:
    """Spreads the prefetch of `ref[start : start + count]` over `call_count` microkernel calls.

    Call number `call_index` passes each slice of its `depth`, which defaults to `count`, through
    the returned function.
    """
    depth = depth or count
    stride = 1 << max(1, call_count * depth // count).bit_length() - 1
    rows_per_call, rows_per_slice = pl.cdiv(depth, stride), pl.cdiv(_UNROLL, stride)
    if ref.shape[0] < 4 * max(count, rows_per_call + rows_per_slice):
        return lambda chunk: chunk
    first_row = lax.min(
        start + call_index * rows_per_call, ref.shape[0] - rows_per_call - rows_per_slice
    )

    return lambda chunk: with_prefetch(
        chunk, ref[pl.ds(first_row + lax.div(chunk.start, stride), rows_per_slice)]
    )


def clamp_slice(start: Index, size: int, extent: int) -> pl.Slice:
    """Returns the slice of `size` elements at `start`, shifted back to end within `extent`.

    A ragged last tile thus overlaps its predecessor, and needs no code of its own.
    """
    return pl.Slice(min_index(start, extent - size), size)


def count_in_block(index: Index, block_size: Index, total: Index) -> Index:
    """Returns how many of `total` items lie in block `index`, of `block_size` items each."""
    if not isinstance(total, int):
        return max_index(min_index(total - index * block_size, block_size), 0)
    return (
        block_size if total % block_size == 0 else min_index(total - index * block_size, block_size)
    )


def ravel_index(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    return sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(coordinates))


def unravel_index(index: Index, shape: Sequence[Index]) -> list[Index]:
    """Returns the coordinates of the flat `index` in `shape`, with no bounds check."""
    coordinates = []
    for size in reversed(shape[1:]):
        index, coordinate = divmod_index(index, size)
        coordinates.append(coordinate)
    return [index, *reversed(coordinates)]
