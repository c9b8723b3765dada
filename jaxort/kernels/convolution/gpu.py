"""Integer convolution on Hopper, as an implicit GEMM on int8 `wgmma`.

A grid step is one warpgroup and computes one tile: one or two strips of 64 rows, each from any
plane. TMA copies keep a ring buffer of operand blocks filled ahead of the tensor cores, and load a
residual in the meantime. Several steps share a multiprocessor, so the epilogue of one overlaps the
matmuls of another.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxort.kernels import gpu_calls
from jaxort.kernels.backends import Gpu, UnsupportedError
from jaxort.kernels.convolution import implicit_gemm
from jaxort.kernels.convolution.implicit_gemm import ImplicitGemm, PlaneTraversal
from jaxort.kernels.convolution.weights import Weights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref, divmod_index
from jaxort.kernels.window import Window

_STRIP_ROWS = 64  # The rows of one `wgmma`.
_ALIGNMENT = implicit_gemm.Alignment(rows=8, strip=_STRIP_ROWS, depth=32, columns=32)
_MULTIPROCESSORS = 132
_SHARED_BYTES = 227 * 1024  # The shared memory of one multiprocessor.


@dataclasses.dataclass(frozen=True)
class Tiling:
    strips: int
    width: int
    depth: int
    stages: int


def compute_convolution(
    gpu: Gpu,
    x: Array,
    w: Weights,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    groups: int,
) -> Array:
    gpu.require_mosaic()
    return implicit_gemm.compute_convolution(
        gpu, _ALIGNMENT, _run_gemm, x, w, zero_point, epilogue, window, groups
    )


def _choose_tiling(gemm: ImplicitGemm) -> Tiling:
    """Returns the largest tile that occupies the GPU and fits twice in a multiprocessor."""
    planes, rows, columns = gemm.result.shape
    depth = math.gcd(gemm.x.shape[-1], 128)
    stages = min(gemm.w.shape[1] // depth, 3 * 128 // depth, 8)
    staged_arrays: list[Any] = [gemm.result, *filter(_is_tiled_operand, gemm.epilogue.arrays)]
    element_bytes = sum(x.dtype.itemsize for x in staged_arrays)
    for strips, width in [(2, 128), (1, 128), (1, 96), (1, 64), (1, 32)]:
        height = strips * _STRIP_ROWS
        step_count = planes * pl.cdiv(rows, _STRIP_ROWS) // strips * columns // width
        smem_bytes = stages * depth * (height + width) + element_bytes * height * width
        occupies_gpu = step_count >= _MULTIPROCESSORS * strips or width <= 64
        if columns % width == 0 and occupies_gpu and 2 * smem_bytes <= _SHARED_BYTES:
            return Tiling(strips, width, depth, stages)
    raise UnsupportedError("the epilogue's operands do not fit in shared memory")


def _is_tiled_operand(operand: Array | Ref) -> bool:
    """Whether `operand` varies along rows and columns, so that it is staged in shared memory."""
    return operand.ndim == 3 and min(operand.shape[1:]) > 1


def _declare_smem(*shape: int, dtype: DTypeLike) -> pl.MemoryRef:
    """Declares a shared-memory buffer, swizzled to avoid bank conflicts within a warp."""
    itemsize = np.dtype(dtype).itemsize
    swizzle = math.gcd(shape[-1] * itemsize, 128)
    tiling = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    transforms = tiling, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _run_gemm(gpu: Gpu, gemm: ImplicitGemm) -> Array:
    tiling, result = _choose_tiling(gemm), gemm.result
    planes, rows, columns = result.shape
    height, width, depth = tiling.strips * _STRIP_ROWS, tiling.width, tiling.depth
    steps = pl.cdiv(planes * pl.cdiv(rows, _STRIP_ROWS), tiling.strips) * (columns // width)
    # Register loads are unmasked, so a per-row operand is padded to whole strips.
    arrays = [
        implicit_gemm.pad_to_multiples(x, 1, _STRIP_ROWS, 1)[..., 0]
        if x.shape[1] > x.shape[2] == 1
        else x
        for x in gemm.epilogue.arrays
    ]
    tiles = [x for x in gemm.epilogue.arrays if _is_tiled_operand(x)]
    fill = [jnp.full((_STRIP_ROWS, depth), gemm.fill)] if gemm.traversal.window.is_padded else []
    return gpu_calls.launch_kernel(
        gpu,
        functools.partial(_run_grid_step, gemm.traversal, tiling, gemm.epilogue),
        result,
        gemm.x,
        gemm.w,
        fill,
        arrays,
        steps=steps,
        name="jaxort_convolution",
        scratch=[
            _declare_smem(tiling.stages, height, depth, dtype=np.int8),
            _declare_smem(tiling.stages, width, depth, dtype=np.int8),
            plgpu.Barrier(num_arrivals=tiling.strips + 1, num_barriers=tiling.stages),
            [_declare_smem(height, width, dtype=x.dtype) for x in tiles],
            plgpu.Barrier(num_arrivals=max(1, tiling.strips * len(tiles))),
            _declare_smem(height, width, dtype=result.dtype),
        ],
    )


def _run_grid_step(
    traversal: PlaneTraversal,
    tiling: Tiling,
    epilogue: Epilogue,
    step: Array,
    x_ref: Ref,
    w_ref: Ref,
    fill_refs: Sequence[Ref],
    operand_refs: Sequence[Ref],
    out_ref: Ref,
    x_ring: Ref,
    w_ring: Ref,
    stage_barriers: Ref,
    operand_tiles: Sequence[Ref],
    operand_barrier: Any,  # noqa: ANN401  # Mosaic GPU does not export the barrier's type.
    out_tile: Ref,
) -> None:
    planes, rows, columns = out_ref.shape
    # Consecutive steps read the same rows, which then hit the L2 cache.
    tile, column = divmod_index(step, columns // tiling.width)
    column_slice = pl.ds(column * tiling.width, tiling.width)
    strips, strips_per_plane = [], pl.cdiv(rows, _STRIP_ROWS)
    for i in range(tiling.strips):
        # An odd last strip is computed twice.
        plane, strip = divmod_index(
            jnp.minimum(tile * tiling.strips + i, planes * strips_per_plane - 1), strips_per_plane
        )
        strips.append(
            (pl.ds(i * _STRIP_ROWS, _STRIP_ROWS), plane, pl.ds(strip * _STRIP_ROWS, _STRIP_ROWS))
        )
    block_count = w_ref.shape[1] // tiling.depth

    def fetch_block(block: Index) -> None:
        (_, slot), (tap, block_in_tap) = (
            divmod_index(block, tiling.stages),
            divmod_index(block, block_count // traversal.tap_count),
        )
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=stage_barriers.at[slot])
        copy(w_ref.at[column_slice, pl.ds(block * tiling.depth, tiling.depth)], w_ring.at[slot])
        for tile_rows, plane, row_slice in strips:
            source, is_inside = traversal.get_input_plane(plane, tap)
            input_block = x_ref.at[
                source, row_slice, pl.ds(block_in_tap * tiling.depth, tiling.depth)
            ]
            pl.when(is_inside)(functools.partial(copy, input_block, x_ring.at[slot, tile_rows]))
            for fill_ref in fill_refs:
                pl.when(~is_inside)(functools.partial(copy, fill_ref, x_ring.at[slot, tile_rows]))

    pl.loop(0, tiling.stages)(fetch_block)
    tile_refs = [ref for ref in operand_refs if _is_tiled_operand(ref)]
    for ref, operand_tile in zip(tile_refs, operand_tiles, strict=True):
        for tile_rows, plane, row_slice in strips:
            plgpu.copy_gmem_to_smem(
                ref.at[plane, row_slice, column_slice], operand_tile.at[tile_rows], operand_barrier
            )

    def accumulate_blocks(accumulator: Any) -> Array:  # noqa: ANN401
        @pl.loop(0, block_count)
        def multiply_block(block: Array) -> None:
            _, slot = divmod_index(block, tiling.stages)
            plgpu.barrier_wait(stage_barriers.at[slot])
            plgpu.wgmma(accumulator, x_ring.at[slot], w_ring.at[slot].transpose((1, 0)))
            if block_count > tiling.stages:
                plgpu.wgmma_wait(1)  # The previous block has finished, so its slot is free.
                next_block = block - 1 + tiling.stages
                pl.when((block > 0) & (next_block < block_count))(lambda: fetch_block(next_block))

        return accumulator[...]

    tile_shape = tiling.strips * _STRIP_ROWS, tiling.width
    accumulator = pl.run_scoped(accumulate_blocks, plgpu.ACC(tile_shape, np.dtype(np.int32)))
    if operand_tiles:
        plgpu.barrier_wait(operand_barrier)

    for tile_rows, plane, row_slice in strips:
        tiles = (operand_tile[tile_rows] for operand_tile in operand_tiles)
        arrays = [
            next(tiles)
            if _is_tiled_operand(ref)
            else _load_broadcast_operand(ref, plane, row_slice, column_slice)
            for ref in operand_refs
        ]
        out_tile[tile_rows] = epilogue.apply_in_kernel(
            accumulator[tile_rows.start : tile_rows.start + _STRIP_ROWS], arrays, "mosaic_gpu"
        )
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_tile.at[tile_rows], out_ref.at[plane, row_slice, column_slice])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _load_broadcast_operand(
    ref: Ref, plane: Index, row_slice: pl.Slice, column_slice: pl.Slice
) -> Array:
    """Loads a scalar, per-row or per-column operand in the layout of a strip's accumulator."""
    if ref.size == 1:
        return ref[0, 0, 0]
    axis, vector_ref = (
        (0, ref.at[plane, row_slice]) if ref.ndim == 2 else (1, ref.at[0, 0, column_slice])
    )
    values = plgpu.load(vector_ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    broadcast = lax.broadcast_in_dim(values, (row_slice.size, column_slice.size), [axis])
    return plgpu.layout_cast(broadcast, plgpu.Layout.WGMMA)
