"""The grid over weight panels, which the CPU's block-quantized matmuls share."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, operands, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.typing import PyTree

PANEL_WIDTH = 64
MAX_GEMV_ROWS = 2  # With at most this many rows, storing a panel's expanded weights does not pay.
_PREFETCH_BYTES = 4096  # The hardware prefetcher stops at the end of each page.
# A step of a GEMV starts with cache misses, and may quantize its rows, so it should be long.
_GEMV_STEP_BYTES = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnTile:
    """The weights of some `columns` of one panel."""

    codes_ref: Ref
    scales_ref: Ref
    zero_points_ref: Ref
    panel: Index
    columns: pl.Slice

    def read_codes(self, block: Index, index: Index) -> Array:
        """Returns the bytes at `index` in `block`. A column may have several adjacent ones."""
        group = self.codes_ref.shape[3] // PANEL_WIDTH
        byte_range = pl.ds(self.columns.start * group, self.columns.size * group)
        return self.codes_ref[self.panel, block, index, byte_range]

    def prefetch_ahead(self, block: Index) -> Array:
        """Returns `block`, whose use prefetches a later block, possibly of the next panel."""
        _, block_count, *block_shape = self.codes_ref.shape
        distance = pl.cdiv(_PREFETCH_BYTES, math.prod(block_shape))
        upcoming = [
            ref.reshape(ref.shape[0] * block_count, math.prod(ref.shape[2:]))[
                self.panel * block_count + block + distance
            ]
            for ref in (self.codes_ref, self.scales_ref, self.zero_points_ref)
            if ref.shape[:2] == self.codes_ref.shape[:2]
        ]
        return pallas_cpu.prefetch(jnp.int32(block), *upcoming)

    def read_parameters(self, block: Index) -> tuple[Array, Array]:
        """Returns the scales and the zero points of `block`. They broadcast to the columns."""
        scales, zero_points = (
            operands.read_operand(ref, (self.panel, block, self.columns)).astype(np.float32)
            for ref in (self.scales_ref, self.zero_points_ref)
        )
        return scales, zero_points


type RowMultiplier = Callable[[pl.Slice], Array]
type ColumnPreparer = Callable[[ColumnTile], RowMultiplier]


class Algorithm(NamedTuple):
    """How to compute the register tiles of the result, which have the shape `tile`.

    `start_step(*activation_refs, *scratch_refs)` runs once in each grid step. The function that it
    returns runs once for each `ColumnTile`, and returns the function that multiplies some rows.
    """

    tile: tuple[int, int]
    activations: Sequence[Array]
    scratch_shapes: Sequence[PyTree]
    start_step: Callable[..., ColumnPreparer]


def choose_gemm_tile(cpu: Cpu, row_shape: RuntimeShape, dtype: np.dtype) -> tuple[int, int]:
    width = math.gcd(tiling.choose_tile_width(PANEL_WIDTH, dtype, cpu.target), PANEL_WIDTH)
    return tiling.choose_tile_height(row_shape, width, dtype, cpu.target), width


def multiply_panels(
    cpu: Cpu,
    algorithm: Algorithm,
    row_shape: RuntimeShape,
    weights: tuple[Array, Array, Array],
    epilogue: Epilogue,
    columns: int,
) -> Array:
    """Runs `algorithm` on `weights`, which are the codes, the scales and the zero points."""
    fused, result, unfused = epilogue.split_fusible(
        jax.ShapeDtypeStruct((*row_shape.extents, columns), np.float32), cpu
    )
    (height, width), rows, panels = algorithm.tile, math.prod(row_shape.extents), len(weights[0])
    byte_count = weights[0].size
    panels_per_step = tiling.choose_block_size(
        panels, rows * byte_count // (4 * panels), cpu.threads
    )
    if rows <= MAX_GEMV_ROWS:
        step_count = cpu.threads * pl.cdiv(byte_count, cpu.threads * _GEMV_STEP_BYTES)
        panels_per_step = max(panels_per_step, pl.cdiv(panels, step_count))
    out_spec = pl.BlockSpec((rows, panels_per_step * PANEL_WIDTH), lambda i: (0, i))
    arrays = [
        operands.collapse_axes(array, result.shape, (result.ndim - 1, 1)) for array in fused.arrays
    ]
    whole_arrays = *weights, row_shape.operand, *algorithm.activations

    def run_grid_step(*refs: Ref) -> None:
        codes_ref, scales_ref, zero_points_ref, sizes_ref, *x_refs = refs[: len(whole_arrays)]
        operand_refs = refs[len(whole_arrays) :][: len(arrays)]
        out_ref, *scratch_refs = refs[len(whole_arrays) + len(arrays) :]
        step, prepare_columns = pl.program_id(0), algorithm.start_step(*x_refs, *scratch_refs)
        tiles = row_shape.partition_tiles(row_shape.read_sizes(sizes_ref), height, jnp.int32(0), 1)

        def compute_columns(local_panel: Index, column_tile: Index) -> None:
            panel, start = step * panels_per_step + local_panel, column_tile * width
            multiply_rows = prepare_columns(
                ColumnTile(codes_ref, scales_ref, zero_points_ref, panel, pl.Slice(start, width))
            )

            def compute_tile(tile: Index) -> None:
                tile_rows = pl.Slice(tiles.get_start_row(tile), height)
                index = tile_rows, pl.Slice(local_panel * PANEL_WIDTH + start, width)
                y = multiply_rows(tile_rows)
                operands.store_with_epilogue(y, fused, operand_refs, out_ref, index)

            loops.run_loop_nest([tiles.count], compute_tile)

        panel_count = loops.count_in_block(step, panels_per_step, panels)
        loops.run_loop_nest([panel_count, PANEL_WIDTH // width], compute_columns)

    y = cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct((rows, columns), result.dtype),
        *whole_arrays,
        *arrays,
        grid=(pl.cdiv(panels, panels_per_step),),
        in_specs=[pl.no_block_spec] * len(whole_arrays)
        + operands.make_block_specs(arrays, out_spec),
        out_specs=out_spec,
        scratch_shapes=algorithm.scratch_shapes,
    )
    return unfused(y.reshape(result.shape))
