"""The recurrence of linear attention, whose state is one matrix per head."""

from typing import Any

from jax import Array, lax

from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.linear_attention import cpu
from jaxort.shapes.dynamic_padder import require_static


def run_recurrence(
    state: Array, inputs: tuple[Any, ...], *, return_states: bool = False
) -> tuple[Array, Any]:
    """Returns the final state and the outputs, paired with every state if `return_states` is set.

    `inputs` are the queries, keys, values, gates and rates, as [time, batch, head, group, size].
    """

    def update_state(state: Array, step_inputs: tuple[Any, ...]) -> tuple[Array, Any]:
        q, k, v, gate, rate = step_inputs
        state = state if gate is None else gate.mT * state
        v = v if rate is None else rate * (v - (k.mT * state).sum(2, keepdims=True))
        state += k.mT * v
        y = (q[..., None] * state[:, :, None]).sum(3)
        return state, (y, state) if return_states else y

    return lax.scan(update_state, state, inputs)


def _get_dynamic_sizes(state: Array, inputs: tuple[Any, ...]) -> tuple[()]:
    require_static("length or head", (inputs[0].shape[0], state.shape[2:]))
    return ()


compute_recurrence = Kernel(
    "linear_attention",
    lambda _, *xs: run_recurrence(*xs),
    cpu.compute_recurrence,
    padding=PaddingRule(_get_dynamic_sizes),
)
