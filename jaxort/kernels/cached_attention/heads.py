"""What one grid step of cached attention reads and writes: one key head of one batch row."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jaxort.kernels import loops
from jaxort.kernels.cached_attention.operands import AttentionSpec
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.rotary import rotate_pairs

# The running maximum of no scores. Unlike -inf, it can be subtracted from a masked score.
LOWEST_SCORE = np.finfo(np.float32).min


class CacheRows(NamedTuple):
    """A head's rows in the keys and the values, which have the shape [rows, head size]."""

    refs: Sequence[Ref]
    first_row: Index


class HeadCache(NamedTuple):
    """
    Attributes:
        start: The index in the present of the first new token.
        end: The index after the last new token.
        copy_end: The rows before this index are copied from the past.
        clear_end: The rows from `end` to this index are set to zero.
    """

    past: CacheRows
    present: CacheRows
    start: Index
    end: Index
    copy_end: Index
    clear_end: Index


@dataclasses.dataclass(frozen=True, eq=False)
class Head:
    """Each pair of a new token and a query head that shares this key head is a *query row*."""

    spec: AttentionSpec
    batch_index: Array
    kv_head: Array
    row_count: Index
    cache: HeadCache
    query_ref: Ref
    key_ref: Ref | None
    value_ref: Ref | None
    rotary_refs: tuple[Ref, Ref, Ref | None] | None

    def get_key_range(self, row: Index) -> tuple[Index, Index]:
        """Returns the start and the end of the keys that the query row `row` attends to."""
        end = self.cache.start + self.spec.locate_row(self.kv_head, row)[0] + 1
        start = 0 if self.spec.window_size is None else end - self.spec.window_size
        return loops.max_index(start, 0), loops.min_index(end, self.cache.end)

    def read_scaled_query(self, row: Index) -> Array:
        token, head = self.spec.locate_row(self.kv_head, row)
        query = self._read_head(self.query_ref, token, head)
        return self._rotate_head(query, token) * self.spec.scale

    def write_rows(self, first: Index, end: Index) -> None:
        """Writes the present from `first` to `end`, with rows of the past or with new tokens."""
        spec, cache = self.spec, self.cache
        (past_refs, past_row), (present_refs, present_row) = cache.past, cache.present
        first_new = loops.max_index(first, cache.start)

        def copy_row(offset: Index) -> None:
            for past_ref, ref in zip(past_refs, present_refs, strict=True):
                ref[present_row + first + offset] = past_ref[past_row + first + offset]

        def append_row(offset: Index) -> None:
            token, row = first_new + offset - cache.start, present_row + first_new + offset
            key = self._read_kv_head(self.key_ref, spec.heads, token)
            keys_ref, values_ref = present_refs
            keys_ref[row] = self._rotate_head(key, token)
            values_ref[row] = self._read_kv_head(self.value_ref, spec.heads + spec.kv_heads, token)

        loops.run_loop_nest([loops.min_index(end, cache.copy_end) - first], copy_row)
        loops.run_loop_nest([end - first_new], append_row)

    def clear_unused_rows(self) -> None:
        (refs, first_row), end = self.cache.present, self.cache.end

        def clear_row(offset: Index) -> None:
            for ref in refs:
                ref[first_row + end + offset] = jnp.zeros(self.spec.head_size, np.float32)

        loops.run_loop_nest([self.cache.clear_end - end], clear_row)

    def _read_kv_head(self, ref: Ref | None, packed_offset: int, token: Index) -> Array:
        if ref is None:
            return self._read_head(self.query_ref, token, packed_offset + self.kv_head)
        return self._read_head(ref, token, self.kv_head)

    def _read_head(self, ref: Ref, token: Index, head: Index) -> Array:
        return ref[self.batch_index, token, pl.ds(head * self.spec.head_size, self.spec.head_size)]

    def _rotate_head(self, x: Array, token: Index) -> Array:
        if self.rotary_refs is None:
            return x
        cos_ref, sin_ref, positions_ref = self.rotary_refs
        position = self.cache.start + token
        if positions_ref is not None:
            position = positions_ref[self.batch_index, token]
        cos, sin = (ref[position].astype(np.float32) for ref in (cos_ref, sin_ref))
        return rotate_pairs(x, cos, sin, self.spec.is_interleaved)


def normalize_total(total: Array, weight_sum: Array) -> Array:
    """A query row that attends to no key has an output of 0."""
    return total * jnp.where(weight_sum == 0, 0, 1 / weight_sum)
