"""Linear attention and causal convolution, whose state has a fixed size."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels import linear_attention as recurrence
from jaxort.kernels.backends import KernelConfig
from jaxort.ops.common import select_option, widen_to_float32
from jaxort.ops.registry import op
from jaxort.ops.standard.activations import swish

# For each update_rule: whether it has a decay gate, and whether it applies the delta rule.
_UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@op("LinearAttention")
def linear_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    past: jax.Array | None = None,
    decay: jax.Array | None = None,
    beta: jax.Array | None = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int,
    config: KernelConfig,
) -> tuple[jax.Array, ...]:
    if select_option("update_rule", update_rule, _UPDATE_RULES) != (
        decay is not None,
        beta is not None,
    ):
        raise ValueError(f"update_rule {update_rule!r} does not match the decay and beta inputs")
    (batch, length, _), heads = query.shape, v_num_heads or kv_num_heads

    def split_heads(x: jax.Array, head_count: int, target_head_count: int) -> jax.Array:
        """Returns [time, batch, state head, repeats, head size], with `target_head_count` heads in
        total.
        """
        head_size = x.shape[2] // head_count
        x = x.astype(np.float32).reshape(batch, length, head_count, 1, head_size)
        x = jnp.broadcast_to(
            x, (batch, length, head_count, target_head_count // head_count, head_size)
        )
        return x.reshape(batch, length, heads, target_head_count // heads, head_size).swapaxes(0, 1)

    q = split_heads(query, q_num_heads, max(q_num_heads, heads))
    k, v = split_heads(key, kv_num_heads, heads), split_heads(value, heads, heads)
    gates = None if decay is None else jnp.exp(split_heads(decay, heads, heads))
    rates = None if beta is None else split_heads(beta, beta.shape[2], heads)
    state_dtype = query.dtype if past is None else past.dtype

    state_shape = batch, heads, k.shape[4], v.shape[4]
    initial_state = jnp.zeros(state_shape, np.float32) if past is None else past.astype(np.float32)
    sequences, state_history = (q, k, v, gates, rates), []
    if outputs > 2:
        state, (y, states) = recurrence.run_recurrence(initial_state, sequences, return_states=True)
        state_history = [states.swapaxes(0, 1).astype(state_dtype)]
    else:
        state, y = recurrence.compute_recurrence(config, initial_state, sequences)
    y = y.swapaxes(0, 1).reshape(batch, length, math.prod(y.shape[2:]))
    y *= scale or k.shape[4] ** -0.5
    return y.astype(query.dtype), state.astype(state_dtype), *state_history


@op("CausalConvWithState")
def causal_conv_with_state(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None = None,
    past: jax.Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[jax.Array, jax.Array]:
    (batch, channels, length), tap_count = x.shape, w.shape[2]
    state_shape = batch, channels, (tap_count - 1) * dilation
    if (
        dilation < 1
        or w.shape[:2] != (channels, 1)
        or (past is not None and past.shape != state_shape)
    ):
        raise ValueError(
            "expected a positive dilation, depthwise weights, "
            f"and a state of shape {list(state_shape)}"
        )
    padded = jnp.concatenate([jnp.zeros(state_shape, x.dtype) if past is None else past, x], 2)
    y = 0 if bias is None else widen_to_float32(bias)[None, :, None]
    for tap in range(tap_count):
        shifted = lax.slice_in_dim(padded, tap * dilation, tap * dilation + length, axis=2)
        y += widen_to_float32(shifted) * widen_to_float32(w)[None, :, :, tap]
    activations = {"none": lambda y: y, "silu": swish, "swish": swish}
    y = select_option("activation", activation, activations)(y)
    return y.astype(x.dtype), lax.slice_in_dim(padded, length, None, axis=2)
