"""Correctly rounded division, which quantization and `floor(a / b)` depend on."""

from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels.epilogue import KernelKind
from jaxort.ops.common import Array, get_array_namespace


@overload
def true_divide(
    x: jax.Array, y: Array | float, enclosing_kernel: KernelKind | None = None
) -> jax.Array: ...
@overload
def true_divide(
    x: np.ndarray, y: Array | float, enclosing_kernel: KernelKind | None = None
) -> Array: ...
def true_divide(x: Array, y: Array | float, enclosing_kernel: KernelKind | None = None) -> Array:
    if get_array_namespace(x, y) is np:
        return x / y
    is_float32 = jnp.result_type(x, y) == np.float32
    if is_float32 and enclosing_kernel == "mosaic_gpu":
        return _divide_and_refine(x, y)
    if enclosing_kernel or not is_float32:
        return _divide_without_reciprocal(x, y)
    return lax.platform_dependent(x, y, cuda=_divide_and_refine, default=_divide_without_reciprocal)


def _divide_without_reciprocal(x: Array, y: Array | float) -> Array:
    """Divides so that XLA cannot replace a broadcast `y` with its reciprocal."""
    return x / jnp.where(x == x, y, x)


def _divide_and_refine(x: Array, y: Array | float) -> jax.Array:
    """Divides, and corrects the quotient, whose last two bits may be wrong on a GPU.

    A fused multiply-add computes the remainder exactly.
    """
    quotient = x / y
    correction = (x - quotient * y) / y
    return jnp.where(jnp.abs(correction) < jnp.abs(quotient), quotient + correction, quotient)
