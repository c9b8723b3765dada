"""The attention and rotary embedding operators of com.microsoft."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels.backends import KernelConfig
from jaxort.ops.common import (
    GraphBuilder,
    HostArray,
    Value,
    ensure_jax_array,
    make_index_grid,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.microsoft.fused import emit_sum, microsoft
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard.indexing import look_up_rows, require_in_range
from jaxort.ops.standard.transformers import (
    append_to_past,
    apply_rotary_embedding,
    compute_attention,
    convert_mask_to_bias,
    make_window_bias,
    merge_heads,
    split_heads,
)
from jaxort.shapes import sizes

_ROTARY_BASE = 10000.0

# Slices the columns of the query, the key or the value from a parameter. None stays None.
type _ColumnSlicer = Callable[[Value | None], Value | None]


def _compute_padding_bias(
    mask: jax.Array, q: jax.Array, k: jax.Array, mask_value: float
) -> jax.Array:
    """Converts a key padding mask to an attention bias that is `mask_value` at masked keys.

    A `mask` of rank 1 has each row's end index, optionally followed by each row's start index. One
    of higher rank is positive at the valid keys.
    """
    (batch, _, query_length, _), key_length = q.shape, k.shape[2]
    if mask.ndim == 4:
        return convert_mask_to_bias(
            mask[:, :, key_length - query_length : key_length, :key_length] > 0, mask_value
        )
    if mask.ndim > 1:
        return convert_mask_to_bias(jnp.expand_dims(mask > 0, range(1, 5 - mask.ndim)), mask_value)
    key_indices, bounds = (
        jnp.arange(key_length, dtype=np.int32)[None, None, None],
        mask[:, None, None, None],
    )
    starts = bounds[batch:] if mask.shape[0] == 2 * batch else 0
    return convert_mask_to_bias(
        (key_indices < bounds[:batch]) & (key_indices >= starts), mask_value
    )


def _read_shared_buffer(
    context: LoweringContext, buffer: jax.Array, length: int, beam_indices: jax.Array | None
) -> jax.Array:
    """Returns the first `length` tokens of `buffer`.

    `beam_indices` is [batch, beams, capacity], and selects the beam that holds each token.
    """
    past = buffer[:, :, :length]
    if beam_indices is None:
        return past
    row_count, _, capacity, _ = buffer.shape
    if beam_indices.ndim != 3 or (math.prod(beam_indices.shape[:2]), beam_indices.shape[2]) != (
        row_count,
        capacity,
    ):
        raise ValueError(
            f"cache_indirection of shape {list(beam_indices.shape)} does not match "
            f"{row_count} rows of capacity {capacity}"
        )
    if sizes.is_empty(past):
        return past
    beam_count, beam_indices = beam_indices.shape[1], beam_indices[:, :, :length]
    require_in_range(context, beam_indices, beam_count, allows_negative=False)
    batch_indices, _, token_indices = make_index_grid(jnp, beam_indices.shape)
    rows = (batch_indices * beam_count + beam_indices).reshape(row_count, length)
    return past.at[rows, :, token_indices[0]].get(mode="clip").swapaxes(1, 2)


def _write_shared_buffer(buffer: jax.Array, new: jax.Array, start: int) -> jax.Array:
    if start < 0 or start + new.shape[2] > buffer.shape[2]:
        raise ValueError(
            f"past_sequence_length {start} and {new.shape[2]} new tokens do not fit "
            f"a past of capacity {buffer.shape[2]}"
        )
    return lax.dynamic_update_slice_in_dim(buffer, new, jnp.asarray(start), 2)


@microsoft("MultiHeadAttention", host=["past_length"])
def multi_head_attention(
    query: jax.Array,
    key: jax.Array | None = None,
    value: jax.Array | None = None,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    score_bias: jax.Array | None = None,
    past_key: jax.Array | None = None,
    past_value: jax.Array | None = None,
    past_length: HostArray | None = None,
    cache_indirection: jax.Array | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float | None = None,
    unidirectional: bool = False,
    outputs: int,
    config: KernelConfig,
    context: LoweringContext,
) -> tuple[jax.Array, ...]:
    """With `past_length`, the past and the present are buffers of the same capacity."""
    # In cross-attention, a key and a value of rank 4 already include their bias.
    is_projected = key is not None and key.ndim == 4
    inputs = [x for x in (query, key, value) if x is not None]
    parts = [
        jnp.unstack(x.transpose(3, 0, 2, 1, 4)) if x.ndim == 5 else [split_heads(x, num_heads)]
        for x in inputs
    ]
    q, k, v = itertools.chain(*parts)
    if bias is not None:
        projection_biases = [
            b.reshape(1, num_heads, 1, -1)
            for b in jnp.split(bias, [num_heads * q.shape[3] * i for i in (1, 2)])
        ]
        q, k, v = (
            (q + projection_biases[0], k, v)
            if is_projected
            else map(jnp.add, (q, k, v), projection_biases)
        )
    buffers = []
    if past_length is not None and past_key is not None and past_value is not None:
        length = past_length.item()
        buffers = [_write_shared_buffer(*pair, length) for pair in ((past_key, k), (past_value, v))]
        past_key, past_value = (
            _read_shared_buffer(context, x, length, cache_indirection)
            for x in (past_key, past_value)
        )
    elif cache_indirection is not None and past_key is not None:
        raise ValueError("the input cache_indirection requires the input past_sequence_length")
    k, v = append_to_past(past_key, k), append_to_past(past_value, v)
    biases = [
        score_bias,
        None if mask is None else _compute_padding_bias(mask, q, k, mask_filter_value),
    ]
    if unidirectional:
        causal_bias = make_window_bias(q, k, 0 if past_key is None else past_key.shape[2], -1, 0)
        assert causal_bias is not None
        # As in onnxruntime, the last query attends to every key, even if keys outnumber queries.
        is_last_query = make_index_grid(jnp, q.shape)[2] == jnp.zeros((), np.int32) + (
            q.shape[2] - 1
        )
        biases.append(jnp.where(is_last_query, 0, causal_bias))
    y, scores = compute_attention(config, q, k, v, scale, biases, return_scores=outputs > 3)
    return merge_heads(y), *(buffers or (k, v)), *scores[2:3]


@microsoft("DecoderMaskedMultiHeadAttention", host=["past_length"])
def decoder_masked_multi_head_attention(
    query: jax.Array,
    key: jax.Array | None = None,
    value: jax.Array | None = None,
    mask: jax.Array | None = None,
    score_bias: jax.Array | None = None,
    past_key: jax.Array | None = None,
    past_value: jax.Array | None = None,
    past_length: HostArray | None = None,
    beam_width: jax.Array | None = None,
    cache_indirection: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    output_qk: bool = False,
    past_present_share_buffer: bool = False,
    scale: float | None = None,
    outputs: int,
    config: KernelConfig,
    context: LoweringContext,
) -> tuple[jax.Array, ...]:
    """The key buffer has the layout of onnxruntime's CPU provider, which does not reorder it."""
    if past_key is not None and (past_length is None or not past_present_share_buffer):
        raise ValueError("past_key requires past_present_share_buffer and past_sequence_length")
    if key is None:
        query, key, value = jnp.split(query, 3, -1)
    return multi_head_attention(
        query,
        key,
        value,
        bias,
        mask,
        score_bias,
        past_key,
        past_value,
        past_length,
        cache_indirection,
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        outputs=outputs,
        config=config,
        context=context,
    )


