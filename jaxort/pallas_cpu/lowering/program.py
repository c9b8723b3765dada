"""Lowers a Pallas call to an LLVM function that runs one step of its grid."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from jaxort import jax_internals
from jaxort.pallas_cpu.codegen.builder import (
    I32,
    POINTER,
    Builder,
    UnsupportedError,
    Value,
    make_constant,
)
from jaxort.pallas_cpu.codegen.targets import Target
from jaxort.pallas_cpu.codegen.tiles import Tile
from jaxort.pallas_cpu.lowering import arithmetic, memory
from jaxort.pallas_cpu.lowering.core import LoweringContext
from jaxort.pallas_cpu.spans import Span
from jaxort.typing import Array

MAX_ARRAY_SIZE = 2**31 - 1  # Pallas indexes in int32.


@dataclasses.dataclass(frozen=True)
class LoweredKernel:
    """`source` defines `void step(i32 number, ptr buffers, ptr scratch)`.

    `buffers` lists the addresses of the operands (two for a span) and then of the results.
    `scratch` is `scratch_size` bytes that are private to the thread during the call.
    """

    source: str
    target: Target
    step_count: int
    scratch_size: int


@dataclasses.dataclass(frozen=True)
class ExternalRef:
    """An entry of `scratch_shapes` for memory that belongs to the caller.

    Its address is stored `byte_offset` bytes into the operand `operand_index`. Indices are clamped
    only to `shape`, so the kernel itself must stay within the memory that exists.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    operand_index: int
    byte_offset: int

    def get_ref_aval(self) -> object:
        return pl.ANY(self.shape, self.dtype).get_ref_aval()


def lower_pallas_call(
    call: Callable[..., object],
    operands: Sequence[Array | Span | jax.ShapeDtypeStruct],
    target: Target,
    *,
    shares_blocks: bool = False,
    scratch_shapes: Sequence[object] = (),
) -> LoweredKernel:
    """Lowers `call`, a result of `pl.pallas_call`, for the shapes and dtypes of `operands`."""
    traced = jax_internals.trace_pallas_call(call, operands)
    step_count = math.prod(traced.grid)
    for size in (step_count, *(math.prod(block.array.shape) for block in traced.blocks)):
        if not 0 < size <= MAX_ARRAY_SIZE:
            raise UnsupportedError(
                f"grids and arrays hold 1 to {MAX_ARRAY_SIZE} elements, not {size}"
            )

    b = Builder()
    program_ids = _compute_program_ids(
        b, Value("%number", I32, bounds=(0, step_count - 1)), traced.grid
    )
    context = LoweringContext(b, target, traced.grid, program_ids)
    refs: list[memory.View] = []
    buffer_indices = itertools.count()

    def load_next_buffer() -> Value:
        entry = b.emit_offset(Value("%buffers", POINTER), 8 * next(buffer_indices))
        return memory.load_vector(b, entry, POINTER, 1)

    for block, operand in itertools.zip_longest(traced.blocks, operands):
        if operand is None and not shares_blocks:
            _check_written_once(block, traced.grid)
        address = load_next_buffer()
        if isinstance(operand, Span):
            offset: Any = memory.load_tile(b, memory.make_dense_view(load_next_buffer(), (), I32))
            flat = memory.make_dense_view(address, operand.flat.shape, operand.dtype)
            address = memory.slice_view(b, flat, [pl.Slice(offset, block.array.size)]).pointer
        array = memory.make_dense_view(address, block.array.shape, block.array.dtype)
        indices = context.lower_jaxpr(block.index_map, [Tile((), [i]) for i in program_ids])
        refs.append(memory.select_block(b, array, block.shape, [index.scalar for index in indices]))

    scratch_size = 0
    for scratch, entry in itertools.zip_longest(traced.scratch, jax.tree.leaves(scratch_shapes)):
        if isinstance(entry, ExternalRef):
            field = b.emit_offset(refs[entry.operand_index].pointer, entry.byte_offset)
            address = memory.load_vector(b, field, POINTER, 1)
        else:
            address = b.emit_offset(Value("%scratch", POINTER), scratch_size)
            scratch_size += _compute_aligned_size(scratch)
        refs.append(memory.make_dense_view(address, scratch.shape, scratch.dtype))

    context.lower_jaxpr(traced.kernel, refs)
    source = b.format_function("@step(i32 %number, ptr %buffers, ptr %scratch)")
    return LoweredKernel(source, target, step_count, scratch_size)


def _compute_program_ids(b: Builder, step_index: Value, grid: Sequence[int]) -> list[Value]:
    program_ids = []
    for size in reversed(grid):
        program_ids.append(arithmetic.lower_rem(b, step_index, make_constant(size, I32)))
        step_index = arithmetic.lower_div(b, step_index, make_constant(size, I32))
    return program_ids[::-1]


def _compute_aligned_size(array: jax.ShapeDtypeStruct) -> int:
    size = math.prod(array.shape) * array.dtype.itemsize
    return size + -size % memory.CACHE_LINE_BYTES


def _check_written_once(block: jax_internals.Block, grid: Sequence[int]) -> None:
    index_map = block.index_map
    used = [*index_map.outvars, *(atom for eqn in index_map.eqns for atom in eqn.invars)]
    for axis, (var, size) in enumerate(zip(index_map.invars, grid, strict=True)):
        if size > 1 and not any(atom is var for atom in used):
            raise UnsupportedError(
                f"the steps along grid axis {axis} share an output block, but steps run in "
                "parallel: give each its own block, or loop inside the kernel"
            )
