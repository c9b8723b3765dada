"""The internal operators that `passes/past_externalization.py` emits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.concatenate.external import concatenate_past
from jaxort.ops.common import CacheAllocator
from jaxort.ops.registry import INTERNAL, op
from jaxort.shapes import sizes


@op("BindPasts", domain=INTERNAL, host_only=True)
def bind_pasts(*pasts: np.ndarray, caches: CacheAllocator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the descriptors, and an empty array that gives the program the pasts' sizes."""
    if len(shapes := {x.shape for x in pasts}) > 1:
        raise ValueError(f"pasts that the model declares alike have the shapes {sorted(shapes)}")
    return caches.describe_pasts(pasts), np.empty((*pasts[0].shape[:3], 0), np.float32)


@op("PastPlaceholder", domain=INTERNAL)
def make_past_placeholder(proxy: jax.Array, *, head_size: int) -> jax.Array:
    """Returns an array of a past's shape, for the nodes that read only that."""
    return jnp.zeros((*proxy.shape[:3], head_size), np.float32)


@op("ConcatPast", domain=INTERNAL)
def concat_past(
    descriptors: jax.Array,
    placeholder: jax.Array,
    new: jax.Array | None = None,
    *,
    index: int,
    config: KernelConfig,
) -> jax.Array:
    """Returns past number `index`, followed by the rows `new` if there are any."""
    batch, heads, length, head_size = placeholder.shape
    if sizes.is_empty(placeholder):
        return placeholder if new is None else lax.concatenate([placeholder, new], 2)
    if new is not None:
        if new.ndim != 4 or (*new.shape[:2], new.shape[3]) != (batch, heads, head_size):
            raise ValueError("the inputs may differ in size only on the axis of concatenation")
        length += new.shape[2]
    if new is None or sizes.is_empty(new):
        new = jnp.zeros((batch, heads, 1, head_size), np.float32)
    descriptor = lax.index_in_dim(descriptors, index, keepdims=False)
    return concatenate_past(config, descriptor, new, jnp.arange(length, dtype=np.int32))


@op("NewRows", domain=INTERNAL)
def get_new_rows(present: jax.Array, placeholder: jax.Array) -> jax.Array:
    return lax.slice(present, (0, 0, placeholder.shape[2], 0), present.shape)


@op("AppendRows", domain=INTERNAL, host_only=True)
def append_rows(
    rows: np.ndarray, *pasts: np.ndarray, caches: CacheAllocator
) -> tuple[np.ndarray, ...]:
    """Returns the presents. `rows` has the new rows of all of them, concatenated on axis 1."""
    batch, heads, _, head_size = pasts[0].shape
    stacked = rows.reshape(batch, len(pasts), heads, rows.shape[2], head_size).swapaxes(0, 1)
    return tuple(caches.append_rows(pasts, stacked))
