"""16-bit attention on a GPU, through cuDNN's fused kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxort.kernels.backends import Gpu, UnsupportedError
from jaxort.kernels.precision import cast_to_precision

_ABSORBING_BIAS = 2.0**30  # In float32, adding a bias of this magnitude rounds the score away.


def compute_attention(
    gpu: Gpu,
    q: Array,
    k: Array,
    v: Array,
    scale: Array,
    bias: Array | None,
    nan_value: Array | None,
) -> Array:
    dtype, head_size = cast_to_precision(q, gpu.precision).dtype, q.shape[-1]
    if not gpu.is_present or gpu.capability < (8, 0):
        raise UnsupportedError("cuDNN's attention requires a local GPU, Ampere or newer")
    if dtype.itemsize != 2 or head_size != v.shape[-1] or head_size % 8 or head_size > 128:
        raise UnsupportedError(f"cuDNN has no attention in {dtype} with head size {head_size}")
    # cuDNN requires a static scale. This multiplication fuses into the producer of `q`.
    scaled = (q.astype(scale.dtype) * scale).astype(dtype)

    def call_cudnn(queries: Array, bias: Array | None) -> Array:
        operands = queries, k.astype(dtype), v.astype(dtype), bias
        y = jax.nn.dot_product_attention(*operands, scale=1.0, implementation="cudnn")
        return y.astype(q.dtype)

    if bias is None:
        return call_cudnn(scaled, None)
    # cuDNN gets finite bias rows with a maximum of 0. Fully masked rows are handled here.
    bias = jnp.expand_dims(bias.astype(np.float32), range(4 - bias.ndim))
    row_max = bias.max(-1, keepdims=True)
    bias = jnp.where(bias == row_max, 0, bias - row_max).clip(
        max(float(jnp.finfo(dtype).min), -1e30)
    )
    bias = jnp.broadcast_to(bias, (*bias.shape[:2], q.shape[1], k.shape[1])).astype(dtype)
    row_max = row_max.swapaxes(1, 2)
    y = call_cudnn(jnp.where(abs(row_max) > _ABSORBING_BIAS, 0, scaled), bias)
    # A fully masked row has uniform weights, so `y` holds the mean of the values.
    factor = k.shape[1] * (np.nan if nan_value is None else nan_value.astype(np.float32))
    return jnp.where(jnp.isinf(row_max), (y * factor).astype(y.dtype), y)
