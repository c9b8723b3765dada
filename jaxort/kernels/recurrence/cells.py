"""A recurrent cell, and its scan in lax.

A cell has some gates and then a candidate state, each as wide as the hidden state. The gates share
one matrix and one array of projected inputs, and the candidate has its own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels.convolution.weights import Weights

type Arrays = Sequence[Array]


class Cell(NamedTuple):
    """Two elementwise functions. `inputs` and `sums` have an array for each gate and the candidate.

    Attributes:
        update: Maps the inputs, the sums, the state and the peepholes to the next state.
        reset: Maps the inputs, the gates' sums and the hidden state to what the candidate's matrix
            multiplies. If it is None, that is the hidden state.
    """

    update: Callable[[Arrays, Arrays, Arrays, Arrays], Arrays]
    reset: Callable[[Arrays, Arrays, Array], Array] | None = None


class CellWeights(NamedTuple):
    """The sums are the products with `matrices` plus `bias`, which is [gates + 1, hidden size]."""

    matrices: Sequence[Weights]
    bias: Array
    peepholes: Array | None


def scan_cell(
    multiply: Callable[[Array, Weights], Array],
    projected: Arrays,
    weights: CellWeights,
    state: Arrays,
    lengths: Array | None,
    *,
    cell: Cell,
    is_reversed: bool,
) -> tuple[Array, list[Array]]:
    """Returns the hidden state of every step, and the final state.

    `projected` is [steps, batch, width] for each matrix, and `state` is [batch, hidden size].
    """
    *gate_matrices, candidate_matrix = weights.matrices
    *gate_biases, candidate_bias = weights.bias[:, None]
    peepholes = [] if weights.peepholes is None else list(weights.peepholes[:, None])

    def split_gates(arrays: Arrays) -> list[Array]:
        return [part for x in arrays for part in jnp.split(x, len(gate_biases), 1)]

    def run_step(state: list[Array], step: tuple[Arrays, Array]) -> tuple[list[Array], Array]:
        ((*gate_inputs, candidate_input), time), h = step, state[0]
        inputs = [*split_gates(gate_inputs), candidate_input]
        products = split_gates([multiply(h, matrix) for matrix in gate_matrices])
        sums = list(map(jnp.add, products, gate_biases))
        h = cell.reset(inputs, sums, h) if cell.reset else h
        sums.append(multiply(h, candidate_matrix) + candidate_bias)
        new_state = list(cell.update(inputs, sums, state, peepholes))
        if lengths is None:
            return new_state, new_state[0]
        is_active = (time < lengths)[:, None]
        next_state = [jnp.where(is_active, *pair) for pair in zip(new_state, state, strict=True)]
        return next_state, jnp.where(is_active, new_state[0], 0)

    steps = projected, jnp.arange(projected[0].shape[0], dtype=np.int32)
    final_state, outputs = lax.scan(run_step, list(state), steps, reverse=is_reversed)
    return outputs, final_state
