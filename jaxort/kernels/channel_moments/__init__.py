"""The mean and variance over the spatial axes of [batch, *spatial, channels]."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxort.kernels.channel_moments import cpu
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.shapes.padding import DynamicSizes, mask_padding


def _compute_reference(
    precision: lax.Precision, x: Array, true_sizes: DynamicSizes = ()
) -> tuple[Array, Array]:
    axes = tuple(range(1, x.ndim - 1))
    sizes: Any = true_sizes or [None] * x.ndim
    count = math.prod(x.shape[i] if sizes[i] is None else sizes[i] for i in axes)

    def compute_mean(y: Array) -> Array:
        return (mask_padding(y, true_sizes, 0).sum(axes, keepdims=True) / count).astype(x.dtype)

    return (mean := compute_mean(x)), compute_mean(jnp.square(x - mean))


def _get_dynamic_sizes(x: Array) -> tuple[int, ...]:
    return x.shape[:-1]


_PADDING = PaddingRule(_get_dynamic_sizes, lambda true_sizes, x: (x, true_sizes))
channel_moments = Kernel(
    "channel_moments", _compute_reference, cpu.compute_moments, padding=_PADDING
)
