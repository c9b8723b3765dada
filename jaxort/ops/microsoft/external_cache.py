"""The internal operators that `passes/cache_externalization.py` puts in place of attention."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.cached_attention.external import CacheStatus, external_cached_attention
from jaxort.kernels.cached_attention.operands import AttentionSpec, Rotary
from jaxort.ops.common import CacheAllocator
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import INTERNAL, op
from jaxort.shapes import sizes

_MESSAGES = {
    CacheStatus.INVALID_HEAD_SIZE: "the head size of a past differs from that of its query",
    CacheStatus.INVALID_START: "seqlens_k does not fit the length of the past and the new tokens",
    CacheStatus.INVALID_POSITION: "a position is out of range of the inputs cos and sin",
}


@op("BindCaches", domain=INTERNAL, host_only=True)
def bind_caches(
    seqlens_k: np.ndarray,
    total_length: np.ndarray,
    *pasts: np.ndarray,
    kv_num_heads: int,
    caches: CacheAllocator,
) -> tuple[np.ndarray, ...]:
    """Returns each row's end index, the descriptors, and the presents, which are not yet filled."""
    ends, length = [max(n + 1, 0) for n in np.ravel(seqlens_k).tolist()], int(total_length.item())
    for past_shape in {x.shape for x in pasts}:
        if len(past_shape) != 4 or (past_shape[2] and past_shape[:2] != (len(ends), kv_num_heads)):
            raise ValueError(
                f"a past must have the shape [{len(ends)}, {kv_num_heads}, length, head size], "
                f"but has {list(past_shape)}"
            )
        if max(ends, default=0) > max(past_shape[2], length):
            raise ValueError(
                f"seqlens_k does not fit a past of {past_shape[2]} and a total length of {length}"
            )
    descriptors, presents = caches.allocate_presents(
        pasts, (len(ends), kv_num_heads), length, set(ends) == {length}
    )
    return np.array(ends, np.int32), descriptors, *presents


@op("ExternalCacheAttention", domain=INTERNAL)
def attend_with_external_cache(
    query: jax.Array,
    key: jax.Array | None,
    value: jax.Array | None,
    ends: jax.Array,
    descriptors: jax.Array,
    status: jax.Array | None,
    cos: jax.Array | None = None,
    sin: jax.Array | None = None,
    *,
    layer: int,
    kv_num_heads: int,
    num_heads: int,
    local_window_size: int = -1,
    rotary_interleaved: bool = False,
    scale: float | None = None,
    config: KernelConfig,
    context: LoweringContext,
) -> Sequence[jax.Array]:
    """Returns the output, and the status for the next layer. The last layer checks that."""
    if key is None or (sizes.is_empty(key) and not sizes.is_empty(query)):
        key = value = None
    head_size = int(query.shape[-1]) // (num_heads + 2 * kv_num_heads if key is None else num_heads)
    spec = AttentionSpec.from_attributes(
        num_heads, kv_num_heads, head_size, scale, local_window_size, rotary_interleaved
    )
    qkv, widths = (
        [x for x in (query, key, value) if x is not None],
        spec.get_input_widths(is_packed=key is None),
    )
    expected = [(ends.shape[0], *query.shape[1:2], width) for width in widths]
    if [x.shape for x in qkv] != expected or any(x.dtype != np.float32 for x in qkv):
        raise ValueError(f"the query, key and value must be float32 of the shapes {expected}")
    rotary = None
    if cos is not None and sin is not None:
        if cos.ndim != 2 or cos.shape != sin.shape:
            raise ValueError("the inputs cos and sin must be matrices of the same shape")
        rotary = Rotary(cos, sin)
    descriptor = lax.index_in_dim(descriptors, layer, keepdims=False)
    status = jnp.zeros(1, np.int32) if status is None else status
    y, status = external_cached_attention(
        config, query, key, value, descriptor, ends, status, rotary, spec=spec
    )
    if layer == len(descriptors) - 1:
        for flag, message in _MESSAGES.items():
            context.require(status[0] & flag.value == 0, message)
    return y, status
