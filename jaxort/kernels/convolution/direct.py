"""Direct convolution on the CPU, as a GEMM of im2col patches and packed weights.

A grid step processes a block of output positions and a block of weight panels. It gathers its
patches into scratch that stays in the L2 cache, unless the input already is the patch matrix. The
microkernel accumulates each tile in registers while it prefetches the next block of weights.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, operands, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.convolution import patches
from jaxort.kernels.convolution.weights import PanelWeights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape, TileRange
from jaxort.kernels.window import Window

_PATCH_BYTES = 256 * 1024
_CACHE_BYTES = 2 * 2**20
_MAX_PASSES_TO_PREFETCH = (
    8  # With more passes over an array, the first one's cache misses are negligible.
)
_EPILOGUE_VECTORS = 12  # An epilogue is one dependency chain, so this many vectors are interleaved.
_MAX_IMPLICITLY_PADDED_TAPS = 9
_MAX_TILES_WIDENED_INLINE = 2  # With more tiles, 16-bit weights are widened once and not per tile.
_POINTWISE = Window((1,), (1,), (1,), ((0, 0),))


@dataclasses.dataclass(frozen=True)
class _Plan:
    tile_height: int  # The rows in a register tile.
    epilogue_height: int  # The rows of a tile that go through the epilogue together.
    tiles_per_step: int  # The maximum in a grid step.
    panels_per_step: int  # The weight panels in a grid step.
    grid_axes: tuple[int, int, int]  # The grid axes of groups, row blocks and panel blocks.


def compute_convolution(
    cpu: Cpu,
    x: Array,
    w: PanelWeights,
    zero_point: Array | None,
    window: Window,
    epilogue: Epilogue,
    result: jax.ShapeDtypeStruct,
    input_shape: RuntimeShape,
    output_shape: RuntimeShape,
) -> Array:
    groups, panels, block_count, block_depth, width, pack_size = w.data.shape
    rows, columns, depth = (
        math.prod(result.shape[:-1]),
        w.shape[0] // groups,
        block_count * block_depth * pack_size,
    )
    patch_dtype = w.patch_dtype
    fill = jnp.zeros(1, x.dtype) if zero_point is None else zero_point.reshape(1)

    has_short_taps = (
        x.shape[-1] < cpu.target.lanes and math.prod(window.shape) > _MAX_IMPLICITLY_PADDED_TAPS
    )
    if window.is_pointwise:
        x, window = x.reshape(1, rows, -1), _POINTWISE
    elif has_short_taps and cpu.headroom == 1:
        # Pad explicitly, or the many short taps at the borders would be copied one by one.
        x, window = window.materialize_padding(
            window.mask_padding(x, input_shape.true_sizes, fill[0]), fill[0]
        )
    if not window.is_padded:
        input_shape = RuntimeShape(x.shape[1:-1])
    if window == _POINTWISE and (x.shape[-1], x.dtype, groups) == (depth, patch_dtype, 1):
        x, gather = x[0], None
    else:
        gather = functools.partial(patches.gather_patch, cpu.target, x.shape, window, groups)
        x = x.reshape(*x.shape[:-2], -1)

    plan = _choose_plan(
        cpu,
        output_shape.expected,
        w,
        depth * patch_dtype.itemsize,
        gathers_patches=gather is not None,
    )
    row_blocks = pl.cdiv(
        output_shape.expected.count_max_tiles(plan.tile_height), plan.tiles_per_step
    )
    counts = (groups, row_blocks, pl.cdiv(panels, plan.panels_per_step))
    widens_weights = (
        pack_size == 1
        and w.data.dtype != patch_dtype
        and plan.tiles_per_step > _MAX_TILES_WIDENED_INLINE
    )
    out_spec = pl.BlockSpec(
        (rows, None, plan.panels_per_step * width), lambda *ids: (0, ids[0], ids[plan.grid_axes[2]])
    )
    arrays = [
        operands.collapse_axes(a, result.shape, (result.ndim - 1, 1)) for a in epilogue.arrays
    ]
    arrays = [a.reshape(len(a), groups if a.shape[1] > 1 else 1, -1) for a in arrays]
    y = cpu.launch_kernel(
        functools.partial(
            _run_grid_step,
            plan,
            widens_weights,
            _is_larger_than_cache(result),
            gather,
            epilogue,
            input_shape,
            output_shape,
        ),
        jax.ShapeDtypeStruct((rows, groups, columns), result.dtype),
        x,
        w.data,
        fill,
        input_shape.operand,
        output_shape.operand,
        *arrays,
        grid=tuple(counts[axis] for axis in plan.grid_axes),
        in_specs=[pl.no_block_spec] * 5 + operands.make_block_specs(arrays, out_spec),
        out_specs=out_spec,
        shares_blocks=True,
        scratch_shapes=[
            pl.ANY((plan.tiles_per_step * plan.tile_height if gather else 1, depth), patch_dtype),
            pl.ANY(
                (plan.tiles_per_step if block_count > 1 else 1, plan.tile_height, width),
                w.accumulator_dtype,
            ),
            *[pl.ANY((block_depth, width, pack_size), patch_dtype)] * widens_weights,
        ],
    )
    return y.reshape(result.shape)


def _choose_plan(
    cpu: Cpu,
    output_shape: RuntimeShape,
    w: PanelWeights,
    patch_bytes: int,
    *,
    gathers_patches: bool,
) -> _Plan:
    groups, panels, _, _, width, _ = w.data.shape
    rows = math.prod(output_shape.extents)
    height = tiling.choose_tile_height(output_shape, width, w.accumulator_dtype, cpu.target)
    tiles, depth = output_shape.count_max_tiles(height), math.prod(w.shape[1:])

    mean_occupancy = output_shape.estimate_tile_count(height) / tiles

    def estimate_cost(split: tuple[int, int]) -> float:
        step_rows, step_columns = split[0] * height * mean_occupancy, split[1] * width
        # Loading a patch or a weight column costs as much as several multiplications by it.
        load_cost = step_rows * (12 if gathers_patches else 4) + step_columns * 3
        step_count = groups * pl.cdiv(tiles, split[0]) * pl.cdiv(panels, split[1])
        step_cost = (step_rows * step_columns + load_cost) * (depth + 8)
        return tiling.estimate_grid_cost(step_cost, step_count, cpu.threads)

    max_tiles = min(128, max(4, _PATCH_BYTES // (height * patch_bytes)))
    splits = itertools.product(
        tiling.list_block_sizes(tiles, max_tiles), tiling.list_block_sizes(panels, 256)
    )
    max_epilogue_rows = max(1, _EPILOGUE_VECTORS * cpu.target.lanes // width)
    epilogue_height = max(n for n in range(1, max_epilogue_rows + 1) if height % n == 0)
    # A thread runs consecutive steps, so the larger of input and weights is the one partitioned.
    axes = (0, 1, 2) if rows >= panels * width else (0, 2, 1)
    return _Plan(height, epilogue_height, *min(splits, key=estimate_cost), axes)


def _is_larger_than_cache(x: jax.ShapeDtypeStruct | Ref) -> bool:
    return x.size * x.dtype.itemsize > _CACHE_BYTES


def _run_grid_step(
    plan: _Plan,
    widens_weights: bool,
    is_streamed: bool,
    gather: Callable | None,
    epilogue: Epilogue,
    input_shape: RuntimeShape,
    output_shape: RuntimeShape,
    *refs: Ref,
) -> None:
    x_ref, w_ref, fill_ref, image_ref, positions_ref, *operand_refs = refs[: -3 - widens_weights]
    out_ref, patches_ref, sums_ref, *wide_refs = refs[-3 - widens_weights :]
    _, panels, block_count, block_depth, width, pack_size = w_ref.shape
    group, _, panel_block = map(pl.program_id, plan.grid_axes)
    height, sizes = plan.tile_height, input_shape.read_sizes(image_ref)
    output_sizes = output_shape.read_sizes(positions_ref)

    # A step must prefetch all of the next weights even if few of its tiles hold data.
    prefetch_calls = (
        max(1, plan.tiles_per_step // 4) if output_shape.dynamic_axes else plan.tiles_per_step
    )

    lhs_ref = patches_ref if gather else x_ref
    lhs_ref = lhs_ref.reshape(lhs_ref.shape[0], block_count, block_depth, pack_size)
    rhs_ref = w_ref.reshape(math.prod(w_ref.shape[:4]), width, pack_size)

    large_refs = [ref for ref in (out_ref, *operand_refs) if ref.shape == out_ref.shape]
    large_refs = large_refs if is_streamed and block_count <= _MAX_PASSES_TO_PREFETCH else []

    def gather_tile(tiles: TileRange, tile: Array) -> None:
        def gather_row(i: Array) -> None:
            assert gather is not None
            gather(
                x_ref, sizes, fill_ref[0], patches_ref.at[tile * height + i], row_start + i, group
            )

        row_start = tiles.get_start_row(tile)
        loops.run_loop_nest([height], gather_row)

    def multiply_tile(tiles: TileRange, panel: Array, depth_block: Array, tile: Array) -> None:
        row_start = tiles.get_start_row(tile)
        weight_start = (
            (group * panels + panel_block * plan.panels_per_step + panel) * block_count
            + depth_block
        ) * block_depth
        prefetch = loops.make_prefetcher(
            rhs_ref, weight_start + block_depth, block_depth, tile, prefetch_calls
        )

        def widen_row(row: Array) -> None:
            wide_refs[0][row, :, 0] = rhs_ref[weight_start + row, :, 0].astype(lhs_ref.dtype)

        if widens_weights:
            pl.when(tile == 0)(lambda: loops.run_loop_nest([block_depth], widen_row))

        def read_operands(chunk: pl.Slice) -> tuple[Array, Array]:
            chunk = prefetch(chunk)
            lhs = lhs_ref[pl.ds(tile * height if gather else row_start, height), depth_block, chunk]
            if widens_weights:
                return lhs, wide_refs[0][chunk]
            return lhs, rhs_ref[pl.ds(weight_start + chunk.start, chunk.size)]

        # Rows of large arrays are accessed in slices too short for the hardware prefetcher.
        next_rows = pl.Slice(tiles.get_start_row(tile + 1), height)
        prefetched = [ref[next_rows, pl.ds(panel * width, width)] for ref in large_refs]
        if not gather and _is_larger_than_cache(x_ref) and panels <= _MAX_PASSES_TO_PREFETCH:
            prefetched.append(lhs_ref[next_rows, depth_block])
        row_start = pallas_cpu.prefetch(row_start, *prefetched)
        slot = tile if block_count > 1 else 0
        accumulator = zeros = lax.full((height, width), 0, sums_ref.dtype)
        if block_count > 1:
            accumulator = lax.cond(depth_block > 0, lambda: sums_ref[slot], lambda: zeros)
        accumulator = loops.accumulate_matmul(accumulator, block_depth, read_operands)

        def save_accumulator() -> None:
            sums_ref[slot] = accumulator

        def store_rows(start: Index, sums: Array) -> None:
            index = pl.Slice(row_start + start, len(sums)), pl.Slice(panel * width, width)
            operands.store_with_epilogue(sums, epilogue, operand_refs, out_ref, index)

        def finish_tile() -> None:
            if plan.epilogue_height == height:
                return store_rows(0, accumulator)
            save_accumulator()
            loops.iterate_slices(
                height,
                plan.epilogue_height,
                lambda chunk: store_rows(chunk.start, sums_ref[slot, chunk]),
            )

        if block_count == 1:
            finish_tile()
        else:
            lax.cond(depth_block == block_count - 1, finish_tile, save_accumulator)

    def compute_row_block(row_block: Index, row_block_count: Index) -> None:
        tiles = output_shape.partition_tiles(output_sizes, height, row_block, row_block_count)
        if gather:
            loops.run_loop_nest([tiles.count], functools.partial(gather_tile, tiles))
        panel_count = loops.count_in_block(panel_block, plan.panels_per_step, panels)
        loops.run_loop_nest(
            [panel_count, block_count, tiles.count], functools.partial(multiply_tile, tiles)
        )

    tile_count = output_shape.count_tiles(output_sizes, height)
    output_shape.iterate_steps(
        plan.grid_axes[1], tile_count, plan.tiles_per_step, compute_row_block
    )
