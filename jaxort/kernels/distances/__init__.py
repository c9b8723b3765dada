"""Squared Euclidean distances between the rows of two matrices.

They are computed from differences, because the expanded square suffers catastrophic cancellation
for nearby rows.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxort.kernels.distances import cpu
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.shapes.dynamic_padder import require_static


def _compute_reference(precision: lax.Precision, a: Array, b: Array) -> Array:
    return jnp.square(a[:, None] - b[None]).sum(2)


def _get_dynamic_sizes(a: Array, b: Array) -> tuple[int, ...]:
    require_static("row length", (a.shape[1], b.shape[1]))
    return a.shape[:1]


squared_distances = Kernel(
    "distances", _compute_reference, cpu.compute_distances, padding=PaddingRule(_get_dynamic_sizes)
)