@op("SinusoidalRotaryEmbedding", domain=INTERNAL)
def rotate_by_token_index(
    x: jax.Array,
    past: jax.Array | None = None,
    past_length: jax.Array | None = None,
    *,
    num_heads: int,
    rotary_size: int,
) -> jax.Array:
    """Applies GPT-NeoX's rotary embedding. The positions continue from the length of the past."""
    heads = split_heads(x, num_heads)
    rotary_size = rotary_size or int(heads.shape[3])
    frequencies = np.float32(_ROTARY_BASE ** (-np.arange(0, rotary_size, 2) / rotary_size))
    start = (
        (0 if past is None else past.shape[2]) if past_length is None else past_length.reshape(())
    )
    positions = jnp.arange(x.shape[1], dtype=np.int32) + jnp.asarray(start)
    angles = positions.astype(np.float32)[None, :, None] * frequencies[None, None]
    return merge_heads(apply_rotary_embedding(heads, jnp.cos(angles), jnp.sin(angles), False))


def _emit_projected_attention(
    builder: GraphBuilder,
    project: Callable[[_ColumnSlicer], Value],
    hidden_sizes: Sequence[int],
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    rotary_size: int | None = None,
    **attributes: float | None,
) -> tuple[Value, Value]:
    """Emits the query, key and value projections, and a MultiHeadAttention node over them.

    `project(slice_columns)` emits one projection, from the columns that `slice_columns` selects.
    A `rotary_size` of 0 rotates whole heads, and None disables the rotary embedding.
    """

    def slice_columns(start: int, stop: int, x: Value | None) -> Value | None:
        return x and builder.Slice(x, [start], [stop], [-1])

    column_ranges = itertools.pairwise(itertools.accumulate(hidden_sizes, initial=0))
    qkv = [project(functools.partial(slice_columns, start, stop)) for start, stop in column_ranges]
    caches = [past and builder.Gather(past, i) for i in range(2)]
    if rotary_size is not None:
        qkv[:2] = (
            builder.SinusoidalRotaryEmbedding(
                x, caches[0], past_length, num_heads=num_heads, rotary_size=rotary_size
            )
            for x in qkv[:2]
        )
    y, *present = builder.MultiHeadAttention(
        *qkv, None, mask, bias, *caches, past_length, outputs=3, num_heads=num_heads, **attributes
    )
    return y, builder.Concat(*(builder.Unsqueeze(x, [0]) for x in present), axis=0)


