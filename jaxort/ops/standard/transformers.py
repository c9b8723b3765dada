"""ONNX's transformer operators, and the helpers that they share with com.microsoft's."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.rotary import rotate_pairs
from jaxort.ops.common import (
    RuntimeValue,
    cast_array,
    ensure_jax_array,
    get_numpy_dtype,
    make_index_grid,
    select_option,
    widen_to_float32,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.ops.standard.attention import attend, expand_kv_heads
from jaxort.ops.standard.control_flow import Body
from jaxort.ops.standard.indexing import look_up_rows
from jaxort.ops.standard.matmul import matmul
from jaxort.shapes import sizes


def split_heads(x: jax.Array, heads: int | None) -> jax.Array:
    """Returns `x` as [batch, heads, length, head size]. An `x` of rank 4 is returned unchanged."""
    if x.ndim == 4:
        return x
    if not heads or x.ndim != 3 or x.shape[2] % heads:
        raise ValueError(
            f"the last axis of shape {list(x.shape)} cannot be split into {heads} heads"
        )
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: jax.Array) -> jax.Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def append_to_past(past: jax.Array | None, x: jax.Array) -> jax.Array:
    return x if past is None or sizes.is_empty(past) else jnp.concatenate([past, x], 2)


def convert_mask_to_bias(is_attended: jax.Array, penalty: float = -np.inf) -> jax.Array:
    return jnp.where(is_attended, np.float32(0), np.float32(penalty))


def make_window_bias(
    q: jax.Array, k: jax.Array, offset: jax.Array | sizes.Dim, before: int, after: int
) -> jax.Array | None:
    """Returns a bias that masks the keys outside each query's window, or None if it is unbounded.

    The window spans `before` and `after` keys around the query's index plus `offset`. A negative
    value means no limit.
    """
    if before < 0 and after < 0:
        return None
    _, _, query, key = make_index_grid(jnp, (1, 1, q.shape[2], k.shape[2]))
    distance = jnp.asarray(key - query) - jnp.asarray(offset)
    return convert_mask_to_bias(
        ((before < 0) | (-distance <= before)) & ((after < 0) | (distance <= after))
    )


def compute_attention(
    config: KernelConfig,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float | None,
    biases: Sequence[jax.Array | None],
    *,
    softcap: float = 0.0,
    sinks: jax.Array | None = None,
    return_scores: bool = False,
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the attention output and a list of scores. A fully masked query outputs zeros.

    With `return_scores`, the list holds the scaled, capped, biased and normalized scores. `sinks`
    holds, for each head, the score of one extra key whose value is 0.
    """
    if q.shape[1] % k.shape[1] or k.shape[1:3] != v.shape[1:3]:
        raise ValueError("K and V must match in heads and length, and their heads must divide Q's")
    scale = scale or 1 / math.sqrt(q.shape[3])
    expanded_biases = [
        widen_to_float32(bias)[(None,) * (4 - bias.ndim)] for bias in biases if bias is not None
    ]
    bias = functools.reduce(jnp.add, expanded_biases) if expanded_biases else None
    is_fully_masked = False if bias is None else (bias == -np.inf).all(3, keepdims=True)
    safe_bias = None if bias is None else jnp.where(is_fully_masked, 0, bias)
    is_kernel_supported = q.dtype == v.dtype != np.float64 and not sizes.is_empty(k)
    if is_kernel_supported and not (softcap or return_scores) and sinks is None:
        y = attend(
            q,
            k.mT,
            v,
            jnp.float32(scale),
            safe_bias,
            axis=-1,
            flattens=False,
            grouped=True,
            config=config,
        )
        return jnp.where(is_fully_masked, 0, y), []
    keys, values = (expand_kv_heads(widen_to_float32(x), q) for x in (k, v))
    scaled = matmul(widen_to_float32(q), keys.mT, config=config) * scale
    capped = softcap * jnp.tanh(scaled / softcap) if softcap else scaled
    scores = capped if safe_bias is None else capped + safe_bias.astype(capped.dtype)
    log_normalizer = jax.nn.logsumexp(scores, 3, keepdims=True)
    if sinks is not None:
        sink_scores = sinks.astype(log_normalizer.dtype).reshape(1, -1, 1, 1)
        log_normalizer = jnp.logaddexp(log_normalizer, sink_scores)
    weights = jnp.where(is_fully_masked, 0, jnp.exp(scores - log_normalizer))
    y = matmul(weights, values.astype(weights.dtype), config=config)
    intermediates = scaled, capped, jnp.where(is_fully_masked, -np.inf, scores), weights
    return y.astype(q.dtype), [each.astype(q.dtype) for each in intermediates]


