"""Fused dot-product attention, which does not materialize the score matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort import jax_internals
from jaxort.kernels.attention import cpu, gpu
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.precision import multiply_with_precision
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes, make_data_mask, mask_padding


def replace_nans(weights: Array, nan_value: Array | None) -> Array:
    return weights if nan_value is None else jnp.where(jnp.isnan(weights), nan_value, weights)


def _compute_reference(
    precision: lax.Precision,
    q: Array,
    k: Array,
    v: Array,
    scale: Array,
    bias: Array | None,
    nan_value: Array | None,
) -> Array:
    """`q`, `k` and `v` are [batch, length, heads, size]. `bias` is [batch, heads, query, key]."""
    scores = multiply_with_precision(
        functools.partial(jnp.einsum, "bqhd,bkhd->bhqk"), q, k, precision, np.float32
    )
    scores *= scale.astype(scores.dtype)
    weights = jax.nn.softmax(scores if bias is None else scores + bias.astype(scores.dtype))
    weights = replace_nans(weights.astype(v.dtype), nan_value)
    return multiply_with_precision(
        functools.partial(jnp.einsum, "bhqk,bkhd->bqhd"), weights, v, precision
    )


def _get_dynamic_sizes(q: Array, k: Array, v: Array, *_: object) -> tuple[int, ...]:
    require_static("head", (q.shape[2:], v.shape[2:]))
    return *q.shape[:2], k.shape[1]


def _mask_padding(
    true_sizes: DynamicSizes,
    q: Array,
    k: Array,
    v: Array,
    scale: Array,
    bias: Array | None,
    nan_value: Array | None,
) -> tuple[Array | None, ...]:
    if (key_count := true_sizes[2]) is not None:
        k, v = (mask_padding(x, (None, key_count), 0) for x in (k, v))
        is_key = make_data_mask(k.shape[1:2], [key_count])
        bias = jnp.where(is_key, jnp.zeros((), q.dtype) if bias is None else bias, -np.inf)
    return q, k, v, scale, bias, nan_value


attention = Kernel(
    "attention",
    _compute_reference,
    cpu.compute_attention,
    gpu.compute_attention,
    padding=PaddingRule(_get_dynamic_sizes, _mask_padding),
    row_arguments=(0, 1, 2, 4),
)
jax_internals.require_devices_for_lowering(attention.primitive)  # For cuDNN's attention.
