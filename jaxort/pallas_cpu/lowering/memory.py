"""Lowers the indexing, loads and stores of references.

No access is out of bounds. A run-time index is clamped, as in Pallas's interpreter, unless its
bounds prove that it is in range. The part of a last block that exceeds its array is masked.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax.experimental import pallas as pl

from jaxort.pallas_cpu.codegen import tiles
from jaxort.pallas_cpu.codegen.builder import (
    BOOL,
    I32,
    I64,
    Builder,
    UnsupportedError,
    Value,
    get_llvm_type,
    make_constant,
)
from jaxort.pallas_cpu.codegen.tiles import Tile
from jaxort.pallas_cpu.lowering import arithmetic

CACHE_LINE_BYTES = 64

_TRUE = make_constant(True, BOOL)


@dataclasses.dataclass(frozen=True)
class Axis:
    size: int
    stride: int  # In bytes.
    valid_count: Value | None = None  # The in-bounds element count, if it may be below `size`.


@dataclasses.dataclass(frozen=True)
class View:
    """A strided region of memory. All of it is masked if `is_in_bounds` is false."""

    pointer: Value
    dtype: np.dtype
    axes: tuple[Axis, ...]
    is_in_bounds: Value = _TRUE

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def is_masked(self) -> bool:
        return self.is_in_bounds != _TRUE or any(axis.valid_count for axis in self.axes)

    @property
    def is_dense(self) -> bool:
        """Whether the view is unmasked and contiguous."""
        pairs = zip(
            self.axes, make_dense_view(self.pointer, self.shape, self.dtype).axes, strict=True
        )
        return not self.is_masked and all(x.size == 1 or x == y for x, y in pairs)


def make_dense_view(pointer: Value, shape: Sequence[int], dtype: np.dtype) -> View:
    axes = [Axis(size, dtype.itemsize * math.prod(shape[i + 1 :])) for i, size in enumerate(shape)]
    return View(pointer, dtype, tuple(axes))


def reshape_view(view: View, shape: Sequence[int]) -> View:
    if not view.is_dense:
        raise UnsupportedError("only a whole, contiguous reference can be reshaped")
    return make_dense_view(view.pointer, shape, view.dtype)


def select_block(
    b: Builder, array: View, shape: Sequence[int | None], indices: Sequence[Value]
) -> View:
    """Returns the block that a BlockSpec selects. None in `shape` is a squeezed axis of size 1."""
    pointer, axes = array.pointer, []
    for axis, size, index in zip(array.axes, shape, indices, strict=True):
        step = size or 1
        start = arithmetic.lower_mul(
            b, _clamp_index(b, index, (axis.size - 1) // step), make_constant(step, I64)
        )
        pointer = _add_offset(b, pointer, start, axis.stride)
        if size is not None:
            axes.append(
                Axis(
                    size,
                    axis.stride,
                    _count_remaining(b, make_constant(axis.size, I64), start, size),
                )
            )
    return View(pointer, array.dtype, tuple(axes))


def slice_view(b: Builder, view: View, indices: Sequence[pl.Slice | Tile | int]) -> View:
    pointer, is_in_bounds, axes = view.pointer, view.is_in_bounds, []
    for axis, item in zip(view.axes, indices, strict=True):
        span = item if isinstance(item, pl.Slice) else pl.Slice(item, 1)  # type: ignore[arg-type]
        if not isinstance(span.size, int) or (span.stride != 1 and axis.valid_count):
            raise UnsupportedError("a slice needs a static size, and no stride in a ragged block")
        last_start = axis.size - 1 - (span.size - 1) * span.stride
        if last_start < 0:
            raise UnsupportedError(f"a slice of {span.size} is longer than its axis of {axis.size}")
        first = (
            span.start.scalar
            if isinstance(span.start, Tile)
            else make_constant(int(span.start), I64)
        )
        start = _clamp_index(b, first, last_start)
        pointer = _add_offset(b, pointer, start, axis.stride)
        valid_count = axis.valid_count and _count_remaining(b, axis.valid_count, start, span.size)
        if span is item:
            axes.append(Axis(span.size, axis.stride * span.stride, valid_count))
        else:
            is_in_bounds = _add_bounds_check(b, is_in_bounds, valid_count, 0)
    return View(pointer, view.dtype, tuple(axes), is_in_bounds)


def load_tile(b: Builder, view: View) -> Tile:
    """Loads `view` into registers. Masked elements are 0."""
    tiles.get_vector_sizes(view.shape)
    vectors = [
        vector for row in _iterate_rows(b, view) for vector in _emit_row_access(b, row, None)
    ]
    if view.dtype == BOOL:
        vectors = [arithmetic.lower_convert(b, vector, BOOL) for vector in vectors]
    return Tile(view.shape, vectors)


def store_tile(b: Builder, view: View, tile: Tile) -> None:
    vectors = (
        arithmetic.lower_convert(b, vector, _get_storage_dtype(view)) for vector in tile.vectors
    )
    vectors_per_row = len(tiles.get_vector_sizes(view.shape[-1:]))
    for row in _iterate_rows(b, view):
        _emit_row_access(b, row, list(itertools.islice(vectors, vectors_per_row)))


def store_on_stack(b: Builder, tile: Tile) -> View:
    slot = b.allocate_stack_slot(math.prod(tile.shape) * tile.dtype.itemsize)
    view = make_dense_view(slot, tile.shape, tile.dtype)
    store_tile(b, view, tile)
    return view


def load_vector(b: Builder, pointer: Value, dtype: np.dtype, lanes: int) -> Value:
    return b.emit_value(f"load {get_llvm_type(dtype, lanes)}, {pointer}, align 1", dtype, lanes)


def prefetch_view(b: Builder, view: View) -> None:
    """Prefetches the cache lines of `view`. A prefetch cannot fault, so it is not masked."""
    offsets = np.zeros((), np.int64)
    for axis in view.axes:
        offsets = np.add.outer(offsets, axis.stride * np.arange(axis.size))
    for line in np.unique(offsets // CACHE_LINE_BYTES).tolist():
        address = b.emit_offset(view.pointer, line * CACHE_LINE_BYTES)
        b.emit_instruction(f"call void @llvm.prefetch({address}, i32 0, i32 2, i32 1)")


def _clamp_index(b: Builder, index: Value, max_index: int) -> Value:
    index = arithmetic.lower_convert(b, index, I64)
    if index.range[0] >= 0 and index.range[1] <= max_index:
        return index
    return arithmetic.lower_clamp(b, index.make_constant(0), index, index.make_constant(max_index))


def _add_offset(b: Builder, pointer: Value, count: Value, stride: int) -> Value:
    return b.emit_offset(pointer, arithmetic.lower_mul(b, count, count.make_constant(stride)))


def _count_remaining(b: Builder, valid_count: Value, start: Value, size: int) -> Value | None:
    """Returns `valid_count - start`, or None if that is provably at least `size`."""
    remaining = arithmetic.lower_sub(b, valid_count, start)
    return None if remaining.range[0] >= size else remaining


def _get_storage_dtype(view: View) -> np.dtype:
    return np.dtype(np.uint8) if view.dtype == BOOL else view.dtype


def _iterate_rows(b: Builder, view: View) -> Iterator[View]:
    *outer, last = view.axes or (Axis(1, view.dtype.itemsize),)
    for indices in itertools.product(*(range(axis.size) for axis in outer)):
        is_in_bounds, byte_offset = view.is_in_bounds, 0
        for i, axis in zip(indices, outer, strict=True):
            is_in_bounds, byte_offset = (
                _add_bounds_check(b, is_in_bounds, axis.valid_count, i),
                byte_offset + i * axis.stride,
            )
        yield View(b.emit_offset(view.pointer, byte_offset), view.dtype, (last,), is_in_bounds)


def _add_bounds_check(
    b: Builder, is_in_bounds: Value, valid_count: Value | None, index: int
) -> Value:
    if valid_count is None or valid_count.range[0] > index:
        return is_in_bounds
    return b.emit_binary(
        "and",
        is_in_bounds,
        b.emit_compare("icmp sgt", valid_count, valid_count.make_constant(index)),
    )


def _emit_row_access(b: Builder, row: View, stored: Sequence[Value] | None) -> list[Value]:
    """Loads and returns the vectors of `row` if `stored` is None, and otherwise stores those."""
    (axis,), dtype = row.axes, _get_storage_dtype(row)
    layout = tiles.split_into_powers_of_two(axis.size)
    sizes = layout if axis.stride == dtype.itemsize else [1] * axis.size
    starts = itertools.accumulate(sizes, initial=0)
    sources = tiles.reshape_vectors(b, stored, sizes) if stored else [None] * len(sizes)
    loaded = []
    for start, size, source in zip(starts, sizes, sources, strict=False):
        pointer = b.emit_offset(row.pointer, start * axis.stride)
        valid_count = axis.valid_count and _count_remaining(
            b, axis.valid_count, make_constant(start, I64), size
        )
        zeros = make_constant(0, dtype, size)
        skipped = [] if source else [zeros]
        emit_access = functools.partial(_emit_vector_access, b, pointer, valid_count, source, zeros)
        loaded += b.emit_branch(row.is_in_bounds, emit_access, skipped.copy)
    return [] if stored else tiles.reshape_vectors(b, loaded, layout)


def _emit_vector_access(
    b: Builder, pointer: Value, valid_count: Value | None, source: Value | None, zeros: Value
) -> list[Value]:
    def emit_unmasked() -> list[Value]:
        if source is None:
            return [load_vector(b, pointer, zeros.dtype, zeros.lanes)]
        b.emit_instruction(f"store {source}, {pointer}, align 1")
        return []

    if valid_count is None:
        return emit_unmasked()

    def emit_masked() -> list[Value]:
        if zeros.lanes == 1:
            return [] if source else [zeros]
        count = arithmetic.lower_convert(
            b, arithmetic.lower_max(b, valid_count, valid_count.make_constant(0)), I32
        )
        lanes = Value(f"<{', '.join(f'i32 {i}' for i in range(zeros.lanes))}>", I32, zeros.lanes)
        mask = b.emit_compare("icmp slt", lanes, tiles.broadcast_scalar(b, count, zeros.lanes))
        if source is None:
            return [b.emit_call("llvm.masked.load", pointer, mask, zeros, like=zeros)]
        b.emit_instruction(f"call void @llvm.masked.store({source}, {pointer}, {mask})")
        return []

    # Masked instructions are slow on some CPUs and missing on others, so only a tail uses them.
    return b.emit_branch(
        b.emit_compare("icmp sge", valid_count, valid_count.make_constant(zeros.lanes)),
        emit_unmasked,
        emit_masked,
    )
