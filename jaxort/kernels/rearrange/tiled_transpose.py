"""Batched matrix transpose on the CPU, one register tile at a time."""

import jax
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Index, Ref

_MIN_ELEMENTS = 16_384  # For fewer elements, a kernel does not repay its compilation time.
_TILES_PER_BAND = 4  # Adjacent tiles in a band, so that several cache lines of each row are used.


def transpose_matrices(cpu: Cpu, x: Array) -> Array:
    """Swaps the last two axes of `x`, which is [batch, rows, columns]."""
    batch, rows, columns = x.shape
    # Few CPUs shuffle narrow elements across more than 16 bytes, so their tile is several squares.
    height = cpu.target.lanes * 4 // x.dtype.itemsize
    width = height if x.dtype.itemsize >= 4 else 16 // x.dtype.itemsize
    if columns < width or rows == 1 or (x.size < _MIN_ELEMENTS and not cpu.is_forced):
        return x.mT
    height = rows if rows < width else min(height, 1 << rows.bit_length() - 1)
    row_tiles, column_tiles = pl.cdiv(rows, height), pl.cdiv(columns, width)
    # A band covers `band_size` tiles of the longer axis, and all of the shorter axis.
    band_size, short_tiles = (
        min(_TILES_PER_BAND, max(row_tiles, column_tiles)),
        min(row_tiles, column_tiles),
    )
    band_count = pl.cdiv(max(row_tiles, column_tiles), band_size)
    bands_per_step = tiling.choose_block_size(
        batch * band_count, band_size * short_tiles * height * width, cpu.threads
    )

    def run_grid_step(x_ref: Ref, out_ref: Ref) -> None:
        step = pl.program_id(0)

        def transpose_tile(local_band: Index, short_index: Index, index_in_band: Index) -> None:
            matrix, band = loops.divmod_index(step * bands_per_step + local_band, band_count)
            long_index = band * band_size + index_in_band
            i, j = (
                (long_index, short_index)
                if row_tiles >= column_tiles
                else (short_index, long_index)
            )
            row_slice = loops.clamp_slice(i * height, height, rows)
            column_slice = loops.clamp_slice(j * width, width, columns)
            if height < width:  # For example, the three channels of an RGB image.
                tile = lax.reshape(x_ref[matrix, :, column_slice], [width * rows], (1, 0))
                out_ref[matrix, pl.ds(column_slice.start * rows, tile.size)] = tile
                return
            if row_tiles < column_tiles:  # The hardware prefetcher cannot track this many rows.
                prefetch_rows = pl.ds(
                    row_slice.start + index_in_band * (height // band_size),
                    max(1, height // band_size),
                )
                prefetch_columns = pl.ds(column_slice.start + band_size * width, width)
                row_slice = loops.with_prefetch(
                    row_slice, x_ref[matrix, prefetch_rows, prefetch_columns]
                )
            out_ref[matrix, column_slice, row_slice] = x_ref[matrix, row_slice, column_slice].T

        loops.run_loop_nest(
            [
                loops.count_in_block(step, bands_per_step, batch * band_count),
                short_tiles,
                band_size,
            ],
            transpose_tile,
        )

    shape = (batch, columns * rows) if height < width else (batch, columns, rows)
    result, grid = (
        jax.ShapeDtypeStruct(shape, x.dtype),
        (pl.cdiv(batch * band_count, bands_per_step),),
    )
    return cpu.launch_kernel(run_grid_step, result, x, grid=grid, shares_blocks=True).reshape(
        batch, columns, rows
    )
