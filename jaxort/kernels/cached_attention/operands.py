"""The operands and settings that the implementations of cached attention share."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array

from jaxort.kernels import loops
from jaxort.kernels.loops import Index


class Rotary(NamedTuple):
    """`cos` and `sin` are [positions, pairs].

    `positions` is [batch, tokens]. If it is None, a token's position is its index in the cache.
    """

    cos: Array
    sin: Array
    positions: Array | None = None


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """`window_size`, if given, is the number of keys that a query attends to, its own included."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window_size: int | None = None
    is_interleaved: bool = False

    @classmethod
    def from_attributes(
        cls,
        heads: int,
        kv_heads: int,
        head_size: int,
        scale: float | None,
        window_size: int,
        is_interleaved: bool,
    ) -> "AttentionSpec":
        """A `scale` of None or 0, and a `window_size` below 1, select the defaults."""
        return cls(
            heads,
            kv_heads,
            head_size,
            scale or 1 / math.sqrt(head_size),
            window_size if window_size > 0 else None,
            bool(is_interleaved),
        )

    def get_input_widths(self, *, is_packed: bool) -> list[int]:
        """Returns the last size of the query, the key and the value, or of their concatenation."""
        widths = [n * self.head_size for n in (self.heads, self.kv_heads, self.kv_heads)]
        return [sum(widths)] if is_packed else widths

    @property
    def group_size(self) -> int:
        return self.heads // self.kv_heads

    def locate_row(self, kv_head: Index, row: Index) -> tuple[Index, Index]:
        """Returns the token and the query head of the query row `row` of `kv_head`."""
        token, member = loops.divmod_index(row, self.group_size)
        return token, kv_head * self.group_size + member


class Schedule(NamedTuple):
    """An algorithm for the CPU.

    Attributes:
        scratch: The shapes of its float32 scratch arrays.
        run_step: Takes a `Head`, the step's index in it, and the result and scratch references.
        finish: Maps the result to the attention output.
    """

    steps_per_head: int
    result: jax.ShapeDtypeStruct
    scratch: Sequence[tuple[int, ...]]
    run_step: Callable[..., None]
    finish: Callable[[Array], Array]
