"""The internal operators that the attention fusion pass emits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.kernels.attention import attention, replace_nans
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.precision import multiply_with_precision
from jaxort.kernels.rearrange import mark_materialized
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard.normalization import apply_flattened, softmax
from jaxort.shapes import sizes


@op("DistinctHeads", domain=INTERNAL)
def distinct_heads(
    source: jax.Array, expanded: jax.Array, merged: jax.Array, q: jax.Array
) -> jax.Array:
    """Returns `merged`, or its distinct heads if `expanded` only repeats each head of `source`.

    Attention infers the repeat count from the queries `q`, so `q` must have every head.
    """
    has_all_heads = q.ndim == merged.ndim == 4 and q.shape[1] == merged.shape[1]
    if not (has_all_heads and source.ndim == expanded.ndim == 5 and source.shape[2] == 1):
        return merged
    batch, kv_heads, repeat_count, *rest = expanded.shape
    is_repeated = source.shape == (batch, kv_heads, 1, *rest)
    is_in_order = merged.shape == (batch, kv_heads * repeat_count, *rest)
    return source[:, :, 0] if is_repeated and is_in_order else merged


@op("Attention", domain=INTERNAL)
def attend(
    q: jax.Array,
    k_transposed: jax.Array,
    v: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None = None,
    substitute: jax.Array | None = None,
    *,
    axis: int,
    flattens: bool,
    grouped: bool = False,
    config: KernelConfig,
) -> jax.Array:
    """Computes `softmax(q @ k_transposed * scale + bias) @ v` for any shapes that MatMul accepts.

    `substitute` replaces the attention weights that are NaN. `flattens` selects the Softmax of
    opsets before 13. If `grouped`, the keys and the values are outputs of DistinctHeads.
    """
    scale, substitute = scale.reshape(()), None if substitute is None else substitute.reshape(())
    bias_rank = 0 if bias is None else bias.ndim
    if q.ndim == k_transposed.ndim == v.ndim == 3 and axis in (-1, 2) and bias_rank <= 3:
        # The heads have been merged into the batch, or there is only one.
        q, k, v = (x[:, None] for x in (q, k_transposed, v))
        bias = bias[:, None] if bias is not None and bias_rank == 3 else bias
        y = attend(q, k, v, scale, bias, substitute, axis=-1, flattens=False, config=config)
        return y.squeeze(1)
    distinct_kv = k_transposed, v
    if grouped:
        k_transposed, v = (expand_kv_heads(x, q) for x in distinct_kv)
    if axis in (-1, 3) and _is_supported_by_kernel(q, k_transposed, v, bias):
        if (
            sizes.get_upper_bound(q.shape[2]) == 1
            and distinct_kv[0].shape[1] == distinct_kv[1].shape[1]
        ):
            return _compute_decode_attention(
                config, q, distinct_kv[0].mT, distinct_kv[1], scale, bias, substitute
            )
        # These transposes cancel those that the model has around its attention.
        permutations = (q, (0, 2, 1, 3)), (k_transposed, (0, 3, 1, 2)), (v, (0, 2, 1, 3))
        q, k, v = (mark_materialized(config, jnp.transpose(x, perm)) for x, perm in permutations)
        return attention(config, q, k, v, scale, bias, substitute).swapaxes(1, 2)
    logits = (
        multiply_with_precision(jnp.matmul, q, k_transposed, config.precision, np.float32) * scale
    ).astype(q.dtype)
    normalize = functools.partial(apply_flattened, softmax) if flattens else softmax
    weights = normalize(logits if bias is None else logits + bias, axis=axis, config=config)
    return multiply_with_precision(
        jnp.matmul, replace_nans(weights, substitute), v, config.precision
    )


def _is_supported_by_kernel(
    q: jax.Array, k_transposed: jax.Array, v: jax.Array, bias: jax.Array | None
) -> bool:
    """Returns whether the attention kernel supports the shapes. Only `bias` may broadcast."""
    if not q.ndim == k_transposed.ndim == v.ndim == 4:
        return False
    (*batch_and_heads, query_length, head_size), key_length = q.shape, v.shape[2]
    scores_shape = (*batch_and_heads, query_length, key_length)
    shapes_match = (k_transposed.shape, v.shape[:2]) == (
        (*batch_and_heads, head_size, key_length),
        q.shape[:2],
    )
    return shapes_match and (
        bias is None or jnp.broadcast_shapes(scores_shape, bias.shape) == scores_shape
    )


def expand_kv_heads(x: jax.Array, q: jax.Array) -> jax.Array:
    """Repeats each key or value head in `x` for the heads of `q` that share it."""
    if not (x.ndim == 4 and q.ndim >= 3 and 1 < x.shape[1] < q.shape[-3]):
        return x
    batch, kv_heads, *rest = x.shape
    repeated = jnp.broadcast_to(x[:, :, None], (batch, kv_heads, q.shape[-3] // kv_heads, *rest))
    return repeated.reshape(batch, q.shape[-3], *rest)


def _compute_decode_attention(
    config: KernelConfig,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    substitute: jax.Array | None,
) -> jax.Array:
    """Computes attention for a single query position, reading the KV cache in place.

    Each KV head becomes a batch element, whose queries are the query heads that share it.
    """
    (batch, heads, *_), (_, kv_heads, key_length, _) = q.shape, k.shape
    if bias is not None:
        bias = jnp.broadcast_to(bias, (batch, heads, 1, key_length))
        bias = bias.reshape(batch * kv_heads, 1, heads // kv_heads, key_length)
    q = q.reshape(batch * kv_heads, heads // kv_heads, 1, q.shape[3])
    k, v = (x.reshape(batch * kv_heads, key_length, 1, x.shape[3]) for x in (k, v))
    return attention(config, q, k, v, scale, bias, substitute).reshape(batch, heads, 1, v.shape[3])
