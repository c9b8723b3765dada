"""All the steps of an RNN, a GRU or an LSTM in one direction. `cells.scan_cell` defines it."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxort.kernels.convolution import reference
from jaxort.kernels.convolution.weights import Weights
from jaxort.kernels.epilogue import IDENTITY
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.recurrence import cpu
from jaxort.kernels.recurrence.cells import Arrays, CellWeights, scan_cell
from jaxort.kernels.window import Window
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes


def _compute_reference(precision: lax.Precision, *arguments: Any, **keywords: Any) -> Any:  # noqa: ANN401
    def multiply(x: Array, w: Weights) -> Array:
        return reference.compute_convolution(
            precision, x, w, None, IDENTITY, window=Window(), groups=1
        )

    return scan_cell(multiply, *arguments, **keywords)


def _get_dynamic_sizes(projected: Arrays, *_: object, **__: object) -> tuple[int, ...]:
    require_static("hidden size", projected[0].shape[2:])
    return projected[0].shape[:2]


def _mask_padding(
    true_sizes: DynamicSizes,
    projected: Arrays,
    weights: CellWeights,
    state: Arrays,
    lengths: Array | None,
    **_: object,
) -> tuple[Arrays, CellWeights, Arrays, Array | None]:
    if (step_count := true_sizes[0]) is not None:
        lengths = (
            jnp.full(len(state[0]), step_count)
            if lengths is None
            else jnp.minimum(lengths, step_count)
        )
    return projected, weights, state, lengths


recurrence = Kernel(
    "recurrence",
    _compute_reference,
    cpu.compute_recurrence,
    padding=PaddingRule(_get_dynamic_sizes, _mask_padding),
)
