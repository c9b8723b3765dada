"""Activation functions."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.ops.common import cast_array, is_float, select_option, widen_to_float32
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op

_register_activation = functools.partial(op, elementwise=True)


@_register_activation("Relu")
def relu(x: jax.Array, *, context: LoweringContext) -> jax.Array:
    return jnp.maximum(x, 0) if context.enclosing_kernel else jax.nn.relu(x)


@_register_activation("LeakyRelu")
def leaky_relu(x: jax.Array, *, alpha: float = 0.01) -> jax.Array:
    return jnp.where(x < 0, alpha * x, x)


@_register_activation("Sigmoid")
def sigmoid(x: jax.Array) -> jax.Array:
    return lax.logistic(x)


@_register_activation("Softplus")
def softplus(x: jax.Array) -> jax.Array:
    return jnp.logaddexp(x, 0)


@_register_activation("HardSigmoid")
def hard_sigmoid(x: jax.Array, *, alpha: float = 0.2, beta: float = 0.5) -> jax.Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@_register_activation("HardSwish")
def hard_swish(x: jax.Array) -> jax.Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@_register_activation("Erf")
def erf(x: jax.Array) -> jax.Array:
    return lax.erf(x) if is_float(x.dtype) else lax.erf(x.astype(np.float32)).astype(x.dtype)


@_register_activation("Gelu")
def gelu(x: jax.Array, *, approximate: str = "none") -> jax.Array:
    wide = widen_to_float32(x)
    if select_option("approximate", approximate, {"none": False, "tanh": True}):
        # 1 + tanh(u) equals 2 * logistic(2u), which has no catastrophic cancellation.
        gate = lax.logistic(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide * wide * wide))
        return (wide * gate).astype(x.dtype)
    return (0.5 * wide * (1 + lax.erf(wide * math.sqrt(0.5)))).astype(x.dtype)


@_register_activation("Swish")
def swish(x: jax.Array, *, alpha: float = 1.0) -> jax.Array:
    return (widen_to_float32(x) * lax.logistic(alpha * widen_to_float32(x))).astype(x.dtype)


@_register_activation("GeGLU")
def geglu(a: jax.Array, b: jax.Array, *, approximate: str = "none") -> jax.Array:
    return (gelu(widen_to_float32(a), approximate=approximate) * widen_to_float32(b)).astype(
        a.dtype
    )


@_register_activation("SwiGLU")
def swiglu(a: jax.Array, b: jax.Array, *, alpha: float = 1.0) -> jax.Array:
    return (swish(widen_to_float32(a), alpha=alpha) * widen_to_float32(b)).astype(a.dtype)


@_register_activation("Mish")
def mish(x: jax.Array) -> jax.Array:
    return (widen_to_float32(x) * jnp.tanh(softplus(widen_to_float32(x)))).astype(x.dtype)


@_register_activation("PRelu", since=7)
def prelu(x: jax.Array, slope: jax.Array) -> jax.Array:
    return jnp.where(x < 0, slope * x, x)


@_register_activation("Elu")
def elu(x: jax.Array, *, alpha: float = 1.0) -> jax.Array:
    return jnp.where(x < 0, alpha * jnp.expm1(jnp.minimum(widen_to_float32(x), 0)), x).astype(
        x.dtype
    )


@_register_activation("Selu", since=6)
def selu(x: jax.Array, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> jax.Array:
    return (gamma * elu(widen_to_float32(x), alpha=alpha)).astype(x.dtype)


@_register_activation("Celu")
def celu(x: jax.Array, *, alpha: float = 1.0) -> jax.Array:
    return jnp.where(
        x < 0, alpha * jnp.expm1(jnp.minimum(widen_to_float32(x), 0) / alpha), x
    ).astype(x.dtype)


@_register_activation("Softsign")
def softsign(x: jax.Array) -> jax.Array:
    return x / (1 + abs(x))


@_register_activation("ThresholdedRelu")
def thresholded_relu(x: jax.Array, *, alpha: float = 1.0) -> jax.Array:
    return jnp.where(widen_to_float32(x) > alpha, x, 0)


@_register_activation("Shrink")
def shrink(x: jax.Array, *, bias: float = 0.0, lambd: float = 0.5) -> jax.Array:
    wide = widen_to_float32(x) if is_float(x.dtype) else cast_array(x, np.float64)
    return jnp.where(abs(wide) > lambd, wide - jnp.sign(wide) * bias, 0).astype(x.dtype)
