"""Cached attention in lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels.cached_attention.operands import AttentionSpec, Rotary
from jaxort.kernels.precision import multiply_with_precision
from jaxort.kernels.rotary import rotate_pairs
from jaxort.shapes import sizes


def append_to_cache(
    past: Array | None, new: Array, starts: Array, ends: Array, capacity: int
) -> Array:
    """Returns a cache with `new` between each row's start and end, and zeros after.

    `starts` and `ends` are [batch, 1, 1, 1].
    """
    indices = jnp.arange(capacity, dtype=np.int32)[None, None, :, None]
    if sizes.get_upper_bound(new.shape[2]) > 1:
        token_indices = (indices - starts)[:, 0, :, 0].clip(0)
        new = jax.vmap(lambda x, i: x.at[:, i].get(mode="clip"))(new, token_indices)
    present = jnp.where(indices < ends, new, 0)
    if past is None:
        return present
    padding = [(0, 0, 0), (0, 0, 0), (0, capacity - past.shape[2], 0), (0, 0, 0)]
    return jnp.where(indices < starts, lax.pad(past, past.dtype.type(0), padding), present)


def compute_attention(
    precision: lax.Precision,
    query: Array,
    key: Array | None,
    value: Array | None,
    past: tuple[Array, Array] | None,
    spans: Array,
    key_indices: Array,
    rotary: Rotary | None,
    *,
    spec: AttentionSpec,
) -> tuple[Array, Array, Array]:
    (batch, token_count, _), (capacity,) = query.shape, key_indices.shape
    head_counts = spec.heads, spec.kv_heads, spec.kv_heads

    def split_heads(x: Array, head_count: int) -> Array:
        return x.reshape(batch, token_count, head_count, spec.head_size).swapaxes(1, 2)

    if key is None or value is None:
        q, k, v = lax.split(split_heads(query, sum(head_counts)), head_counts, 1)
    else:
        q, k, v = map(split_heads, (query, key, value), head_counts)
    starts, ends = spans[:, :1], spans[:, 1:]
    query_indices = starts + jnp.arange(token_count, dtype=np.int32)[None]
    if rotary is not None:
        positions = query_indices if rotary.positions is None else rotary.positions
        cos, sin = (table.at[positions].get(mode="clip")[:, None] for table in rotary[:2])
        q, k = (rotate_pairs(x, cos, sin, spec.is_interleaved) for x in (q, k))
    # The past may name its sizes by other symbols, which `einsum` cannot equate.
    present_shape = batch, spec.kv_heads, capacity, spec.head_size
    k, v = (
        append_to_cache(x, new, starts[..., None, None], ends[..., None, None], capacity).reshape(
            present_shape
        )
        for x, new in zip(past or (None, None), (k, v), strict=True)
    )

    distances = query_indices[:, :, None] - key_indices[None, None]
    is_attended = (distances >= 0) & (key_indices[None, None] < ends[..., None])
    if spec.window_size is not None:
        is_attended &= distances < spec.window_size
    is_attended = is_attended[:, None, None]
    q = q.reshape(batch, spec.kv_heads, spec.group_size, token_count, spec.head_size)
    scores = multiply_with_precision(
        functools.partial(jnp.einsum, "bhgqd,bhkd->bhgqk"), q * spec.scale, k, precision
    )
    weights = jax.nn.softmax(scores, where=is_attended)  # A fully masked row has weights of 0.
    y = multiply_with_precision(
        functools.partial(jnp.einsum, "bhgqk,bhkd->bqhgd"), weights, v, precision
    )
    return y.reshape(batch, token_count, spec.heads * spec.head_size), k, v
