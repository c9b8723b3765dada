"""The rotary position embedding, for use both inside and outside kernels."""

from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array


def rotate_pairs[T: (Array, np.ndarray)](x: T, cos: T, sin: T, interleaved: bool) -> T:
    """Rotates the leading `cos.shape[-1]` pairs of elements on the last axis of `x`.

    A pair is two adjacent elements if `interleaved`, and otherwise one from each half.
    """
    (*leading, head_size), pair_count = x.shape, cos.shape[-1]
    if 2 * pair_count > head_size:
        raise ValueError(
            f"the head size {head_size} is less than the rotary dimension {2 * pair_count}"
        )
    xp: ModuleType = np if isinstance(x, np.ndarray) else jnp
    axis, pair_shape = (-1, (pair_count, 2)) if interleaved else (-2, (2, pair_count))
    pairs = x[..., : 2 * pair_count].reshape(*leading, *pair_shape)
    cos, sin = xp.expand_dims(cos, axis), xp.expand_dims(sin, axis)
    y = cos * pairs + xp.concatenate([-sin, sin], axis) * xp.flip(pairs, axis)
    if 2 * pair_count == head_size:
        return y.reshape(x.shape).astype(x.dtype)
    y = y.reshape(*leading, 2 * pair_count).astype(x.dtype)
    return xp.concatenate([y, x[..., 2 * pair_count :]], x.ndim - 1)
