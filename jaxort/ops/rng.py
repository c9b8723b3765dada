"""The state that the random operators sample from.

`rng_state` has four uint32 words: two key words that change with each call and differ between
nodes, the call number, and a word that distinguishes loop iterations.
"""

import secrets

import jax
import numpy as np

from jaxort.ops.common import Array, get_array_namespace

_global_seed: np.ndarray | None = None


def set_global_seed(seed: int) -> None:
    """Sets the global seed, which makes the random operators of every session deterministic."""
    global _global_seed
    _global_seed = np.random.SeedSequence(seed % 2**64).generate_state(2)


def make_rng_state(call_number: int) -> np.ndarray:
    key_words = (
        [secrets.randbits(32), secrets.randbits(32)] if _global_seed is None else _global_seed
    )
    return np.array([*key_words, call_number % 2**32, 0], np.uint32)


def convert_key_to_rng_state(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (4,), np.uint32)


def fold_in_node(rng_state: Array, salt: int) -> Array:
    """Returns the RNG state of the node that `salt` identifies."""
    return rng_state ^ np.array([salt, 0, 0, 0], np.uint32)


def fold_in_iteration(rng_state: Array, iteration: int | Array) -> Array:
    step = (get_array_namespace(rng_state, iteration).asarray(iteration) + 1).astype(np.uint32)
    last_word_mask = np.array([0, 0, 0, 1], np.uint32)
    return rng_state + last_word_mask * (rng_state * np.uint32(0x9E3779B0) + step.reshape(1))
