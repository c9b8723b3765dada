"""Distances on the CPU. A grid step packs a transposed panel of `b` and loops over tiles of `a`."""

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu, UnsupportedError
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

_MAX_ROW_LENGTH = 8192  # XLA sums longer rows as a tree, which has less rounding error.


def compute_distances(cpu: Cpu, a: Array, b: Array, *, true_sizes: DynamicSizes = ()) -> Array:
    (rows, depth), columns, lanes = a.shape, len(b), cpu.target.lanes
    if a.dtype != np.float32 or depth > _MAX_ROW_LENGTH:
        raise UnsupportedError(f"unsupported rows: length={depth}, dtype={a.dtype}")
    width = min(columns, lanes * cpu.target.registers // 8)
    height, panels = min(rows, 5), pl.cdiv(columns, width)
    rows_per_step = tiling.choose_block_size(rows, columns * depth // 4, cpu.threads)
    row_shape = RuntimeShape((rows,), true_sizes)

    def run_grid_step(a_ref: Ref, b_ref: Ref, rows_ref: Ref, out_ref: Ref, panel_ref: Ref) -> None:
        column_start = loops.min_index(pl.program_id(0) * width, columns - width)
        tiles = row_shape.partition_tiles(
            row_shape.read_sizes(rows_ref), height, pl.program_id(1), pl.num_programs(1)
        )

        def pack_columns(panel_columns: pl.Slice) -> None:
            def transpose_tile(depth_slice: pl.Slice) -> None:
                panel_ref[depth_slice, panel_columns] = b_ref[
                    pl.ds(column_start + panel_columns.start, panel_columns.size), depth_slice
                ].T

            loops.iterate_slices(depth, lanes, transpose_tile)

        def compute_tile(tile: Index) -> None:
            row_slice = pl.ds(tiles.get_start_row(tile), height)

            def add_squared_difference(k: Index, accumulator: Array) -> Array:
                difference = a_ref[row_slice, pl.ds(k, 1)] - panel_ref[pl.ds(k, 1)]
                return accumulator + difference * difference

            zeros = lax.full((height, width), 0, np.float32)
            out_ref[row_slice, pl.ds(column_start, width)] = loops.run_loop(
                depth, add_squared_difference, zeros
            )

        loops.iterate_slices(width, lanes, pack_columns)
        loops.run_loop_nest([tiles.count], compute_tile)

    return cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct((rows, columns), a.dtype),
        a,
        b,
        row_shape.operand,
        grid=(panels, pl.cdiv(pl.cdiv(rows, rows_per_step), panels)),
        shares_blocks=True,
        scratch_shapes=[pl.ANY((depth, width), a.dtype)],
    )
