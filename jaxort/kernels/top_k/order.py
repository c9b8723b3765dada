"""A sort order, and integer keys that encode it."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_INT32 = np.iinfo(np.int32)
_INFINITY_BITS = np.float32(np.inf).view(np.int32)
KEY_DTYPE = np.dtype(np.int64)
MAX_KEY = np.iinfo(KEY_DTYPE).max


@dataclasses.dataclass(frozen=True)
class SortOrder:
    """A stable sort order: of equal values, the one with the lower index comes first."""

    descending: bool
    nan_first: bool

    def get_last_value(self, dtype: np.dtype) -> float:
        if jnp.issubdtype(dtype, jnp.floating):
            return -np.inf if self.descending else np.inf
        return jnp.iinfo(dtype).min if self.descending else jnp.iinfo(dtype).max

    def encode_keys(self, x: Array, indices: Array) -> Array:
        """Returns int64 keys that ascend in this order, with `indices` in their low 32 bits."""
        if jnp.issubdtype(x.dtype, jnp.floating):
            bits = lax.bitcast_convert_type(x.astype(np.float32), np.int32)
            magnitude = bits & np.int32(_INT32.max)
            rank = lax.select(bits >= 0 if self.descending else bits < 0, -magnitude, magnitude)
            nan_rank = lax.full_like(rank, _INT32.min if self.nan_first else _INT32.max)
            rank = lax.select(magnitude > _INFINITY_BITS, nan_rank, rank)
        else:
            rank = ~x.astype(np.int32) if self.descending else x.astype(np.int32)
        return lax.shift_left(rank.astype(np.int64), np.int64(32)) | indices.astype(np.int64)
