"""A decoder's self-attention: rotary embedding, cache update and causal attention on grouped heads.

`query`, `key` and `value` are [batch, tokens, heads * head size], or `query` holds all three and
the others are None. The past and the present are [batch, key heads, capacity, head size].

`spans` is [batch, 2], the start and end index in the cache of each row's new tokens. The present
has the past before the start, and zeros from the end on. `key_indices` is `arange(capacity)`: the
capacity may be dynamic, so it cannot be a keyword.

The results are the attention output, the present key and the present value.
"""

from jax import Array

from jaxort.kernels.cached_attention import cpu, reference
from jaxort.kernels.cached_attention.operands import Rotary
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.shapes.dynamic_padder import require_static


def _get_dynamic_sizes(
    query: Array,
    key: Array | None,
    value: Array | None,
    past: tuple[Array, Array] | None,
    spans: Array,
    key_indices: Array,
    rotary: Rotary | None,
    **_: object,
) -> tuple[int, ...]:
    require_static("head", [x.shape[-1] for x in (query, key, value) if x is not None])
    require_static("cache", [x.shape[1::2] for x in past or ()])
    require_static("rotary dimension", [x.shape[1] for x in (rotary or ())[:2]])
    return *query.shape[:2], key_indices.shape[0]


cached_attention = Kernel(
    "cached_attention",
    reference.compute_attention,
    cpu.compute_attention,
    padding=PaddingRule(_get_dynamic_sizes, allows_empty_operands=True),
)
