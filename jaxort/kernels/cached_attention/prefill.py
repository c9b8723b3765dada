"""Attention for many query rows, which is bound by arithmetic.

A grid step writes the present of one key head, and then attends over it with an online softmax.
Scores are computed transposed, with one query row in each vector lane, so that the softmax needs no
reduction across lanes.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.cached_attention.heads import LOWEST_SCORE, Head, normalize_total
from jaxort.kernels.cached_attention.operands import AttentionSpec, Schedule
from jaxort.kernels.loops import Index, Ref

_F32 = np.dtype(np.float32)
_BLOCK_KEYS = 72
_OUTPUT_HEIGHT = 4  # The query rows in a register tile of the output. It divides the lane count.


def plan_attention(cpu: Cpu, spec: AttentionSpec, batch: int, token_count: int) -> Schedule:
    width, head_size = 2 * cpu.target.lanes, spec.head_size
    # A head is split only to occupy all threads, since each of its steps writes its whole present.
    step_count = min(
        cpu.threads,
        pl.cdiv(2 * cpu.threads, spec.kv_heads),
        pl.cdiv(token_count * spec.group_size, width),
    )
    scratch_shapes = (
        (head_size, width),
        (_BLOCK_KEYS, head_size),
        (_BLOCK_KEYS, width),
        (width, head_size),
        (width, 1),
    )

    def run_step(head: Head, step: Array, out_ref: Ref, scratch_refs: Sequence[Ref]) -> None:
        tile_count = loops.cdiv(head.row_count, width)

        def attend_tile(index: Index) -> None:
            # The steps take tiles in turn, because later tokens attend to more keys.
            first_row = (index * step_count + step) * width
            _attend_rows(cpu.target, head, first_row, out_ref, scratch_refs)

        @pl.when((step < tile_count) | (step == 0))
        def run_if_nonempty() -> None:
            head.write_rows(0, head.cache.end)
            head.clear_unused_rows()
            loops.run_loop_nest([loops.cdiv(tile_count - step, step_count)], attend_tile)

    output = jax.ShapeDtypeStruct((batch, token_count, spec.heads * head_size), _F32)
    return Schedule(step_count, output, scratch_shapes, run_step, lambda y: y)


def _attend_rows(
    target: pallas_cpu.Target,
    head: Head,
    first_row: Index,
    out_ref: Ref,
    scratch_refs: Sequence[Ref],
) -> None:
    """Computes the output of one query row for each lane, from `first_row` on."""
    queries_ref, block_keys_ref, scores_ref, totals_ref, factors_ref = scratch_refs
    (head_size, width), ((keys_ref, values_ref), cache_row) = queries_ref.shape, head.cache.present
    row_count = loops.min_index(head.row_count - first_row, width)
    first_key, end_key = (
        head.get_key_range(first_row)[0],
        head.get_key_range(first_row + row_count - 1)[1],
    )
    lane_starts, lane_ends = head.get_key_range(first_row + lax.iota(np.int32, width))
    height = tiling.choose_tile_height(_BLOCK_KEYS, width, _F32, target)
    # The weights are read one element at a time, so their transposed layout costs nothing.
    weights_ref = scores_ref.reshape(*scores_ref.shape, 1)

    def initialize_lane(lane: Index) -> None:
        row = first_row + loops.min_index(lane, row_count - 1)
        queries_ref[:, lane] = head.read_scaled_query(row)
        totals_ref[lane] = jnp.zeros(head_size, _F32)

    def attend_block(block: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, (old_max, old_sum) = first_key + block * _BLOCK_KEYS, state
        key_count = loops.min_index(end_key - start, _BLOCK_KEYS)

        def copy_key(offset: Index) -> None:  # The last tile must not read beyond the cache.
            block_keys_ref[offset] = keys_ref[cache_row + start + offset]

        def compute_scores(tile: Index, row_max: Array) -> Array:
            keys = loops.clamp_slice(tile * height, height, _BLOCK_KEYS)
            scores = loops.compute_matmul_tile(
                (height, width), head_size, lambda d: (block_keys_ref[keys, d], queries_ref[d])
            )
            for i in range(height):
                key = start + keys.start + i
                masked = jnp.where((key >= lane_starts) & (key < lane_ends), scores[i], -np.inf)
                scores_ref[keys.start + i], row_max = masked, lax.max(row_max, masked)
            return row_max

        def accumulate_exp(offset: Index, row_sum: Array) -> Array:
            scores_ref[offset] = weights = lax.exp(scores_ref[offset] - new_max)
            return row_sum + weights

        def accumulate_values(row_tile: Index, columns: pl.Slice) -> None:
            rows = pl.Slice(row_tile * _OUTPUT_HEIGHT, _OUTPUT_HEIGHT)

            def add_value(offset: Index, total: Array) -> Array:
                value_row = pl.ds(cache_row + start + offset, 1)
                return total + weights_ref[offset, rows] @ values_ref[value_row, columns]

            total = totals_ref[rows, columns] * factors_ref[rows]
            totals_ref[rows, columns] = loops.run_loop(key_count, add_value, total)

        loops.run_loop_nest([key_count], copy_key)
        new_max = loops.run_loop(loops.cdiv(key_count, height), compute_scores, old_max)
        factors_ref[:, 0] = correction = lax.exp(old_max - new_max)
        new_sum = loops.run_loop(key_count, accumulate_exp, old_sum * correction)
        column_count = target.registers // (2 * _OUTPUT_HEIGHT) * target.lanes
        loops.run_loop_nest(
            [loops.cdiv(row_count, _OUTPUT_HEIGHT)],
            lambda tile: loops.iterate_slices(
                head_size, column_count, functools.partial(accumulate_values, tile)
            ),
        )
        return new_max, new_sum

    def store_row(lane: Index) -> None:
        token, query_head = head.spec.locate_row(head.kv_head, first_row + lane)
        y = normalize_total(totals_ref[lane], factors_ref[lane, 0])
        out_ref[head.batch_index, token, pl.ds(query_head * head_size, head_size)] = y

    loops.run_loop_nest([width], initialize_lane)
    state = jnp.full(width, LOWEST_SCORE), jnp.zeros(width, _F32)
    block_count = loops.cdiv(end_key - first_key, _BLOCK_KEYS)
    _, factors_ref[:, 0] = loops.run_loop(block_count, attend_block, state)
    loops.run_loop_nest([row_count], store_row)
