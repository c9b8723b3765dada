"""Matmuls of float32 arrays at a configured precision."""

from collections.abc import Callable
from typing import overload

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

BFLOAT16 = lax.Precision.DEFAULT


@overload
def cast_to_precision(x: Array, precision: lax.Precision) -> Array: ...
@overload
def cast_to_precision(x: np.ndarray, precision: lax.Precision) -> np.ndarray: ...
def cast_to_precision(x: Array | np.ndarray, precision: lax.Precision) -> Array | np.ndarray:
    """Casts a float32 `x` to bfloat16 if `precision` requests it.

    Without the explicit cast, a GPU uses no precision lower than TF32.
    """
    return x.astype(jnp.bfloat16) if precision == BFLOAT16 and x.dtype == np.float32 else x


def multiply_with_precision(
    matmul: Callable[..., Array],
    a: Array,
    b: Array | np.ndarray,
    precision: lax.Precision,
    dtype: DTypeLike | None = None,
) -> Array:
    """Calls `matmul(a, b)`, such as `jnp.matmul`. The result's `dtype` defaults to that of `a`."""
    operands = cast_to_precision(a, precision), cast_to_precision(b, precision)
    return matmul(*operands, precision=precision, preferred_element_type=dtype or a.dtype)
