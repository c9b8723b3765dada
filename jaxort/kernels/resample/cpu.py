"""Resampling on the CPU, vectorized along the axes after `axis`."""

import functools
import math

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu, UnsupportedError
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

_MAX_TAPS = 16


def resample_axis(
    cpu: Cpu, x: Array, taps: Array, weights: Array, *, axis: int, true_sizes: DynamicSizes = ()
) -> Array:
    if x.dtype != np.float32 or len(taps) > _MAX_TAPS:
        raise UnsupportedError(f"unsupported resampling: dtype={x.dtype}, taps={len(taps)}")
    output_size, inner_shape = taps.shape[1], x.shape[axis + 1 :]
    rows = RuntimeShape((*x.shape[:axis], output_size), true_sizes[: axis + 1], cpu.headroom)
    inner = RuntimeShape(inner_shape, true_sizes[axis + 1 :], cpu.headroom)
    row_count, inner_size = math.prod(rows.expected.extents), math.prod(inner_shape)
    row_cost = math.prod(inner.expected.extents) * len(taps) + 8
    step_count = pl.cdiv(row_count, tiling.choose_block_size(row_count, row_cost, cpu.threads))
    width = min(2 * cpu.target.lanes, inner_size)

    def run_grid_step(*refs: Ref) -> None:
        x_ref, taps_ref, weights_ref, row_sizes_ref, inner_sizes_ref, out_ref = refs
        tiles = rows.partition_tiles(
            rows.read_sizes(row_sizes_ref), 1, pl.program_id(0), step_count
        )
        # Only the padding of the outermost inner axis is skipped.
        used_size = math.prod([*inner.read_sizes(inner_sizes_ref)[:1], *inner_shape[1:]])

        def compute_row(tile: Index) -> None:
            row = tiles.get_start_row(tile)
            outer_index, position = loops.divmod_index(row, output_size)
            terms = [(taps_ref[i, position], weights_ref[i, position]) for i in range(len(taps))]

            def sum_taps(index: Index) -> None:
                chunk = loops.clamp_slice(index * width, width, inner_size)
                products = (x_ref[outer_index, tap, chunk] * weight for tap, weight in terms)
                out_ref[row, chunk] = functools.reduce(lax.add, products)

            loops.run_loop_nest([loops.cdiv(used_size, width)], sum_taps)

        loops.run_loop_nest([tiles.count], compute_row)

    y = cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct((math.prod(rows.extents), inner_size), x.dtype),
        x.reshape(-1, x.shape[axis], inner_size),
        taps,
        weights,
        rows.operand,
        inner.operand,
        grid=(step_count,),
        shares_blocks=True,
    )
    return y.reshape(*rows.extents, *inner_shape)
