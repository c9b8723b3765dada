"""Block-quantized matmul of 4-bit weights in integers.

Each block of activations is quantized to int8 with its own scale. A block's integer dot is exact,
and the blocks are summed in float32.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.matmul_nbits import panels
from jaxort.kernels.matmul_nbits.panels import Algorithm, ColumnPreparer, ColumnTile, RowMultiplier
from jaxort.kernels.runtime_shapes import RuntimeShape

GROUP_SIZE = 4  # The adjacent bytes that the integer dot sums into one lane.

_MAX_UNROLL = 8  # In groups.
_MIN_MAGNITUDE = 1e-36  # 127 divided by this is finite, so a block of zeros needs no special case.


def quantize_blocks(x: Array) -> tuple[Array, Array]:
    """Returns integers from -127 to 127, as floats, and their scale, for blocks on the last axis.

    A block that holds an infinity or a NaN has a scale that is not finite.
    """
    # Magnitudes are ordered as their bits are, with NaN last, and integers compare faster.
    bits = lax.bitcast_convert_type(abs(x), np.int32).max(-1, keepdims=True)
    magnitude = jnp.maximum(lax.bitcast_convert_type(bits, np.float32), _MIN_MAGNITUDE)
    return lax.round(x * (127 / magnitude), lax.RoundingMethod.TO_NEAREST_EVEN), magnitude / 127


def plan_matmul(cpu: Cpu, x: Array, row_shape: RuntimeShape, block_size: int) -> Algorithm:
    """`x` is [rows, depth], where the depth is a multiple of `block_size`."""
    (rows, depth), code_dtype = x.shape, cpu.target.integer_dot.rhs
    block_count, groups_per_block = depth // block_size, block_size // GROUP_SIZE
    is_gemv = rows <= panels.MAX_GEMV_ROWS
    height, width = (
        (rows, panels.PANEL_WIDTH // rows)
        if is_gemv
        else panels.choose_gemm_tile(cpu, row_shape, code_dtype)
    )
    # The integers, and each block's scale and sum of integers.
    quantized = [
        jax.ShapeDtypeStruct((rows, depth), np.int8),
        *[jax.ShapeDtypeStruct((rows, block_count), np.float32)] * 2,
    ]
    # The codes, one in each byte: of the current block for a GEMV, and otherwise of all blocks.
    codes_scratch = pl.ANY(
        (1 if is_gemv else block_count, groups_per_block, width * GROUP_SIZE), code_dtype
    )

    def prepare_columns(x_refs: Sequence[Ref], w_ref: Ref, weights: ColumnTile) -> RowMultiplier:
        integers_ref, x_scales_ref, x_sums_ref = x_refs
        lhs_ref = integers_ref.reshape(rows, block_count, groups_per_block, GROUP_SIZE)
        rhs_ref = w_ref.reshape(*w_ref.shape[:2], width, GROUP_SIZE)

        def unpack_block(block: Index, slot: Index) -> None:
            def unpack_group(index: Index) -> None:
                packed = weights.read_codes(block, index)
                w_ref[slot, 2 * index] = (packed & 15).astype(code_dtype)
                w_ref[slot, 2 * index + 1] = (packed >> 4).astype(code_dtype)

            loops.run_loop_nest([groups_per_block // 2], unpack_group)

        def add_block(tile_rows: pl.Slice, block: Index, accumulator: Array) -> Array:
            def add_groups(groups: pl.Slice, total: Array) -> Array:
                return total + lax.dot_general(
                    lhs_ref[tile_rows, block, groups],
                    rhs_ref[0 if is_gemv else block, groups],
                    pallas_cpu.GROUPED_DIMENSIONS,
                    preferred_element_type=np.int32,
                )

            if is_gemv:
                unpack_block(weights.prefetch_ahead(block), 0)
            zeros = lax.full((height, width), 0, np.int32)
            total = loops.fold_slices(
                groups_per_block, min(_MAX_UNROLL, groups_per_block), add_groups, zeros
            )
            scale, zero_point = weights.read_parameters(block)
            x_scale, x_sum = (r[tile_rows, pl.ds(block, 1)] for r in (x_scales_ref, x_sums_ref))
            total = total.astype(np.float32) - x_sum * zero_point[None]
            return accumulator + total * scale[None] * x_scale

        if not is_gemv:
            loops.run_loop_nest([block_count], lambda block: unpack_block(block, block))
        return lambda tile_rows: loops.run_loop(
            block_count,
            functools.partial(add_block, tile_rows),
            lax.full((height, width), 0, np.float32),
        )

    def start_gemv_step(x_ref: Ref, w_ref: Ref, *x_refs: Ref) -> ColumnPreparer:
        """Quantizes the rows again in each step, which costs less than another kernel call."""
        loops.run_loop_nest([rows, block_count], functools.partial(_quantize_block, x_ref, x_refs))
        return functools.partial(prepare_columns, x_refs, w_ref)

    if is_gemv:
        scratch_shapes = [codes_scratch, *(pl.ANY(y.shape, y.dtype) for y in quantized)]
        return Algorithm((height, width), [x], scratch_shapes, start_gemv_step)
    return Algorithm(
        (height, width),
        _quantize_rows(cpu, x, row_shape, quantized),
        [codes_scratch],
        lambda *refs: functools.partial(prepare_columns, refs[:-1], refs[-1]),
    )


def _quantize_rows(
    cpu: Cpu, x: Array, row_shape: RuntimeShape, results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    (rows, depth), block_count = x.shape, results[1].shape[1]
    step_count = pl.cdiv(rows, tiling.choose_block_size(rows, depth, cpu.threads))

    def run_grid_step(x_ref: Ref, sizes_ref: Ref, *out_refs: Ref) -> None:
        sizes = row_shape.read_sizes(sizes_ref)
        tiles = row_shape.partition_tiles(sizes, 1, pl.program_id(0), step_count)
        loops.run_loop_nest(
            [tiles.count, block_count],
            lambda tile, block: _quantize_block(x_ref, out_refs, tiles.get_start_row(tile), block),
        )

    return cpu.launch_kernel(
        run_grid_step, results, x, row_shape.operand, grid=(step_count,), shares_blocks=True
    )


def _quantize_block(x_ref: Ref, out_refs: Sequence[Ref], row: Index, block: Index) -> None:
    integers_ref, scales_ref, sums_ref = out_refs
    block_size = x_ref.shape[1] // scales_ref.shape[1]
    columns = pl.ds(block * block_size, block_size)
    integers, scale = quantize_blocks(x_ref[row, columns])
    # The low bits of a group of bytes hold the even weight rows, and the high bits the odd ones.
    pairs = integers.astype(np.int32).astype(np.int8).reshape(-1, GROUP_SIZE, 2)
    integers_ref[row, columns] = pairs.swapaxes(1, 2).reshape(block_size)
    scales_ref[row, block], sums_ref[row, block] = scale[0], integers.sum()
