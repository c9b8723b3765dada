"""The quantized and sliding-window formats of GroupQueryAttention's key-value cache.

A cache is [batch, key heads, capacity, head size].
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.ops.common import select_option
from jaxort.ops.microsoft.block_quantized import unpack_codes


class CacheFormat(NamedTuple):
    """Converts keys or values to the elements of a cache, and back."""

    encode: Callable[[jax.Array], jax.Array]
    decode: Callable[[jax.Array], jax.Array]


def select_format(
    prefix: str,
    quant_type: str,
    bits: int,
    past: jax.Array | None,
    scales: jax.Array | None,
    new: jax.Array,
) -> CacheFormat:
    """Returns the format of the cache `past`, to which `new` is appended.

    `prefix` is "k" or "v". 8-bit codes are signed. 4-bit codes have a zero point of 8, and each
    byte holds two, the first in its low bits.
    """
    if quant_type == "NONE":
        if past is not None and not jnp.issubdtype(past.dtype, jnp.floating):
            raise ValueError(f"a past of type {past.dtype} requires {prefix}_quant_type")
        return CacheFormat(lambda x: x, lambda x: x)
    _, head_count, _, head_size = new.shape
    scale_shapes = {"PER_TENSOR": (1, 1, 1, 1), "PER_CHANNEL": (1, head_count, 1, head_size)}
    scale_shape = select_option(f"{prefix}_quant_type", quant_type, scale_shapes)
    dtype = select_option("kv_cache_bit_width", bits, {4: "uint8", 8: "int8"})
    if past is None or past.dtype != dtype or past.shape[3] * 8 != head_size * bits:
        raise ValueError(
            f"kv_cache_bit_width={bits} requires a past of type {dtype}, "
            f"with {head_size * bits // 8} bytes for each head"
        )
    if scales is None or scales.size != scale_shape[1] * scale_shape[3]:
        raise ValueError(f"{quant_type} requires a {prefix}_scale of shape {list(scale_shape)}")
    scale = scales.reshape(scale_shape).astype(np.float32)
    limit = 2 ** (bits - 1)

    def quantize_tokens(x: jax.Array) -> jax.Array:
        codes = jnp.rint(x * (1 / jnp.where(scale == 0, 1, scale))).clip(-limit, limit - 1)
        if bits == 4:
            pairs = (codes + limit).reshape(*x.shape[:3], head_size // 2, 2)
            codes = pairs[..., 0] + 16 * pairs[..., 1]
        return codes.astype(dtype)

    def dequantize_tokens(cache: jax.Array) -> jax.Array:
        codes = unpack_codes(cache, bits).astype(np.int8) - limit if bits == 4 else cache
        return (scale * codes.astype(np.float32)).astype(new.dtype)

    return CacheFormat(quantize_tokens, dequantize_tokens)


class SlidingWindow(NamedTuple):
    """One step on a cache that holds only the latest tokens, in order and from index 0.

    Attributes:
        capacity: The length of the past and of the present.
        past_offsets: [batch, 1, 1, 1], the position of the token at index 0 of the past.
        present_offsets: The same for the present.
    """

    capacity: int
    past_offsets: jax.Array
    present_offsets: jax.Array

    @classmethod
    def create(cls, capacity: int, window_size: int, starts: jax.Array, ends: jax.Array) -> Self:
        """Describes the step that appends the positions from `starts` to `ends`.

        A full cache evicts as many tokens at once as the window allows.
        """
        if not 0 < window_size <= capacity:
            raise ValueError(
                f"sliding_window_cache requires a local_window_size from 1 to the capacity "
                f"of the past, which is {capacity}, but it is {window_size}"
            )
        eviction_size = jnp.asarray(capacity - window_size + 1).astype(np.int32)
        past_offsets, present_offsets = (
            jnp.maximum(length - window_size, 0) // eviction_size * eviction_size
            for length in (starts, ends)
        )
        return cls(capacity, past_offsets, present_offsets)

    def select_columns(self, bias: jax.Array, count: int) -> jax.Array:
        """Returns `count` columns of an attention bias, from that of the past's first token."""
        bias = jnp.broadcast_to(bias, (self.past_offsets.shape[0], *bias.shape[1:]))
        return _slice_each_row(bias, self.past_offsets, count, 3)

    def evict_tokens(self, cache: jax.Array) -> jax.Array:
        """Returns the present, given the past with the new tokens appended."""
        return _slice_each_row(cache, self.present_offsets - self.past_offsets, self.capacity, 2)


def _slice_each_row(x: jax.Array, starts: jax.Array, length: int, axis: int) -> jax.Array:
    """Slices `axis` from a separate start for each batch row. Indices are clamped to the axis."""
    indices = starts[:, 0, 0] + jnp.arange(length, dtype=np.int32)[None]
    return jax.vmap(lambda row, i: row.take(i, axis - 1, mode="clip"))(x, indices)
