"""Concatenation. XLA:CPU copies element by element, and copies a padded KV cache several times."""

from collections.abc import Sequence

from jax import Array, lax

from jaxort.kernels.concatenate import cpu
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.shapes import padding


def _compute_reference(precision: lax.Precision, parts: Sequence[Array], *, axis: int) -> Array:
    return lax.concatenate(parts, axis)


def _get_dynamic_sizes(parts: Sequence[Array], *, axis: int) -> list[int]:
    return [x.shape[axis] for x in parts]


def _mask_padding(
    true_sizes: padding.DynamicSizes, parts: Sequence[Array], *, axis: int
) -> tuple[list[Array]]:
    return ([padding.concatenate_padded(parts, true_sizes, axis)],)


concatenate = Kernel(
    "concatenation",
    _compute_reference,
    cpu.concatenate_arrays,
    padding=PaddingRule(_get_dynamic_sizes, _mask_padding),
)
