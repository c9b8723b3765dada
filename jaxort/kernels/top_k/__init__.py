"""The first `k` elements along an axis in sorted order, and their indices: TopK, ArgMax, ArgMin."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.top_k import cpu
from jaxort.kernels.top_k.order import SortOrder
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes, mask_padding


def _compute_reference(
    precision: lax.Precision, x: Array, *, axis: int, k: int, order: SortOrder
) -> tuple[Array, Array]:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if k == 1 and (order.nan_first or not is_float):
        find_index = lax.argmax if order.descending else lax.argmin
        indices = jnp.expand_dims(find_index(x, axis, np.int32), axis)
    elif is_float:  # XLA orders NaNs and zeros by their signs.
        keys = x.astype(jnp.promote_types(x.dtype, np.float32))
        keys = jnp.where(keys == 0, 0, keys if order.descending else -keys)
        keys = jnp.where(jnp.isnan(keys), np.nan if order.nan_first else -np.inf, keys)
        _, indices = lax.top_k(keys, k, axis=axis)
    else:
        _, indices = lax.top_k(x if order.descending else ~x, k, axis=axis)
    return jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds"), indices


def _get_dynamic_sizes(x: Array, *, axis: int, k: int, order: SortOrder) -> tuple[int]:
    require_static("count", [k])
    return (x.shape[axis],)


def _mask_padding(
    true_sizes: DynamicSizes, x: Array, *, axis: int, k: int, order: SortOrder
) -> tuple[Array]:
    """Fills the padding with the value that sorts last. Its higher indices lose any tie."""
    return (mask_padding(x, [None] * axis + list(true_sizes), order.get_last_value(x.dtype)),)


select_top_k = Kernel(
    "ranking",
    _compute_reference,
    cpu.select_top_k,
    padding=PaddingRule(_get_dynamic_sizes, _mask_padding),
)
