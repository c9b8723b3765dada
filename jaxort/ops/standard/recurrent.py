"""RNN, GRU and LSTM."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.convolution.weights import PackedWeights, PanelWeights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.recurrence import recurrence
from jaxort.kernels.recurrence.cells import Arrays, Cell, CellWeights, scan_cell
from jaxort.ops.common import Array, widen_to_float32
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard import activations, matmul

type Activation = Callable[[jax.Array], jax.Array]
type Matrix = jax.Array | PackedWeights

# Maps an activation's name to its function and to the defaults of the alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., jax.Array], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "elu": (lambda x, a: activations.elu(x, alpha=a), (1.0,)),
    "hardsigmoid": (lambda x, a, b: activations.hard_sigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
    "leakyrelu": (lambda x, a: activations.leaky_relu(x, alpha=a), (0.01,)),
    "relu": (lambda x: jnp.where(x <= 0, 0, x), ()),
    "scaledtanh": (lambda x, a, b: a * jnp.tanh(b * x), (1.0, 1.0)),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (jnp.tanh, ()),
    "thresholdedrelu": (lambda x, a: activations.thresholded_relu(x, alpha=a), (1.0,)),
}
# The number of gates, not counting the candidate state.
_GATE_COUNTS = {"RNN": 0, "GRU": 2, "LSTM": 3}
_MAX_KERNEL_BYTES = 2 * 2**20  # Of the matrices that the hidden state multiplies.
# Whether each direction runs in reverse.
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class RecurrentAttributes(TypedDict, total=False):
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    activations: Sequence[str]
    clip: float
    direction: str
    hidden_size: int
    layout: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrentWeights:
    """Replaces a weight tensor of `shape`. `matrices` is indexed by direction, then by matmul."""

    matrices: Sequence[Sequence[Matrix]]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})


type Weights = jax.Array | RecurrentWeights


def _split_weights(
    w: Array | RecurrentWeights, prepare: Callable[..., Matrix], gate_count: int
) -> RecurrentWeights:
    """Splits `w` into matrices, and applies `prepare` to each.

    The gates and the candidate state get separate matrices, because their activations differ.
    """
    if isinstance(w, RecurrentWeights):
        return w
    matrices = [
        [prepare(w[direction, rows]) for rows in _get_row_ranges(w.shape[1], gate_count)]
        for direction in range(w.shape[0])
    ]
    return RecurrentWeights(matrices, w.shape, w.dtype)


def _get_row_ranges(row_count: int, gate_count: int) -> list[slice]:
    """Returns the row ranges of the gates, if there are any, and of the candidate state."""
    gate_rows = row_count // (gate_count + 1) * gate_count
    return [slice(gate_rows), slice(gate_rows, None)] if gate_count else [slice(None)]


@op("PackDirections", domain=INTERNAL, numpy=True)
def pack_directions(
    w: Array, *, layout: str, cell: str, context: LoweringContext
) -> RecurrentWeights:
    pack = functools.partial(
        matmul.pack_weights, layout=layout, groups=1, transposed=False, context=context
    )
    return _split_weights(w, pack, _GATE_COUNTS[cell])


def _make_activations(
    default_activations: Sequence[str], attributes: RecurrentAttributes
) -> list[Activation]:
    """Returns the activations of all directions. Each consumes its alpha and beta in order."""
    alphas_and_betas = [
        iter(attributes.get("activation_alpha", ())),
        iter(attributes.get("activation_beta", ())),
    ]

    def make_activation(name: str) -> Activation:
        function, default_parameters = _ACTIVATIONS[name.lower()]
        parameters = list(map(next, alphas_and_betas, default_parameters))
        return lambda x: function(x, *parameters)

    names = attributes.get("activations") or [*default_activations, *default_activations]
    return list(map(make_activation, names))


def _is_kernel_faster(matrices: Sequence[Matrix], x: jax.Array) -> bool:
    """A batch row runs on one thread of the kernel, but a loop of matmuls splits large matrices."""
    return (
        x.dtype == np.float32
        and all(isinstance(w, PanelWeights) and w.patch_dtype == np.float32 for w in matrices)
        and sum(data.nbytes for data in jax.tree.leaves(matrices)) <= _MAX_KERNEL_BYTES
    )


def _run_recurrence(
    context: LoweringContext,
    make_cell: Callable[..., Cell],
    gate_count: int,
    default_activations: Sequence[str],
    inputs: tuple[jax.Array, Weights, Weights, jax.Array | None, jax.Array | None],
    states: Sequence[jax.Array | None],
    config: KernelConfig,
    attributes: RecurrentAttributes,
    peepholes: jax.Array | None = None,
) -> tuple[jax.Array, ...]:
    """Scans a cell over the sequence in each direction. Returns the outputs and the final states.

    `make_cell(*activations)` returns the cell of a direction.
    """
    x, w, r, b, lengths = inputs
    batch_first, clip_limit = attributes.get("layout", 0), attributes.get("clip")
    directions = _DIRECTIONS[attributes.get("direction", "forward")]
    if not len(directions) == w.shape[0] == r.shape[0]:
        raise ValueError(f"W and R must have {len(directions)} direction(s) in their first axis")
    if batch_first:
        x, states = x.swapaxes(0, 1), [s if s is None else s.swapaxes(0, 1) for s in states]
    (step_count, batch, _), hidden_size, dtype = x.shape, r.shape[2], x.dtype
    x, w = widen_to_float32(x), _split_weights(w, lambda m: widen_to_float32(m).T, gate_count)
    r = _split_weights(r, lambda m: widen_to_float32(m).T, gate_count)
    b = jnp.zeros((len(directions), 2 * w.shape[1]), x.dtype) if b is None else widen_to_float32(b)
    if lengths is not None:
        context.require(
            ((lengths >= 0) & (lengths <= step_count)).all(),
            "sequence_lens has a value outside [0, {}]",
            step_count,
        )
        lengths = lengths.astype(np.int32)

    def with_clipping(activation: Activation) -> Activation:
        if clip_limit is None:
            return activation
        return lambda x: activation(jnp.clip(x, -clip_limit, clip_limit))

    functions, results = _make_activations(default_activations, attributes), []
    activation_count = len(default_activations)
    for direction, is_reversed in enumerate(directions):
        cell_activations = functions[direction * activation_count :][:activation_count]
        input_bias, state_bias = jnp.split(b[direction], 2)
        # An LSTM's third activation applies to the cell state, which is not clipped.
        cell = make_cell(*map(with_clipping, cell_activations[:2]), *cell_activations[2:])
        initial_state = [
            jnp.zeros((batch, hidden_size), x.dtype)
            if s is None
            else widen_to_float32(s[direction])
            for s in states
        ]
        projected = [
            matmul.matmul(
                x,
                matrix,
                config=config,
                epilogue=Epilogue.from_function(jnp.add, input_bias[None, None, rows]),
            )
            for matrix, rows in zip(
                w.matrices[direction], _get_row_ranges(len(input_bias), gate_count), strict=True
            )
        ]
        weights = CellWeights(
            r.matrices[direction],
            state_bias.reshape(gate_count + 1, hidden_size),
            None
            if peepholes is None
            else widen_to_float32(peepholes[direction]).reshape(3, hidden_size),
        )
        scan: Callable[..., tuple[jax.Array, list[jax.Array]]] = (
            functools.partial(recurrence, config)
            if _is_kernel_faster(r.matrices[direction], x)
            else functools.partial(scan_cell, functools.partial(matmul.matmul, config=config))
        )
        ys, state = scan(
            projected, weights, initial_state, lengths, cell=cell, is_reversed=is_reversed
        )
        results.append((ys, *state))
    ys, *final_states = (jnp.stack(arrays).astype(dtype) for arrays in zip(*results, strict=True))
    if batch_first:
        return ys.transpose(2, 1, 0, 3), *(final.swapaxes(0, 1) for final in final_states)
    return ys.swapaxes(0, 1), *final_states


@op("RNN", since=7)
def rnn(
    x: jax.Array,
    w: Weights,
    r: Weights,
    b: jax.Array | None = None,
    lengths: jax.Array | None = None,
    initial_h: jax.Array | None = None,
    *,
    config: KernelConfig,
    context: LoweringContext,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[jax.Array, ...]:
    def make_cell(f: Activation) -> Cell:
        return Cell(lambda inputs, sums, *_: [f(inputs[0] + sums[0])])

    inputs = x, w, r, b, lengths
    return _run_recurrence(
        context, make_cell, _GATE_COUNTS["RNN"], ["tanh"], inputs, [initial_h], config, attributes
    )


@op("GRU", since=7)
def gru(
    x: jax.Array,
    w: Weights,
    r: Weights,
    b: jax.Array | None = None,
    lengths: jax.Array | None = None,
    initial_h: jax.Array | None = None,
    *,
    linear_before_reset: bool = False,
    config: KernelConfig,
    context: LoweringContext,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[jax.Array, ...]:
    def make_cell(f: Activation, g: Activation) -> Cell:
        def reset_array(inputs: Arrays, sums: Arrays, x: jax.Array) -> jax.Array:
            return f(inputs[1] + sums[1]) * x

        def update_state(inputs: Arrays, sums: Arrays, state: Arrays, _: Arrays) -> Arrays:
            update = f(inputs[0] + sums[0])
            candidate_sum = reset_array(inputs, sums, sums[2]) if linear_before_reset else sums[2]
            return [(1 - update) * g(inputs[2] + candidate_sum) + update * state[0]]

        return Cell(update_state, None if linear_before_reset else reset_array)

    inputs, default_activations = (x, w, r, b, lengths), ["sigmoid", "tanh"]
    return _run_recurrence(
        context,
        make_cell,
        _GATE_COUNTS["GRU"],
        default_activations,
        inputs,
        [initial_h],
        config,
        attributes,
    )


@op("LSTM", since=7)
def lstm(
    x: jax.Array,
    w: Weights,
    r: Weights,
    b: jax.Array | None = None,
    lengths: jax.Array | None = None,
    initial_h: jax.Array | None = None,
    initial_c: jax.Array | None = None,
    peepholes: jax.Array | None = None,
    *,
    input_forget: bool = False,
    config: KernelConfig,
    context: LoweringContext,
    **attributes: Unpack[RecurrentAttributes],
) -> tuple[jax.Array, ...]:
    def make_cell(f: Activation, g: Activation, cell_activation: Activation) -> Cell:
        def update_state(inputs: Arrays, sums: Arrays, state: Arrays, peepholes: Arrays) -> Arrays:
            def compute_gate(index: int, c: jax.Array) -> jax.Array:
                total = inputs[index] + sums[index]
                return f(total + peepholes[index] * c if peepholes else total)

            input_gate = compute_gate(0, c := state[1])
            forget_gate = 1 - input_gate if input_forget else compute_gate(2, c)
            c = forget_gate * c + input_gate * g(inputs[3] + sums[3])
            return [compute_gate(1, c) * cell_activation(c), c]

        return Cell(update_state)

    inputs, states = (x, w, r, b, lengths), [initial_h, initial_c]
    default_activations = ["sigmoid", "tanh", "tanh"]
    return _run_recurrence(
        context,
        make_cell,
        _GATE_COUNTS["LSTM"],
        default_activations,
        inputs,
        states,
        config,
        attributes,
        peepholes,
    )
