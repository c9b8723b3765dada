"""Runs a stage of a loop's body as a list of NumPy calls, whose keywords are bound only once.

On small arrays, finding a program or dispatching a `Step` takes longer than the arithmetic does.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxort.graph.frozen_array import FrozenArray
from jaxort.lowering.plan import Stage
from jaxort.lowering.steps import Step
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import Operator
from jaxort.shapes.padding import PaddedArray

# For a larger result a compiled program is faster, since it fuses its nodes and has threads.
_MAX_RESULT_SIZE = 2**14
_CONTAINER_TYPES = (list, dict, type(None))


class _Call(NamedTuple):
    """`inputs` and `outputs` are keys of a run's values, which have None for an omitted input."""

    function: Callable[..., Any]
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    is_size_limited: bool


@dataclasses.dataclass(slots=True)
class NumpyStage:
    _calls: Sequence[_Call]
    _inputs: Sequence[Hashable]
    _literals: dict[Hashable, np.ndarray | None]

    @classmethod
    def from_stage(cls, stage: Stage, context: LoweringContext) -> "NumpyStage | None":
        """Returns None unless every node of `stage` has a NumPy implementation."""
        if not all(map(_supports_step, stage.steps)):
            return None
        calls = [call for step in stage.steps for call in _bind_step(step, context)]
        keys = dict.fromkeys(key for call in calls for key in call.inputs)
        literals: dict[Hashable, np.ndarray | None] = {
            key: None if key is None else key.array
            for key in keys
            if key is None or isinstance(key, FrozenArray)
        }
        return cls(calls, (*stage.arguments, *stage.static_arguments), literals)

    def try_run(self, values: dict[Any, Any]) -> bool:
        """Adds the stage's results to `values`. The caller must turn off NumPy's warnings.

        It returns False if a result is large or a node fails. The general path then runs the
        stage again, and reports any error with the node's name.
        """
        if self._literals:
            values.update(self._literals)
        for key in self._inputs:
            if type(x := values[key]) is not np.ndarray and type(x) not in _CONTAINER_TYPES:
                if not isinstance(x, np.ndarray | np.generic | PaddedArray | jax.Array):
                    return False
                values[key] = np.asarray(x)
        try:
            for function, inputs, outputs, is_size_limited in self._calls:
                y = function(*[values[key] for key in inputs])
                if type(y) is not np.ndarray:
                    if type(y) is tuple:
                        values.update(zip(outputs, map(np.asarray, y), strict=True))
                        continue
                    y = y if type(y) in _CONTAINER_TYPES else np.asarray(y)
                if is_size_limited and y.size > _MAX_RESULT_SIZE:
                    return False
                (key,) = outputs
                values[key] = y
        except Exception:
            return False
        return True


def _supports_step(step: Step) -> bool:
    fused = [call.operator for call in step.epilogue.calls] if step.epilogue else []
    return all(x.numpy and not x.has_keyword("rng_state") for x in (step.operator, *fused))


def _bind_step(step: Step, context: LoweringContext) -> Iterator[_Call]:
    """Yields a call for the step's operator, and one for each node of its epilogue."""

    def bind_call(
        operator: Operator,
        attributes: Iterable[tuple[str, object]],
        inputs: Sequence[Hashable],
        outputs: Sequence[Hashable],
    ) -> _Call:
        reserved = {"config": context.config, "context": context, "outputs": len(outputs), "xp": np}
        keywords = {name: x for name, x in reserved.items() if operator.has_keyword(name)}
        function = functools.partial(operator.function, **keywords, **dict(attributes))
        # A program would only copy a growing tensor too, and would have a new shape each time.
        may_grow = step.on_host or operator.is_reshape or operator.name == "Concat"
        return _Call(function, inputs, outputs, is_size_limited=not may_grow)

    if not (chain := step.epilogue):
        yield bind_call(step.operator, step.attributes.items(), step.inputs, step.outputs)
        return
    split = len(step.inputs) - chain.operand_count
    keys: list[Hashable] = [step.inputs[0], *step.inputs[split:]]
    if split > 1 or step.operator.name != "Sum":  # A Sum of one input only holds its epilogue.
        keys[0] = step, 0
        yield bind_call(step.operator, step.attributes.items(), step.inputs[:split], keys[:1])
    for index, call in enumerate(chain.calls, 1):
        inputs = [keys[x] if isinstance(x, int) else x for x in call.inputs]
        keys.append(step.outputs[0] if index == len(chain.calls) else (step, index))
        yield bind_call(call.operator, call.attributes, inputs, keys[-1:])
