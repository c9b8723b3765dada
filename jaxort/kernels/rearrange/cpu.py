"""Data movement on the CPU, as copies of contiguous runs or as a batched matrix transpose."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.extend.core import Primitive

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu, UnsupportedError
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.rearrange.runs import NO_SOURCE, RULES
from jaxort.kernels.rearrange.tiled_transpose import transpose_matrices
from jaxort.kernels.rearrange.transposes import collapse_transpose

_MIN_ELEMENTS = 32_768


def copy_rearranged(
    cpu: Cpu, x: Array, others: Sequence[Array], *, primitive: Primitive, parameters: tuple
) -> Array:
    result = jax.eval_shape(lambda *xs: primitive.bind(*xs, **dict(parameters)), x, *others)
    if primitive is lax.transpose_p and (sizes := collapse_transpose(x.shape, **dict(parameters))):
        return transpose_matrices(cpu, x.reshape(sizes)).reshape(result.shape)
    if result.size < _MIN_ELEMENTS and not cpu.is_forced:
        raise UnsupportedError(f"XLA is faster on small arrays: the size is {result.size}")
    sources, length, (before, after), fill = RULES[primitive.name](
        x.shape, *others, **dict(parameters)
    )
    run_count, output_length = sources.size, before + length + after
    copy_length, width = (
        length + min(before, 0) + min(after, 0),
        cpu.target.lanes * 16 // x.dtype.itemsize,
    )
    if copy_length < (1 if cpu.is_forced else width // 4):
        raise UnsupportedError(f"XLA is faster on short runs: the length is {copy_length}")
    # If there are few runs, each is split into chunks to occupy all threads.
    chunk_size = (
        tiling.choose_block_size(copy_length, 1, cpu.threads)
        if run_count < 4 * cpu.threads
        else copy_length
    )
    runs_per_step = (
        tiling.choose_block_size(run_count, output_length, cpu.threads)
        if chunk_size == copy_length
        else 1
    )

    def run_grid_step(x_ref: Ref, sources_ref: Ref, fill_ref: Ref, out_ref: Ref) -> None:
        step, chunk_index = pl.program_id(0), pl.program_id(1)
        # The last chunk overlaps its predecessor.
        offset = loops.min_index(chunk_index * chunk_size, copy_length - chunk_size)

        def write_run(local_run: Index) -> None:
            run = step * runs_per_step + local_run
            source = sources_ref[run]

            def fill_range(start: Index, size: int) -> None:
                def store_fill(vector: pl.Slice) -> None:
                    out_ref[run, pl.ds(start + vector.start, vector.size)] = jnp.full(
                        vector.size, fill_ref[0]
                    )

                loops.iterate_slices(size, width, store_fill)

            def copy_vector(vector: pl.Slice) -> None:
                destination, start = (max(n, 0) + offset + vector.start for n in (before, -before))
                out_ref[run, pl.ds(destination, vector.size)] = x_ref[
                    source, pl.ds(start, vector.size)
                ]

            pl.when(chunk_index == 0)(lambda: fill_range(0, max(before, 0)))
            lax.cond(
                source == NO_SOURCE,
                lambda: fill_range(max(before, 0) + offset, chunk_size),
                lambda: loops.iterate_slices(chunk_size, width, copy_vector),
            )
            pl.when(chunk_index == 0)(lambda: fill_range(output_length - after, max(after, 0)))

        loops.run_loop_nest([loops.count_in_block(step, runs_per_step, run_count)], write_run)

    y = cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct((run_count, output_length), x.dtype),
        x.reshape(-1, length),
        sources.ravel(),
        jnp.full(1, fill, x.dtype),
        grid=(pl.cdiv(run_count, runs_per_step), pl.cdiv(copy_length, chunk_size)),
        shares_blocks=True,
    )
    return y.reshape(result.shape)
