"""Runs each token of a mixture of experts through only the experts that it is routed to.

Each iteration of a loop multiplies one tile of rows by the weights of one expert.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.shapes import sizes

# Maps an expert's index and [rows, hidden size] to an array of the same shape and dtype.
type ExpertFunction = Callable[[jax.Array, jax.Array], jax.Array]

# The number of rows that an expert multiplies at once grows with the mean rows for each expert.
_TILE_SIZES = (1, 8, 32)
_MAX_MEAN_ROWS = (2, 16)  # For each tile size but the last.


def dispatch_tokens(
    run_expert: ExpertFunction, x: jax.Array, expert_indices: jax.Array, expert_count: int
) -> jax.Array:
    """Returns [tokens, k, hidden size], given `x` and `expert_indices` of shape [tokens, k]."""
    token_count, k = expert_indices.shape
    row_count = token_count * k
    limits = np.array(_MAX_MEAN_ROWS) * expert_count
    first, last = (int((bound > limits).sum()) for bound in sizes.get_bounds(row_count))
    branches = [
        functools.partial(_run_each_row, run_expert)
        if tile_size == 1
        else functools.partial(_run_grouped_rows, run_expert, expert_count, tile_size)
        for tile_size in _TILE_SIZES[first : last + 1]
    ]
    # The choice is made at run time, as a guard would trace a prompt and a decode step separately.
    y = lax.switch(
        (jnp.asarray(row_count) > limits[first:last]).sum(),
        branches,
        x,
        jnp.arange(row_count, dtype=np.int32) // k,
        expert_indices.reshape(row_count),
    )
    return y.reshape(token_count, k, x.shape[1])


def _run_each_row(
    run_expert: ExpertFunction, x: jax.Array, token_indices: jax.Array, expert_indices: jax.Array
) -> jax.Array:
    rows = x.at[token_indices].get(mode="clip")[:, None]
    return lax.map(lambda pair: run_expert(*pair), (expert_indices, rows))[:, 0]


def _run_grouped_rows(
    run_expert: ExpertFunction,
    expert_count: int,
    tile_size: int,
    x: jax.Array,
    token_indices: jax.Array,
    expert_indices: jax.Array,
) -> jax.Array:
    """Groups the rows by a counting sort, with each expert's rows padded to whole tiles."""
    is_routed = expert_indices[:, None] == np.arange(expert_count, dtype=np.int32)[None]
    tile_counts = (is_routed.sum(0, np.int32) + (tile_size - 1)) // tile_size
    tile_ends = jnp.cumsum(tile_counts, dtype=np.int32)
    first_slots = (tile_ends - tile_counts) * tile_size
    candidate_slots = first_slots[None] + jnp.cumsum(is_routed, 0, np.int32) - 1
    slots = jnp.where(is_routed, candidate_slots, 0).sum(1, np.int32)

    max_tile_count = expert_indices.shape[0] // tile_size + expert_count
    slot_tokens = jnp.zeros(max_tile_count * tile_size, np.int32).at[slots].set(token_indices)
    tile_indices = jnp.arange(max_tile_count, dtype=np.int32)
    tile_experts = (tile_indices[:, None] >= tile_ends[None]).sum(1, np.int32)

    def run_tile(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        expert, tokens = tile
        rows = x.at[tokens].get(mode="clip")
        return lax.cond(expert < expert_count, run_expert, lambda _, unused: unused, expert, rows)

    y = lax.map(run_tile, (tile_experts, slot_tokens.reshape(max_tile_count, tile_size)))
    return y.reshape(max_tile_count * tile_size, x.shape[1]).at[slots].get(mode="clip")
