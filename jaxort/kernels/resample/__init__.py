"""Resampling along one axis: each output position is a weighted sum of a few input positions."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.resample import cpu
from jaxort.shapes.dynamic_padder import require_static


def _compute_reference(
    precision: lax.Precision, x: Array, taps: Array, weights: Array, *, axis: int
) -> Array:
    """`taps`, which are in-bounds input indices, and `weights` are [tap, output position]."""
    other_axes = [i for i in range(x.ndim) if i != axis]
    terms = (
        jnp.take(x, tap, axis, mode="clip") * jnp.expand_dims(weight, other_axes)
        for tap, weight in zip(jnp.unstack(taps), jnp.unstack(weights), strict=True)
    )
    return functools.reduce(jnp.add, terms)


def _get_dynamic_sizes(x: Array, taps: Array, weights: Array, *, axis: int) -> tuple[int, ...]:
    require_static("count of taps", taps.shape[:1])
    # No valid output position has a tap in the padding, so that needs no mask.
    return *x.shape[:axis], taps.shape[1], *x.shape[axis + 1 :]


resample = Kernel(
    "resample", _compute_reference, cpu.resample_axis, padding=PaddingRule(_get_dynamic_sizes)
)
