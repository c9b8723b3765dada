"""Normalizations and reductions on the CPU. Only the first pass over a row misses the cache."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, operands, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.rows.normalizations import ElementwiseFunction, Row
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

_MAX_COLUMN_LENGTH = 4096  # XLA sums longer columns as a tree, which has less rounding error.
_REDUCTIONS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "sum": (lax.add, jnp.sum),
    "max": (lax.max, jnp.max),
    "min": (lax.min, jnp.min),
}


def normalize_rows(
    cpu: Cpu,
    x: Array,
    scalars: Sequence[Array],
    epilogue: Epilogue,
    *,
    method: Callable[..., ElementwiseFunction],
    true_sizes: DynamicSizes = (),
) -> Array:
    if x.dtype != np.float32:
        raise pallas_cpu.UnsupportedError(f"normalization requires float32, not {x.dtype}")
    if x.shape[-1] < cpu.target.lanes and not cpu.is_forced:
        raise pallas_cpu.UnsupportedError(
            f"XLA is faster on short rows: the length is {x.shape[-1]}"
        )
    fused, result, unfused = epilogue.split_fusible(jax.ShapeDtypeStruct(x.shape, x.dtype), cpu)
    columns = x.shape[-1]
    rows = x.size // columns
    rows_per_step = tiling.choose_block_size(rows, 2 * columns, cpu.threads)
    row_shape = RuntimeShape(x.shape[:-1], true_sizes)
    arrays = [operands.collapse_axes(array, x.shape, (x.ndim - 1, 1)) for array in fused.arrays]
    y = cpu.launch_kernel(
        functools.partial(
            _run_grid_step, row_shape, 4 * cpu.target.lanes, method, len(scalars), fused
        ),
        jax.ShapeDtypeStruct((rows, columns), result.dtype),
        x.reshape(rows, columns),
        row_shape.operand,
        *(scalar.astype(x.dtype).reshape(1) for scalar in scalars),
        *arrays,
        grid=(pl.cdiv(rows, rows_per_step),),
        shares_blocks=True,
    )
    return unfused(y.reshape(x.shape))


def normalize_columns(
    cpu: Cpu,
    x: Array,
    *,
    method: Callable[..., ElementwiseFunction],
    axis: int,
    true_sizes: DynamicSizes = (),
) -> Array:
    """Normalizes along `axis`, with one column per lane.

    Each strip of columns is first copied to scratch, because rows with a large stride conflict in
    the cache.
    """
    batch_shape, height = RuntimeShape(x.shape[:axis], true_sizes), x.shape[axis]
    columns = math.prod(x.shape[axis + 1 :])
    is_narrow = columns < cpu.target.lanes and not cpu.is_forced
    if x.dtype != np.float32 or height > _MAX_COLUMN_LENGTH or is_narrow:
        raise pallas_cpu.UnsupportedError(
            f"unsupported columns: {columns=}, {height=}, dtype={x.dtype}"
        )
    width = min(columns, 4 * cpu.target.lanes)
    strip_count = pl.cdiv(columns, width)
    total_strips = batch_shape.count_max_tiles(1) * strip_count
    strips_per_step = tiling.choose_block_size(total_strips, 2 * height * width, cpu.threads)

    def run_grid_step(x_ref: Ref, sizes_ref: Ref, out_ref: Ref, strip_ref: Ref) -> None:
        step = pl.program_id(0)
        batch_tiles = batch_shape.partition_tiles(
            batch_shape.read_sizes(sizes_ref), 1, jnp.int32(0), 1
        )

        def reduce_strip(reduction: str, function: ElementwiseFunction) -> Array:
            def combine_row(i: Index, accumulator: Array) -> Array:
                return _REDUCTIONS[reduction][0](accumulator, function(strip_ref[i + 1]))

            return loops.run_loop(height - 1, combine_row, function(strip_ref[0]))

        def compute_strip(local_strip: Index) -> None:
            batch_tile, strip = loops.divmod_index(
                step * strips_per_step + local_strip, strip_count
            )
            batch_index = batch_tiles.get_start_row(batch_tile)
            column_slice = loops.clamp_slice(strip * width, width, columns)

            def copy_row(i: Index) -> None:
                strip_ref[i] = x_ref[batch_index, i, column_slice]

            def store_row(function: ElementwiseFunction, i: Index) -> None:
                out_ref[batch_index, i, column_slice] = function(strip_ref[i])

            loops.run_loop_nest([height], copy_row)
            loops.run_loop_nest(
                [height], functools.partial(store_row, method(Row(height, reduce_strip)))
            )

        loops.run_loop_nest(
            [loops.count_in_block(step, strips_per_step, batch_tiles.count * strip_count)],
            compute_strip,
        )

    flat = x.reshape(-1, height, columns)
    y = cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct(flat.shape, x.dtype),
        flat,
        batch_shape.operand,
        grid=(pl.cdiv(total_strips, strips_per_step),),
        shares_blocks=True,
        scratch_shapes=[pl.ANY((height, width), x.dtype)],
    )
    return y.reshape(x.shape)


def reduce_rows(cpu: Cpu, x: Array, *, reduction: str, transform: ElementwiseFunction) -> Array:
    rows, columns = x.shape
    rows_per_step = tiling.choose_block_size(rows, columns // 2, cpu.threads)

    def run_grid_step(x_ref: Ref, out_ref: Ref) -> None:
        def reduce_row(row: Array) -> None:
            out_ref[row] = _make_row(x_ref, row, 4 * cpu.target.lanes).reduce(reduction, transform)

        loops.run_loop_nest(
            [loops.count_in_block(pl.program_id(0), rows_per_step, rows)], reduce_row
        )

    return cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct((rows,), x.dtype),
        x,
        grid=(pl.cdiv(rows, rows_per_step),),
        in_specs=[pl.BlockSpec((rows_per_step, columns), lambda i: (i, 0))],
        out_specs=pl.BlockSpec((rows_per_step,), lambda i: (i,)),
    )


def _make_row(x_ref: Ref, row: Index, width: int) -> Row:
    def reduce_row(reduction: str, function: ElementwiseFunction) -> Array:
        return loops.reduce_row(
            x_ref.shape[1],
            width,
            lambda chunk: function(x_ref[row, chunk]),
            *_REDUCTIONS[reduction],
        )

    return Row(x_ref.shape[1], reduce_row)


def _run_grid_step(
    row_shape: RuntimeShape,
    width: int,
    method: Callable[..., ElementwiseFunction],
    scalar_count: int,
    epilogue: Epilogue,
    *refs: Ref,
) -> None:
    x_ref, sizes_ref, *scalar_refs = refs[: 2 + scalar_count]
    *operand_refs, out_ref = refs[2 + scalar_count :]
    rows = row_shape.partition_tiles(
        row_shape.read_sizes(sizes_ref), 1, pl.program_id(0), pl.num_programs(0)
    )
    columns = x_ref.shape[1]

    def compute_row(local_row: Array) -> None:
        row = rows.get_start_row(local_row)
        function = method(_make_row(x_ref, row, width), *(ref[0] for ref in scalar_refs))

        next_row = rows.get_start_row(local_row + 1)

        def compute_chunk(chunk: pl.Slice) -> None:
            chunk = loops.with_prefetch(chunk, x_ref[next_row, chunk])
            y = function(x_ref[row, chunk])
            operands.store_with_epilogue(y, epilogue, operand_refs, out_ref, (row, chunk))

        loops.iterate_slices(columns, width, compute_chunk)

    loops.run_loop_nest([rows.count], compute_row)
