"""A graph's execution plan: compiled stages, with host nodes between them. Most have one stage."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxort.lowering.steps import RNG_STATE_SLOT, Slot, Step, run_steps
from jaxort.ops import registry, rng
from jaxort.ops.common import NeedsHostError
from jaxort.ops.context import LoweringContext
from jaxort.ops.standard.control_flow import Body
from jaxort.typing import Array, PyTree


class StageInput(NamedTuple):
    """The name of a stage's argument, and its declared or inferred shape."""

    name: str = ""
    shape: tuple[int | str | None, ...] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """Steps that are compiled into one program, or a single step that runs on the host.

    Attributes:
        constants: The small arrays that are known during tracing.
        arguments: The arrays that it takes: feeds, weights and earlier results.
        static_arguments: The NumPy values that it takes, which are part of the program's cache key.
        results: The arrays that it returns.
        static_results: The values that it computes in NumPy during tracing.
        inputs: What the model says of its arguments.
        fallback: The stages that run instead if its speculative nodes cannot all be traced.
    """

    steps: tuple[Step, ...]
    on_host: bool
    constants: Mapping[Slot, np.ndarray]
    arguments: tuple[Slot, ...]
    static_arguments: tuple[Slot, ...]
    results: tuple[Slot, ...]
    static_results: tuple[Slot, ...]
    inputs: Mapping[Slot, StageInput]
    fallback: tuple["Stage", ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    constants: Mapping[Slot, np.ndarray]
    stages: tuple[Stage, ...]
    implicit_inputs: tuple[Slot, ...]  # The weights, and the RNG state if any node reads it.

    def make_initial_values(
        self, outer_values: Mapping[Slot, PyTree], iteration: int | Array | None = None
    ) -> dict[Slot, PyTree]:
        values = {**self.constants, **{slot: outer_values[slot] for slot in self.implicit_inputs}}
        if iteration is not None and RNG_STATE_SLOT in values:
            values[RNG_STATE_SLOT] = rng.fold_in_iteration(values[RNG_STATE_SLOT], iteration)
        return values


@dataclasses.dataclass(frozen=True, eq=False)
class Subgraph:
    plan: Plan
    static_inputs: tuple[bool, ...]
    body: Body  # Its `run` is a placeholder, which `make_traced_body` or the executor replaces.

    def make_traced_body(self, outer_values: Mapping[Slot, PyTree]) -> Body:
        return dataclasses.replace(self.body, run=functools.partial(self._trace_plan, outer_values))

    def _trace_plan(
        self,
        outer_values: Mapping[Slot, PyTree],
        context: LoweringContext,
        *inputs: PyTree,
        iteration: int | Array | None = None,
    ) -> list[Any]:
        values = self.plan.make_initial_values(outer_values, iteration)
        values.update(zip(self.plan.inputs, inputs, strict=True))
        for index, stage in enumerate(self.plan.stages):
            if stage.on_host or index:
                raise NeedsHostError(f"{stage.steps[0].label} needs a separate stage")
            if any(isinstance(values[slot], jax.Array) for slot in stage.static_arguments):
                raise NeedsHostError(f"a shape near {stage.steps[0].label} depends on data")
            run_steps(stage.steps, values, context)
        return [values[slot] for slot in self.plan.outputs]


def iter_steps(stages: Sequence[Stage]) -> Iterator[Step]:
    """Yields the steps of `stages`, and recursively those of their subgraphs."""
    for step in (step for stage in stages for step in stage.steps):
        yield step
        for subgraph in step.subgraphs.values():
            yield from iter_steps(subgraph.plan.stages)


def make_loop_chunk_plan(loop: Step) -> Plan:
    """Returns a plan for several iterations of `loop`. Its slots are negative, to be unique."""
    body = loop.subgraphs["body"]
    slots = itertools.count(RNG_STATE_SLOT - 1, -1)
    inputs = tuple(itertools.islice(slots, 1 + len(body.plan.inputs)))
    outputs = tuple(itertools.islice(slots, 1 + len(body.plan.outputs)))
    static_arguments = tuple(itertools.compress(inputs[1:], body.static_inputs))
    arguments = (
        *(slot for slot in inputs if slot not in static_arguments),
        *body.plan.implicit_inputs,
    )
    (operator,) = registry.OPERATORS[registry.INTERNAL, "LoopChunk"]
    step = dataclasses.replace(loop, operator=operator, inputs=inputs, outputs=outputs)
    ports = {slot: StageInput(f"{loop.name} input {i}") for i, slot in enumerate(inputs)}
    stage = Stage((step,), False, {}, arguments, static_arguments, outputs, (), ports)
    return Plan(inputs, outputs, {}, (stage,), body.plan.implicit_inputs)