def _get_default_hidden_sizes(weights: Value) -> list[int]:
    """Returns equal hidden sizes for the query, the key and the value."""
    if weights.shape is None or not isinstance(weights.shape[-1], int):
        raise NotImplementedError("the last dimension of the weights must be static")
    return [weights.shape[-1] // 3] * 3


@microsoft("Attention")
def attention(
    x: Value,
    w: Value,
    b: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: bool = False,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float | None = None,
    unidirectional: int = 0,
    builder: GraphBuilder,
) -> tuple[Value, Value]:
    if past_present_share_buffer and past is not None and past_length is None:
        raise ValueError("past_present_share_buffer requires the input past_sequence_length")
    return _emit_projected_attention(
        builder,
        lambda slice_columns: emit_sum(
            builder, builder.MatMul(x, slice_columns(w)), slice_columns(b)
        ),
        qkv_hidden_sizes or _get_default_hidden_sizes(w),
        mask,
        past,
        score_bias,
        past_length if past_present_share_buffer else None,
        rotary_size=rotary_embedding_dim if do_rotary else None,
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )


@microsoft("QAttention")
def quantized_attention(
    x: Value,
    w: Value,
    b: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    past_present_share_buffer: bool = False,
    scale: float | None = None,
    unidirectional: int = 0,
    builder: GraphBuilder,
) -> tuple[Value, Value]:
    if do_rotary or past_present_share_buffer:
        raise NotImplementedError("do_rotary and past_present_share_buffer are not supported")

    def emit_projection(slice_columns: _ColumnSlicer) -> Value:
        w_parameters = [
            p and (p if p.shape is not None and p.shape.numpy() in ((), (1,)) else slice_columns(p))
            for p in (w_scale, w_zero_point)
        ]
        return builder.MatMulIntegerToFloat(
            x,
            slice_columns(w),
            x_scale,
            w_parameters[0],
            x_zero_point,
            w_parameters[1],
            slice_columns(b),
        )

    return _emit_projected_attention(
        builder,
        emit_projection,
        _get_default_hidden_sizes(w),
        mask,
        past,
        None,
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )


def rotate_at_positions(
    context: LoweringContext,
    x: jax.Array,
    positions: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    interleaved: bool,
) -> jax.Array:
    return apply_rotary_embedding(
        x,
        ensure_jax_array(look_up_rows(cos, positions, context=context)),
        ensure_jax_array(look_up_rows(sin, positions, context=context)),
        interleaved,
    )


@microsoft("RotaryEmbedding", buffers=["cos", "sin"])
def rotary_embedding(
    x: jax.Array,
    positions: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    *,
    interleaved: bool = False,
    is_packed_batching: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    context: LoweringContext,
) -> jax.Array:
    """If `positions` has one element, it is the position of the first token."""
    heads = split_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[1]))
    if positions.ndim < 2:
        positions = (
            positions.reshape(1, 1) + jnp.arange(heads.shape[2], dtype=positions.dtype)[None]
        )
    pair_count = (rotary_embedding_dim or heads.shape[3]) // 2
    y = rotate_at_positions(
        context, heads, positions, cos[:, :pair_count], sin[:, :pair_count], interleaved
    )
    return merge_heads(y) if x.ndim == 3 else y
