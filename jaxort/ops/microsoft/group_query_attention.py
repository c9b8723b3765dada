"""GroupQueryAttention, the attention of the decoders that onnxruntime-genai exports."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.cached_attention import cached_attention
from jaxort.kernels.cached_attention.operands import AttentionSpec, Rotary
from jaxort.kernels.cached_attention.reference import append_to_cache
from jaxort.kernels.precision import BFLOAT16
from jaxort.ops.common import (
    HostArray,
    OptionalArray,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.microsoft import kv_cache
from jaxort.ops.microsoft.attention import rotate_at_positions
from jaxort.ops.microsoft.fused import microsoft
from jaxort.ops.standard.indexing import require_in_range
from jaxort.ops.standard.normalization import rms_normalization
from jaxort.ops.standard.transformers import (
    compute_attention,
    convert_mask_to_bias,
    make_window_bias,
    merge_heads,
    split_heads,
)
from jaxort.shapes import sizes


def _resolve_positions(
    positions: jax.Array, shape: tuple[int, int], total_length: sizes.Dim
) -> jax.Array:
    """Returns the rotary positions. In a first prompt, they count up from `positions[0, 0]`."""
    counted = positions[:1, :1] + jnp.arange(shape[1], dtype=positions.dtype)[None]
    if positions.shape != shape:
        return counted if shape[1] == total_length else positions
    # A comparison of sizes would add a guard, and so a second trace for the first prompt.
    return jnp.where(jnp.asarray(total_length - shape[1]) == 0, counted, positions)


def _is_supported_by_kernel(
    spec: AttentionSpec,
    qkv: Sequence[jax.Array],
    past: Sequence[jax.Array],
    rotary: Rotary | None,
) -> bool:
    """Returns whether the inputs are float32, and have exactly the shapes that `spec` implies."""
    (batch, token_count, *_), widths = qkv[0].shape, spec.get_input_widths(is_packed=len(qkv) == 1)
    expected_shapes: list[tuple[int, ...]] = [(batch, token_count, width) for width in widths]
    expected_shapes += [(batch, spec.kv_heads, past[0].shape[2], spec.head_size) for _ in past]
    arrays = [*qkv, *past]
    if rotary is not None:
        if rotary.cos.ndim != 2 or rotary.cos.shape != rotary.sin.shape:
            return False
        if rotary.positions is not None and rotary.positions.shape != (batch, token_count):
            return False
        if {rotary.cos.dtype.itemsize, rotary.sin.dtype.itemsize} - {2, 4}:
            return False
    return (
        spec.heads % spec.kv_heads == 0
        and all(x.dtype == np.float32 and not sizes.is_empty(x) for x in arrays)
        and [x.shape for x in arrays] == expected_shapes
    )


@microsoft("GroupQueryAttention", host=["total_length"], buffers=["cos", "sin"])
def group_query_attention(
    query: jax.Array,
    key: OptionalArray,
    value: OptionalArray,
    past_key: OptionalArray,
    past_value: OptionalArray,
    seqlens_k: jax.Array,
    total_length: HostArray,
    cos: jax.Array | None = None,
    sin: jax.Array | None = None,
    positions: jax.Array | None = None,
    score_bias: jax.Array | None = None,
    sinks: jax.Array | None = None,
    key_scale: jax.Array | None = None,
    value_scale: jax.Array | None = None,
    query_norm: jax.Array | None = None,
    key_norm: jax.Array | None = None,
    query_lengths: jax.Array | None = None,
    *,
    causal: bool = True,
    do_rotary: bool = False,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: bool = False,
    scale: float | None = None,
    sliding_window_cache: bool = False,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    config: KernelConfig,
    context: LoweringContext,
) -> tuple[jax.Array, ...]:
    """Each batch row has its own length, and the past may have spare capacity for new tokens."""
    # With no new keys, the queries attend to a cache that another layer has filled.
    shares_cache = key is not None and key.ndim == 3 and key.shape[1] == 0 < key.shape[2]
    if key is None or (sizes.is_empty(key) and not shares_cache):
        key = value = None
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = lax.split(packed, (num_heads, kv_num_heads, kv_num_heads), 1)
    elif value is None:
        raise ValueError("the input key requires the input value")
    else:
        q, k, v = map(split_heads, (query, key, value), (num_heads, kv_num_heads, kv_num_heads))

    batch, _, query_length, head_size = q.shape
    past_capacity = 0 if past_key is None else past_key.shape[2]
    cache_grows = past_capacity < total_length.item() and not shares_cache
    capacity = total_length.item() if cache_grows else past_capacity
    ends = seqlens_k.reshape(batch, 1, 1, 1).astype(np.int32) + 1
    starts = ends - (
        jnp.minimum(ends, query_length)
        if query_lengths is None
        else query_lengths.reshape(ends.shape)
    )
    token_positions = starts[:, 0, 0] + jnp.arange(query_length, dtype=np.int32)[None]
    window = None
    if sliding_window_cache:
        if shares_cache or qk_output:
            raise NotImplementedError("sliding_window_cache requires new keys and qk_output=0")
        # The step appends to a longer cache that starts at the oldest resident token.
        window = kv_cache.SlidingWindow.create(past_capacity, local_window_size, starts, ends)
        starts, ends = starts - window.past_offsets, ends - window.past_offsets
        capacity = past_capacity + query_length
        score_bias = None if score_bias is None else window.select_columns(score_bias, capacity)
    is_in_range = (
        (starts >= 0)
        & (starts <= past_capacity)
        & (ends <= (past_capacity if shares_cache else capacity))
    )
    context.require(
        is_in_range.all(),
        "seqlens_k does not fit a past of {} and a total length of {}",
        past_capacity,
        capacity,
    )
    rotary = None
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary requires the inputs cos and sin")
        if positions is None or positions.ndim < 2:
            positions = token_positions
            rotary = Rotary(cos, sin, None if window is None else positions)
        else:
            if query_lengths is None:
                positions = _resolve_positions(
                    positions, (batch, query_length), total_length.item()
                )
            rotary = Rotary(cos, sin, positions.astype(np.int32))
    if sinks is None and smooth_softmax == 1:
        sinks = jnp.zeros(num_heads, q.dtype)
    pasts = [None if x is None or sizes.is_empty(x) else x for x in (past_key, past_value)]
    key_format, value_format = (
        kv_cache.select_format(name, quant_type, kv_cache_bit_width, past, scales, x)
        for name, quant_type, past, scales, x in (
            ("k", k_quant_type, past_key, key_scale, k),
            ("v", v_quant_type, past_value, value_scale, v),
        )
    )

    def evict_tokens(*caches: jax.Array) -> Sequence[jax.Array]:
        return caches if window is None else list(map(window.evict_tokens, caches))

    has_extra_inputs = any(x is not None for x in (score_bias, sinks, query_norm, query_lengths))
    is_plain = causal and not (shares_cache or softcap or qk_output or has_extra_inputs)
    is_quantized = {k_quant_type, v_quant_type} != {"NONE"}
    # In bfloat16, a GPU has a faster attention than this kernel's reference implementation.
    if is_plain and not is_quantized and config.precision != BFLOAT16:
        spec = AttentionSpec.from_attributes(
            num_heads, kv_num_heads, int(head_size), scale, local_window_size, rotary_interleaved
        )
        qkv, past = ([x for x in xs if x is not None] for xs in ((query, key, value), pasts))
        if len(past) != 1 and _is_supported_by_kernel(spec, qkv, past, rotary):
            if rotary is not None and positions is not None:
                require_in_range(context, positions, rotary.cos.shape[0], allows_negative=False)
            spans = jnp.concatenate([starts, ends], 1).reshape(batch, 2)
            key_indices = jnp.arange(capacity, dtype=np.int32)
            y, *presents = cached_attention(
                config,
                query,
                key,
                value,
                tuple(past) or None,
                spans,
                key_indices,
                rotary,
                spec=spec,
            )
            return y, *evict_tokens(*presents)

    if query_norm is not None:
        if key_norm is None:
            raise ValueError("the input query_norm requires the input key_norm")
        q, _ = rms_normalization(
            q,
            query_norm[None, None, None],
            epsilon=q_norm_epsilon or qk_norm_epsilon,
            config=config,
        )
        k, _ = rms_normalization(
            k, key_norm[None, None, None], epsilon=k_norm_epsilon or qk_norm_epsilon, config=config
        )
    if rotary is not None and positions is not None:
        q = rotate_at_positions(context, q, positions, *rotary[:2], rotary_interleaved)
        if not shares_cache:
            k = rotate_at_positions(context, k, positions, *rotary[:2], rotary_interleaved)
    if shares_cache:
        if past_key is None or past_value is None:
            raise ValueError("a key of length 0 requires the inputs past_key and past_value")
        present_key, present_value = past_key, past_value
    else:
        present_key = append_to_cache(pasts[0], key_format.encode(k), starts, ends, capacity)
        present_value = append_to_cache(pasts[1], value_format.encode(v), starts, ends, capacity)
    k, v = key_format.decode(present_key), value_format.decode(present_value)

    left_window = local_window_size - 1 if local_window_size > 0 else -1
    is_valid_key = jnp.arange(capacity, dtype=np.int32)[None, None, None] < ends
    biases = [
        convert_mask_to_bias(is_valid_key),
        make_window_bias(q, k, starts, left_window, 0 if causal else -1),
    ]
    if score_bias is not None:
        biases.append(jnp.pad(score_bias, [(0, 0)] * 3 + [(0, capacity - score_bias.shape[3])]))
    y, scores = compute_attention(
        config, q, k, v, scale, biases, softcap=softcap, sinks=sinks, return_scores=bool(qk_output)
    )
    score_outputs = (
        [scores[0 if qk_output == 1 else 3][..., : total_length.item()]] if qk_output else []
    )
    return merge_heads(y), *evict_tokens(present_key, present_value), *score_outputs