@op("Attention")
def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None = None,
    past_key: jax.Array | None = None,
    past_value: jax.Array | None = None,
    lengths: jax.Array | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int,
    config: KernelConfig,
) -> tuple[jax.Array, ...]:
    q, k, v = map(split_heads, (query, key, value), (q_num_heads, kv_num_heads, kv_num_heads))
    k, v = append_to_past(past_key, k), append_to_past(past_value, v)
    offset: jax.Array | int = 0 if past_key is None else past_key.shape[2]
    biases: list[jax.Array | None] = []
    if mask is not None:
        bias = jnp.atleast_1d(
            convert_mask_to_bias(mask) if mask.dtype == bool else mask.astype(q.dtype)
        )
        padding = [(0, 0)] * (bias.ndim - 1) + [(0, k.shape[2] - bias.shape[-1])]
        biases.append(jnp.pad(bias, padding, constant_values=-np.inf))
    if lengths is not None:
        ends = lengths[:, None, None, None].astype(np.int32)
        offset = ends - q.shape[2] if past_key is None else offset
        biases.append(
            convert_mask_to_bias(jnp.arange(k.shape[2], dtype=np.int32)[None, None, None] < ends)
        )
    biases.append(
        make_window_bias(q, k, offset, left_window_size, 0 if is_causal else right_window_size)
    )
    wide_q, wide_k, wide_v = (
        cast_array(x, np.float64) if softmax_precision == 11 else x for x in (q, k, v)
    )
    y, scores = compute_attention(
        config, wide_q, wide_k, wide_v, scale, biases, softcap=softcap, return_scores=outputs > 3
    )
    score_outputs = (
        [select_option("qk_matmul_output_mode", qk_matmul_output_mode, dict(enumerate(scores)))]
        if outputs > 3
        else []
    )
    y = merge_heads(y) if query.ndim == 3 else y
    return y.astype(q.dtype), k, v, *(x.astype(q.dtype) for x in score_outputs)


@op("FlexAttention", domain="ai.onnx.preview", speculative=True)
def flex_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *captured: RuntimeValue,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int | None = None,
    config: KernelConfig,
    context: LoweringContext,
) -> jax.Array:
    def apply_modifier(body: Body | None, x: jax.Array) -> jax.Array:
        return x if body is None else ensure_jax_array(body.run(context, x, *captured)[0])

    q, k, v = map(ensure_jax_array, (q, k, v))
    keys, values = (expand_kv_heads(widen_to_float32(x), q) for x in (k, v))
    scores = matmul(widen_to_float32(q), keys.mT, config=config) * (
        scale or 1 / math.sqrt(q.shape[3])
    )
    scores = cast_array(scores, get_numpy_dtype(softmax_precision)) if softmax_precision else scores
    weights = apply_modifier(prob_mod, jax.nn.softmax(apply_modifier(score_mod, scores)))
    return matmul(weights.astype(values.dtype), values, config=config).astype(q.dtype)


def apply_rotary_embedding(
    x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool
) -> jax.Array:
    """Rotates the leading elements of each head. `cos` and `sin` are [batch, length, pairs]."""
    cos, sin = (widen_to_float32(table)[:, None] for table in (cos, sin))
    return rotate_pairs(widen_to_float32(x), cos, sin, interleaved).astype(x.dtype)


@op("RotaryEmbedding", buffers=["cos", "sin"])
def rotary_embedding(
    x: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    positions: jax.Array | None = None,
    *,
    interleaved: bool = False,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
    context: LoweringContext,
) -> jax.Array:
    heads = split_heads(x, num_heads)
    if 2 * cos.shape[-1] != (rotary_embedding_dim or heads.shape[3]):
        raise ValueError("the last axis of cos_cache must be half the rotary dimension")
    if positions is not None:
        cos = jnp.asarray(look_up_rows(cos, positions, context=context))
        sin = jnp.asarray(look_up_rows(sin, positions, context=context))
    y = apply_rotary_embedding(heads, cos, sin, interleaved)
    return merge_heads(y) if x.ndim == 3 else y
