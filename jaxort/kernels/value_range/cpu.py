"""The value range on the CPU. Each grid step reduces its chunks, and XLA combines the steps."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes, mask_padding


def compute_value_range(
    cpu: Cpu, x: Array, *, true_sizes: DynamicSizes = ()
) -> tuple[Array, Array]:
    # A row spans the axes after the last dynamic one, and is divided into chunks.
    rank = max(RuntimeShape(x.shape, true_sizes).dynamic_axes, default=-1) + 1
    if (columns := math.prod(x.shape[rank:])) < cpu.target.lanes and rank:
        return compute_value_range(cpu, mask_padding(x, true_sizes, 0))
    width = min(4 * cpu.target.lanes, columns)
    step_count = pl.cdiv(x.size, tiling.choose_block_size(x.size, 1, cpu.threads))
    chunks_per_row = pl.cdiv(step_count, x.size // columns)
    chunk_shape = RuntimeShape((*x.shape[:rank], chunks_per_row), true_sizes[:rank])
    extremes = cpu.launch_kernel(
        functools.partial(_run_grid_step, chunk_shape, width),
        jax.ShapeDtypeStruct((step_count, 2), x.dtype),
        x.reshape(-1, columns),
        chunk_shape.operand,
        grid=(step_count,),
        out_specs=pl.BlockSpec((None, 2), lambda i: (i, 0)),
    )
    return extremes.min(), extremes.max()


def _run_grid_step(
    chunk_shape: RuntimeShape, width: int, x_ref: Ref, sizes_ref: Ref, out_ref: Ref
) -> None:
    chunks = chunk_shape.partition_tiles(
        chunk_shape.read_sizes(sizes_ref), 1, pl.program_id(0), pl.num_programs(0)
    )
    columns, chunks_per_row = x_ref.shape[1], chunk_shape.extents[-1]
    vectors_per_chunk = pl.cdiv(columns, chunks_per_row * width)

    def reduce_chunk(local_chunk: Array, extremes: tuple[Array, Array]) -> tuple[Array, Array]:
        row, chunk = loops.divmod_index(chunks.get_start_row(local_chunk), chunks_per_row)

        def reduce_vector(i: Array, extremes: tuple[Array, Array]) -> tuple[Array, Array]:
            # The last vectors are clamped to the row. Reading a value twice is harmless.
            start = loops.min_index((chunk * vectors_per_chunk + i) * width, columns - width)
            x = x_ref[row, pl.ds(start, width)]
            return lax.min(extremes[0], x), lax.max(extremes[1], x)

        return loops.run_loop(vectors_per_chunk, reduce_vector, extremes)

    zeros = jnp.zeros(width, x_ref.dtype)
    minima, maxima = loops.run_loop(chunks.count, reduce_chunk, (zeros, zeros))
    out_ref[0], out_ref[1] = minima.min(), maxima.max()
