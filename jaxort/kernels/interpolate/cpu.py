"""Interpolation on the CPU, vectorized along the channels."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu, UnsupportedError
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes


def interpolate(
    cpu: Cpu,
    image: Array,
    indices: Sequence[Array],
    weights: Sequence[Array],
    *,
    true_sizes: DynamicSizes = (),
) -> Array:
    *image_shape, channel_count = image.shape
    if any(x.dtype != np.float32 for x in (image, *weights)):
        raise UnsupportedError(f"interpolation requires float32, not {image.dtype}")
    if channel_count < cpu.target.lanes and not cpu.is_forced:
        raise UnsupportedError(f"{channel_count} channels do not fill a vector")
    positions = RuntimeShape(indices[0].shape[1:], true_sizes)
    position_count, unweighted_count = math.prod(positions.extents), len(indices) - len(weights)
    block_size = tiling.choose_block_size(
        position_count, channel_count * math.prod(map(len, indices)), cpu.threads
    )

    def run_grid_step(image_ref: Ref, sizes_ref: Ref, *refs: Ref) -> None:
        index_refs, (*weight_refs, out_ref) = refs[: len(indices)], refs[len(indices) :]
        tiles = positions.partition_tiles(
            positions.read_sizes(sizes_ref), 1, pl.program_id(0), pl.num_programs(0)
        )

        def compute_chunk(position: Index, chunk: pl.Slice) -> None:
            def add_taps(index: Sequence[Array], weight: Array, total: Array) -> Array:
                """Adds the pixels whose leading coordinates are `index`."""
                if (axis := len(index)) == len(image_shape):
                    clamped = [
                        lax.clamp(np.int32(0), i, np.int32(n - 1))
                        for i, n in zip(index, image_shape, strict=True)
                    ]
                    pixel = image_ref[loops.ravel_index(clamped, image_shape), chunk]
                    is_inside = sum(i - j for i, j in zip(clamped, index, strict=True)) == 0
                    return total + weight * lax.select(is_inside, pixel, lax.full_like(pixel, 0))

                def add_tap(tap: Index, total: Array) -> Array:
                    is_weighted = axis >= unweighted_count
                    factor = (
                        weight_refs[axis - unweighted_count][tap, position] if is_weighted else 1
                    )
                    return add_taps(
                        [*index, index_refs[axis][tap, position]], weight * factor, total
                    )

                return loops.run_loop(index_refs[axis].shape[0], add_tap, total)

            zeros = lax.full((chunk.size,), 0, np.float32)
            out_ref[position, chunk] = add_taps([], lax.full((), 1, np.float32), zeros)

        def compute_position(tile: Index) -> None:
            position = tiles.get_start_row(tile)
            loops.iterate_slices(
                channel_count, 8 * cpu.target.lanes, lambda chunk: compute_chunk(position, chunk)
            )

        loops.run_loop_nest([tiles.count], compute_position)

    y = cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct((position_count, channel_count), image.dtype),
        image.reshape(-1, channel_count),
        positions.operand,
        *(x.reshape(len(x), position_count) for x in (*indices, *weights)),
        grid=(pl.cdiv(position_count, block_size),),
        shares_blocks=True,
    )
    return y.reshape(*positions.extents, channel_count)
