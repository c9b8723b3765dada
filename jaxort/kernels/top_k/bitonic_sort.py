"""Batcher's bitonic sorting network, over the rows of a [height, lanes] reference.

Each lane holds a separate list, so a compare-exchange is a minimum and a maximum of whole vectors.
Only the last few merges cross lanes. Each pass over memory runs as many stages as fit in registers.
"""

from collections.abc import Callable

from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops
from jaxort.kernels.loops import Index, Ref


def sort_smallest(
    read_keys: Callable[[Index, int], Array],
    count: Index,
    best_ref: Ref,
    scratch_ref: Ref,
    registers: int,
) -> None:
    """Writes the smallest of `count` keys to `best_ref`, ascending in column-major order.

    If the keys do not all fit, only the first lane is valid. `read_keys(start, n)` loads n keys.
    """
    height, lanes = best_ref.shape
    register_rows = min(height, registers)

    def load_sorted(ref: Ref, chunk: Index) -> None:
        def load_group(group: Index) -> None:
            keys = read_keys(
                (chunk * height + group * register_rows) * lanes, register_rows * lanes
            )
            ref[pl.ds(group * register_rows, register_rows)] = _sort_in_registers(
                keys.reshape(register_rows, lanes)
            )

        loops.run_loop_nest([height // register_rows], load_group)
        for level in range(register_rows.bit_length(), height.bit_length()):
            _split_sorted(ref, 1 << level)
            _merge_bitonic(ref, 1 << level - 1, registers)

    def merge_chunk(chunk: Index) -> None:
        def select_min(row: Index) -> None:
            best_ref[row] = lax.min(best_ref[row], scratch_ref[height - 1 - row])

        load_sorted(scratch_ref, chunk + 1)
        loops.run_loop_nest([height], select_min)
        _merge_bitonic(best_ref, height, registers)

    load_sorted(best_ref, 0)
    loops.run_loop_nest([loops.cdiv(count, height * lanes) - 1], merge_chunk)
    for level in range(1, lanes.bit_length()):
        _merge_lanes(best_ref, 1 << level)
        _merge_bitonic(best_ref, height, registers)


def _compare_exchange(x: Array, span: int, *, reverse_second: bool = False) -> Array:
    """Compare-exchanges the halves of each run of `span` rows. The first half gets the minima."""
    pairs = x.reshape(len(x) // span, 2, span // 2, *x.shape[1:])
    a, b = lax.slice_in_dim(pairs, 0, 1, axis=1), lax.slice_in_dim(pairs, 1, 2, axis=1)
    b = lax.rev(b, [2]) if reverse_second else b
    return lax.concatenate([lax.min(a, b), lax.max(a, b)], 1).reshape(x.shape)


def _merge_in_registers(x: Array, span: int) -> Array:
    """Sorts each bitonic run of `span` rows, in registers."""
    return _merge_in_registers(_compare_exchange(x, span), span // 2) if span > 1 else x


def _sort_in_registers(x: Array) -> Array:
    for level in range(1, len(x).bit_length()):
        x = _merge_in_registers(
            _compare_exchange(x, 1 << level, reverse_second=True), 1 << level - 1
        )
    return x


def _split_sorted(ref: Ref, span: int) -> None:
    """Turns two sorted halves of each run into two bitonic ones, with the smaller keys first."""

    def compare_exchange(run: Index, row: Index) -> None:
        i, j = run * span + row, run * span + span - 1 - row
        a, b = ref[i], ref[j]
        ref[i], ref[j] = lax.min(a, b), lax.max(a, b)

    loops.run_loop_nest([ref.shape[0] // span, span // 2], compare_exchange)


def _merge_bitonic(ref: Ref, span: int, registers: int) -> None:
    """Sorts each bitonic run of `span` rows of `ref` in place."""
    if span == 1:
        return
    # Rows with a large stride map to one cache set, which holds few of them.
    rows = span if span <= registers else min(8, span // registers)

    def compare_exchange(run: Index, offset: Index) -> None:
        row_slice = pl.ds(run * span + offset, rows, span // rows)
        ref[row_slice] = _merge_in_registers(ref[row_slice], rows)

    loops.run_loop_nest([ref.shape[0] // span, span // rows], compare_exchange)
    _merge_bitonic(ref, span // rows, registers)


def _merge_lanes(ref: Ref, span: int) -> None:
    """Runs `_split_sorted` and the cross-lane stages of `_merge_bitonic` over `span` lanes."""
    height, lanes = ref.shape
    lane_indices = lax.iota("int32", lanes)

    def select_min_or_max(x: Array, other: Array, half: int) -> Array:
        return lax.select(lane_indices & half == 0, lax.min(x, other), lax.max(x, other))

    def merge_across_lanes(x: Array, mirror: Array) -> Array:
        x = select_min_or_max(x, lax.rev(mirror.reshape(-1, span), [1]).reshape(lanes), span // 2)
        for half in (span >> level for level in range(2, span.bit_length())):
            x = select_min_or_max(x, lax.rev(x.reshape(-1, 2, half), [1]).reshape(lanes), half)
        return x

    def compare_exchange(row: Index) -> None:
        a, b = ref[row], ref[height - 1 - row]
        ref[row], ref[height - 1 - row] = merge_across_lanes(a, b), merge_across_lanes(b, a)

    loops.run_loop_nest([pl.cdiv(height, 2)], compare_exchange)
