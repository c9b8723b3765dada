"""Top-k on the CPU: a min-reduction of the keys for k = 1, and otherwise a sorting network."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu, UnsupportedError
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.rearrange.tiled_transpose import transpose_matrices
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.kernels.top_k import bitonic_sort
from jaxort.kernels.top_k.order import KEY_DTYPE, MAX_KEY, SortOrder
from jaxort.shapes.padding import DynamicSizes

_ROW_UNROLL = 8
_MAX_COLUMNS = 2048  # Per grid step, so that its keys stay in the L1 cache.


def select_top_k(
    cpu: Cpu, x: Array, *, axis: int, k: int, order: SortOrder, true_sizes: DynamicSizes = ()
) -> tuple[Array, ...]:
    if x.dtype.itemsize > 4 or x.dtype in (np.uint32, np.bool_):
        raise UnsupportedError(f"a value of {x.dtype} and its index do not fit in an int64 key")
    outer_shape, length, inner_shape = (
        x.shape[:axis],
        RuntimeShape((x.shape[axis],), true_sizes),
        x.shape[axis + 1 :],
    )
    x = x.reshape(math.prod(outer_shape), x.shape[axis], math.prod(inner_shape))
    if k == 1 and x.shape[2] > 1:
        results = _select_from_columns(cpu, x, length, order)
    else:
        row_results = _select_from_rows(
            cpu, transpose_matrices(cpu, x).reshape(-1, x.shape[1]), length, k, order
        )
        results = [transpose_matrices(cpu, y.reshape(len(x), -1, k)) for y in row_results]
    return tuple(y.reshape(*outer_shape, k, *inner_shape) for y in results)


def _make_result_types(shape: tuple[int, ...], dtype: np.dtype) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, result_dtype) for result_dtype in (dtype, np.int32)]


def _select_from_columns(
    cpu: Cpu, x: Array, length: RuntimeShape, order: SortOrder
) -> Sequence[Array]:
    """Finds the top element of each column, reading `x` row by row."""
    outer, rows, columns = x.shape
    width = min(columns, cpu.target.lanes)
    block_count = max(pl.cdiv(cpu.threads, outer), pl.cdiv(columns, _MAX_COLUMNS))
    vectors = pl.cdiv(columns, width * min(block_count, pl.cdiv(x.size, tiling.MIN_STEP_ELEMENTS)))

    def run_grid_step(
        x_ref: Ref, length_ref: Ref, values_ref: Ref, indices_ref: Ref, best_ref: Ref
    ) -> None:
        batch_index, block, (count,) = (
            pl.program_id(0),
            pl.program_id(1),
            length.read_sizes(length_ref),
        )

        def get_columns(vector: Index) -> pl.Slice:
            """Returns the columns of `vector`, clamped to the array."""
            start = (block * vectors + vector) * width
            return loops.clamp_slice(start, width, columns)

        def clear_keys(vector: Index) -> None:
            best_ref[vector] = jnp.full(width, MAX_KEY)

        def update_keys(group: Index, vector: Index) -> None:
            keys = best_ref[vector]
            for i in range(min(rows, _ROW_UNROLL)):
                row = jnp.int32(loops.min_index(group * _ROW_UNROLL + i, count - 1))
                keys = lax.min(
                    keys, order.encode_keys(x_ref[batch_index, row, get_columns(vector)], row)
                )
            best_ref[vector] = keys

        def store_result(vector: Index, lane: Index) -> None:
            row, column = best_ref[vector, lane].astype(np.int32), get_columns(vector).start + lane
            values_ref[batch_index, column], indices_ref[batch_index, column] = (
                x_ref[batch_index, row, column],
                row,
            )

        loops.run_loop_nest([vectors], clear_keys)
        loops.run_loop_nest([loops.cdiv(count, _ROW_UNROLL), vectors], update_keys)
        loops.run_loop_nest([vectors, width], store_result)

    return cpu.launch_kernel(
        run_grid_step,
        _make_result_types((outer, columns), x.dtype),
        x,
        length.operand,
        grid=(outer, pl.cdiv(columns, vectors * width)),
        shares_blocks=True,
        scratch_shapes=[pl.ANY((vectors, width), KEY_DTYPE)],
    )


def _select_from_rows(
    cpu: Cpu, x: Array, length: RuntimeShape, k: int, order: SortOrder
) -> Sequence[Array]:
    row_count, size = x.shape
    lanes = cpu.target.lanes // 2
    height = min(pl.next_power_of_2(k), pl.next_power_of_2(pl.cdiv(size, lanes)))
    rows_per_step = tiling.choose_block_size(
        row_count, size * (k.bit_length() ** 2 // 4 + 1), cpu.threads
    )
    spec = pl.BlockSpec((rows_per_step, k), lambda i: (i, 0))
    return cpu.launch_kernel(
        functools.partial(_run_grid_step, length, order, cpu.target.registers // 2),
        _make_result_types((row_count, k), x.dtype),
        x,
        length.operand,
        grid=(pl.cdiv(row_count, rows_per_step),),
        out_specs=[spec, spec],
        scratch_shapes=[pl.ANY((height, lanes), KEY_DTYPE)] * 2,
    )


def _run_grid_step(length: RuntimeShape, order: SortOrder, registers: int, *refs: Ref) -> None:
    x_ref, length_ref, values_ref, indices_ref, best_ref, next_ref = refs
    (count,), (row_count, size), (rows_per_step, k) = (
        length.read_sizes(length_ref),
        x_ref.shape,
        values_ref.shape,
    )
    step, (height, lanes) = pl.program_id(0), best_ref.shape

    def select_from_row(local_row: Index) -> None:
        row = step * rows_per_step + local_row

        def read_keys(start: Index, key_count: int) -> Array:
            """Loads keys from a clamped slice. Repeated and padded elements get `MAX_KEY`."""
            width = min(key_count, size)
            chunk = loops.clamp_slice(start, width, size)
            indices = chunk.start + lax.iota(np.int32, width)
            keys = order.encode_keys(x_ref[row, chunk], indices)
            keys = jnp.where((indices >= start) & (indices < count), keys, MAX_KEY)
            padding = [jnp.full(key_count - size, MAX_KEY)] if key_count > size else []
            return lax.concatenate([keys, *padding], 0)

        def store_result(rank: Index, key: Array) -> None:
            index = key.astype(np.int32)
            values_ref[local_row, rank], indices_ref[local_row, rank] = x_ref[row, index], index

        if k == 1:
            width = min(4 * lanes, 1 << size.bit_length() - 1)
            keys = loops.run_loop(
                loops.cdiv(count, width),
                lambda i, keys: lax.min(keys, read_keys(i * width, width)),
                jnp.full(width, MAX_KEY),
            )
            return store_result(0, keys.min())
        bitonic_sort.sort_smallest(read_keys, count, best_ref, next_ref, registers)
        return loops.run_loop_nest(
            [k], lambda i: store_result(i, best_ref[loops.divmod_index(i, height)[::-1]])
        )

    loops.run_loop_nest([loops.count_in_block(step, rows_per_step, row_count)], select_from_row)
