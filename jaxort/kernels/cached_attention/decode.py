"""Attention for a few query rows, which is bound by reading the cache.

The keys of a head are split between grid steps, so that every thread reads an equal share. A step
leaves the state of an online softmax for each query row, and a second kernel merges the states.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops
from jaxort.kernels.backends import Cpu
from jaxort.kernels.cached_attention.heads import LOWEST_SCORE, Head, normalize_total
from jaxort.kernels.cached_attention.operands import AttentionSpec, Schedule
from jaxort.kernels.loops import Index, Ref

_F32 = np.dtype(np.float32)
_BLOCK_KEYS = 32  # One block is in the L1 cache while the next is prefetched.
_MAX_SPLITS = 8
_CACHE_LINE_FLOATS = 16


def plan_attention(cpu: Cpu, spec: AttentionSpec, batch: int, token_count: int) -> Schedule:
    """The head size must be a multiple of the lane count."""
    row_count, lanes = token_count * spec.group_size, cpu.target.lanes
    split_count = min(cpu.threads // math.gcd(cpu.threads, batch * spec.kv_heads), _MAX_SPLITS)
    # A state is the weighted sum of the values, then the maximum score and the sum of the weights.
    state_size = spec.head_size + _CACHE_LINE_FLOATS
    states = jax.ShapeDtypeStruct((batch, spec.kv_heads, split_count, row_count, state_size), _F32)
    scratch_shapes = (row_count, spec.head_size), (_BLOCK_KEYS, lanes), (1, _BLOCK_KEYS)
    return Schedule(
        split_count,
        states,
        scratch_shapes,
        functools.partial(_attend_split, cpu.target),
        functools.partial(_merge_splits, cpu, spec),
    )


def _attend_split(
    target: pallas_cpu.Target, head: Head, split: Array, out_ref: Ref, scratch_refs: Sequence[Ref]
) -> None:
    queries_ref, states_ref = scratch_refs[0], out_ref.at[head.batch_index, head.kv_head, split]
    split_count, head_size = out_ref.shape[2], head.spec.head_size
    window_start, _ = head.get_key_range(0)
    split_length = loops.cdiv(head.cache.end - window_start, split_count)
    first_key = window_start + split * split_length
    end_key = loops.min_index(first_key + split_length, head.cache.end)

    def prefetch_key(offset: Index, key: Array) -> Array:
        refs, first_row = head.cache.past
        return pallas_cpu.prefetch(key, *(ref[first_row + key + offset] for ref in refs))

    def initialize_row(row: Index) -> None:
        queries_ref[row] = head.read_scaled_query(row)
        states_ref[row] = jnp.zeros(states_ref.shape[1], _F32)
        states_ref[row, head_size] = LOWEST_SCORE

    def attend_block(block: Index) -> None:
        start = first_key + block * _BLOCK_KEYS
        end = loops.min_index(start + _BLOCK_KEYS, end_key)
        head.write_rows(start, end)
        loops.run_loop_nest(
            [head.row_count],
            functools.partial(_attend_keys, target, head, start, end, states_ref, scratch_refs),
        )

    if head.spec.window_size is not None:
        pl.when(split == 0)(lambda: head.write_rows(0, window_start))
    pl.when(split == split_count - 1)(head.clear_unused_rows)
    first_key = loops.run_loop(_BLOCK_KEYS, prefetch_key, first_key)
    loops.run_loop_nest([head.row_count], initialize_row)
    loops.run_loop_nest([loops.cdiv(end_key - first_key, _BLOCK_KEYS)], attend_block)


def _attend_keys(
    target: pallas_cpu.Target,
    head: Head,
    block_start: Index,
    block_end: Index,
    states_ref: Ref,
    scratch_refs: Sequence[Ref],
    row: Index,
) -> None:
    """Updates the state of the query row `row` with the keys of one block."""
    (queries_ref, products_ref, weights_ref), lanes = scratch_refs, target.lanes
    (keys_ref, values_ref), head_size = head.cache.present.refs, head.spec.head_size
    row_start, row_end = head.get_key_range(row)
    start = loops.max_index(row_start, block_start)
    key_count = loops.min_index(row_end, block_end) - start
    row_count = states_ref.shape[0]

    def locate_key(offset: Index, kind: int) -> Array:
        """Returns the key's row, whose use prefetches keys if `kind` is 0, or values if it is 1."""
        # The query rows together prefetch the next block, in order and at an even rate.
        share = pl.cdiv(head_size, row_count)
        ahead = (block_start + _BLOCK_KEYS) * head_size + (row * _BLOCK_KEYS + offset) * share
        upcoming = [
            refs[kind].reshape(refs[kind].size)[pl.ds(first_row * head_size + ahead, share)]
            for refs, first_row in (head.cache.past, head.cache.present)
        ]
        return pallas_cpu.prefetch(head.cache.present.first_row + start + offset, *upcoming)

    def multiply_key(offset: Index) -> None:
        products = keys_ref[locate_key(offset, 0)] * query
        products_ref[offset] = _add_rows(products.reshape(-1, lanes))

    query = queries_ref[row]
    loops.run_loop_nest([key_count], multiply_key)
    scores = lax.concatenate(
        [_add_rows(products_ref[i : i + lanes].T) for i in range(0, _BLOCK_KEYS, lanes)], 0
    )
    scores = jnp.where(lax.iota(np.int32, _BLOCK_KEYS) < key_count, scores, -np.inf)

    old_max, old_sum = states_ref[row, head_size], states_ref[row, head_size + 1]
    new_max = lax.max(old_max, scores.max())
    weights_ref[0] = weights = lax.exp(scores - new_max)
    correction = lax.exp(old_max - new_max)
    states_ref[row, head_size] = new_max
    states_ref[row, head_size + 1] = old_sum * correction + weights.sum()

    def accumulate_columns(columns: pl.Slice) -> None:
        def add_value(offset: Index, total: Array) -> Array:
            value_row = pl.ds(locate_key(offset, 1), 1)
            return total + weights_ref[:, pl.ds(offset, 1)] @ values_ref[value_row, columns]

        index = pl.ds(row, 1), columns
        states_ref[index] = loops.run_loop(key_count, add_value, states_ref[index] * correction)

    loops.iterate_slices(head_size, target.registers // 2 * lanes, accumulate_columns)


def _add_rows(x: Array) -> Array:
    """Sums whole vectors, in pairs. A reduction primitive would sum across lanes."""
    rows = [x[i] for i in range(len(x))]
    while len(rows) > 1:
        rows = [*rows[2:], rows[0] + rows[1]]
    return rows[0]


def _merge_splits(cpu: Cpu, spec: AttentionSpec, states: Array) -> Array:
    (batch, _, _, row_count, _), head_size = states.shape, spec.head_size

    def run_grid_step(states_ref: Ref, out_ref: Ref) -> None:
        def merge_row(batch_index: Index, kv_head: Index, row: Index) -> None:
            ref = states_ref.at[batch_index, kv_head, :, row]
            maxima = ref[:, head_size]
            factors = lax.exp(maxima - maxima.max())
            total = _add_rows(ref[:, :head_size] * factors[:, None])
            token, head = spec.locate_row(kv_head, row)
            out_ref[batch_index, token, pl.ds(head * head_size, head_size)] = normalize_total(
                total, (ref[:, head_size + 1] * factors).sum()
            )

        loops.run_loop_nest([batch, spec.kv_heads, row_count], merge_row)

    shape = batch, row_count // spec.group_size, spec.heads * head_size
    return cpu.launch_kernel(run_grid_step, jax.ShapeDtypeStruct(shape, _F32), states)
