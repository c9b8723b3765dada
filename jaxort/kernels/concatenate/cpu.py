"""Concatenation on the CPU, as copies of contiguous runs. Padding along the axis is not copied."""

import math
from collections.abc import Sequence

import jax
from jax import Array
from jax.experimental import pallas as pl

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu, UnsupportedError
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

_MIN_ELEMENTS = 4096  # For fewer elements, XLA's fusion with adjacent operations is faster.
_MAX_OPERANDS = 64


def concatenate_arrays(
    cpu: Cpu, parts: Sequence[Array], *, axis: int, true_sizes: DynamicSizes = ()
) -> Array:
    outer_shape, inner_shape = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    lengths = RuntimeShape(tuple(x.shape[axis] for x in parts), true_sizes)
    rows, inner_size = math.prod(outer_shape), math.prod(inner_shape)
    columns, width = (
        sum(lengths.extents) * inner_size,
        cpu.target.lanes * 4 // parts[0].dtype.itemsize,
    )
    is_small = rows * columns < _MIN_ELEMENTS or columns < width * len(parts) // 2
    if len(parts) > _MAX_OPERANDS or (is_small and not cpu.is_forced):
        raise UnsupportedError(
            f"XLA is faster for {len(parts)} operands and a result of {rows} x {columns}"
        )
    rows_per_step = tiling.choose_block_size(rows, columns, cpu.threads)

    def run_grid_step(lengths_ref: Ref, *refs: Ref) -> None:
        (*part_refs, out_ref), step = refs, pl.program_id(0)
        run_lengths = [length * inner_size for length in lengths.read_sizes(lengths_ref)]

        def copy_row(local_row: Index) -> None:
            row = step * rows_per_step + local_row
            start: Index = 0
            for ref, run_length in zip(part_refs, run_lengths, strict=True):

                def copy_vector(vector: pl.Slice, ref: Ref = ref, start: Index = start) -> None:
                    out_ref[row, pl.ds(start + vector.start, vector.size)] = ref[row, vector]

                loops.iterate_slices(run_length, min(width, ref.shape[1]), copy_vector)
                start += run_length

        loops.run_loop_nest([loops.count_in_block(step, rows_per_step, rows)], copy_row)

    y = cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct((rows, columns), parts[0].dtype),
        lengths.operand,
        *(x.reshape(rows, -1) for x in parts),
        grid=(pl.cdiv(rows, rows_per_step),),
        shares_blocks=True,
    )
    return y.reshape(*outer_shape, -1, *inner_shape)
