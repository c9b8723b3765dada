"""The minimum and maximum of an array, extended to include 0, in one pass."""

from jax import Array, lax

from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.value_range import cpu
from jaxort.shapes.padding import mask_padding


def _compute_reference(precision: lax.Precision, x: Array) -> tuple[Array, Array]:
    return x.min(initial=0), x.max(initial=0)


_PADDING = PaddingRule(lambda x: x.shape, lambda true_sizes, x: (mask_padding(x, true_sizes, 0),))
value_range = Kernel("value_range", _compute_reference, cpu.compute_value_range, padding=_PADDING)
