"""The reference implementation of stencils, in lax."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.window import Window


def get_min_value(dtype: np.dtype) -> np.ndarray:
    return np.array(jnp.iinfo(dtype).min if dtype.kind in "iu" else -np.inf, dtype)


def apply_stencil(
    precision: lax.Precision,
    x: Array,
    w: Array | None,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    maximum: bool = False,
) -> Array:
    """Sums `(x - zero_point) * w` over each window. Without `w`, sums `x` or takes its maximum."""
    if maximum:
        maxima = window.reduce_windows(x, get_min_value(x.dtype), lax.max)
        if x.dtype.kind not in "iu":  # XLA:CPU drops NaNs in large windows.
            maxima = lax.platform_dependent(
                cpu=lambda: jnp.where(
                    window.reduce_windows(jnp.isnan(x), False, lax.bitwise_or), np.nan, maxima
                ),
                default=lambda: maxima,
            )
        return epilogue(maxima)
    if w is None:
        return epilogue(window.reduce_windows(x, 0, lax.add))
    # Shifted multiplications fuse into one loop. XLA:CPU's grouped convolution is 30 times slower.
    dtype = jnp.promote_types(x.dtype, np.float32) if zero_point is None else zero_point.dtype
    centered = x.astype(dtype) if zero_point is None else x.astype(dtype) - zero_point
    products = (
        tap_input * w[tap].astype(dtype) for tap, tap_input in window.iter_taps(centered, 0)
    )
    total = functools.reduce(operator.add, products)
    return epilogue(total.astype(x.dtype) if zero_point is None else total)
