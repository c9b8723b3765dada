"""Interpolation at arbitrary positions: each is a weighted sum of a few pixels of an image."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxort.kernels.interpolate import cpu
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.shapes.dynamic_padder import require_static


def iter_weighted_pixels(
    image: Array, indices: Sequence[Array], weights: Sequence[Array]
) -> Iterator[Array]:
    """Yields a term for each combination of one tap on each axis of a channels-last `image`.

    Args:
        image: Its last axis holds the channels, and has no taps.
        indices: For each other axis, int32 `[tap, *positions]`. An index of -1 reads zeros.
        weights: Of the same shapes, for as many of the last of those axes as are interpolated.
    """
    axis_indices, axis_weights = list(map(jnp.unstack, indices)), list(map(jnp.unstack, weights))
    for taps in itertools.product(*(range(len(x)) for x in axis_indices)):
        index = [x[tap] for x, tap in zip(axis_indices, taps, strict=True)]
        pixels = image.at[*index].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        factors = (x[tap] for x, tap in zip(axis_weights, taps[-len(weights) :], strict=True))
        yield pixels * functools.reduce(jnp.multiply, factors)[..., None].astype(image.dtype)


def _compute_reference(
    precision: lax.Precision, image: Array, indices: Sequence[Array], weights: Sequence[Array]
) -> Array:
    return functools.reduce(jnp.add, iter_weighted_pixels(image, indices, weights))


def _get_dynamic_sizes(image: Array, indices: Sequence[Array], _: object) -> tuple[int, ...]:
    require_static("count of channels", image.shape[-1:])
    return indices[0].shape[1:]  # No valid position has a tap in the image's padding.


interpolate = Kernel(
    "interpolate", _compute_reference, cpu.interpolate, padding=PaddingRule(_get_dynamic_sizes)
)
