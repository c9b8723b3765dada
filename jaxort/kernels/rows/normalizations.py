"""Row normalizations, shared by the reference implementation and the Pallas kernel.

Each one runs the reductions that it needs on a `Row`, and returns an elementwise function.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

ElementwiseFunction = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Row:
    size: int
    # Takes "sum", "max" or "min", and an elementwise function to apply before reducing.
    reduce: Callable[[str, ElementwiseFunction], Array]

    @classmethod
    def from_array(cls, x: Array, axes: int | Sequence[int] = -1) -> "Row":
        """Returns a `Row` that reduces all rows of `x` at once, along `axes`."""

        def reduce_rows(reduction: str, function: ElementwiseFunction) -> Array:
            identity = {"sum": 0, "max": -np.inf, "min": np.inf}[reduction]
            return getattr(function(x), reduction)(axes, keepdims=True, initial=identity)

        return cls(math.prod(x.shape[axis] for axis in np.ravel(axes)), reduce_rows)

    def compute_mean(self, function: ElementwiseFunction) -> Array:
        return self.reduce("sum", function) / self.size

    def compute_max(self) -> Array:
        return lax.stop_gradient(self.reduce("max", lambda x: x))


def compute_moments(row: Row, epsilon: ArrayLike) -> tuple[Array, Array]:
    """Returns the mean and the inverse standard deviation."""
    mean = row.compute_mean(lambda x: x)
    return mean, 1 / jnp.sqrt(row.compute_mean(lambda x: jnp.square(x - mean)) + epsilon)


def compute_inverse_rms(row: Row, epsilon: ArrayLike) -> Array:
    return 1 / jnp.sqrt(row.compute_mean(jnp.square) + epsilon)


def normalize_by_moments(row: Row, epsilon: Array) -> ElementwiseFunction:
    mean, factor = compute_moments(row, epsilon)
    return lambda x: (x - mean) * factor


def normalize_by_rms(row: Row, epsilon: Array) -> ElementwiseFunction:
    factor = compute_inverse_rms(row, epsilon)
    return lambda x: x * factor


def softmax(row: Row) -> ElementwiseFunction:
    row_max = row.compute_max()
    factor = 1 / row.reduce("sum", lambda x: lax.exp(x - row_max))
    return lambda x: lax.exp(x - row_max) * factor


def log_softmax(row: Row) -> ElementwiseFunction:
    """Leaves the maximum's term of 1 to `log1p`, so that small terms are not rounded away."""
    row_max = row.compute_max()

    def mark_maxima(x: Array) -> Array:
        return (x == row_max).astype(x.dtype)

    remainder = row.reduce("sum", lambda x: lax.exp(x - row_max) - mark_maxima(x))
    logarithm = lax.log1p(remainder + (row.reduce("sum", mark_maxima) - 1))
    return lambda x: x - row_max - logarithm
