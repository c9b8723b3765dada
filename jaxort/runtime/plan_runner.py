"""Walks a plan: runs its host stages and control flow, and delegates its compiled stages."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxort import errors
from jaxort.cuda.arrays import CudaArray
from jaxort.cuda.launcher import HostCopy
from jaxort.lowering.plan import Plan, Stage, Subgraph
from jaxort.lowering.steps import RNG_STATE_SLOT, Slot, Step, run_steps
from jaxort.ops.common import NeedsHostError
from jaxort.ops.context import LoweringContext
from jaxort.ops.standard.control_flow import Body
from jaxort.runtime import host_loop
from jaxort.runtime.devices import Devices
from jaxort.runtime.kv_caches import RunCaches
from jaxort.runtime.numpy_stage import NumpyStage
from jaxort.runtime.profiling import Profile
from jaxort.shapes.padding import PaddedArray
from jaxort.typing import PyTree

type Values = dict[Slot, PyTree]
type StageResults = tuple[Sequence[Any], Sequence[Any]]  # The results, and the static results.


@dataclasses.dataclass(slots=True)
class PlanRunner:
    """Runs a plan: its host stages itself, and its compiled ones through `run_stage`.

    `get_loop_chunk` returns the plan for several iterations of a Loop. If it is None, loops run one
    iteration at a time, and their values may be tracers. `numpy_stages` has the stages that
    may skip the general path.
    """

    run_stage: Callable[[Stage, Values], StageResults]
    context: LoweringContext
    devices: Devices
    should_stop: Callable[[], bool]
    get_loop_chunk: Callable[[Step], Plan] | None
    profile: Profile | None = None
    cache_allocator: RunCaches | None = None
    numpy_stages: dict[Stage, NumpyStage | None] = dataclasses.field(default_factory=dict)

    def run_plan(self, plan: Plan, values: Values, inputs: Sequence[Any]) -> list[Any]:
        values.update(zip(plan.inputs, inputs, strict=True))
        self.run_stages(plan.stages, values)
        return [values[slot] for slot in plan.outputs]

    def run_stages(self, stages: Sequence[Stage], values: Values) -> None:
        if self.should_stop():
            raise errors.Fail("The run was stopped by RunOptions.terminate.")
        for stage in stages:
            if numpy_stage := self.numpy_stages.get(stage):
                if numpy_stage.try_run(values):
                    continue
                self.numpy_stages[stage] = None
            if stage.on_host:
                self.run_host_step(stage.steps[0], values)
                continue
            try:
                results, static_results = self.run_stage(stage, values)
            except NeedsHostError:
                if not stage.fallback:
                    raise
            else:
                values.update(zip(stage.results, results, strict=True))
                values.update(zip(stage.static_results, static_results, strict=True))
                continue
            self.run_stages(stage.fallback, values)

    def run_host_step(self, step: Step, values: Values) -> None:
        if step.subgraphs:
            bodies: Any = {
                name: self.make_body(step, subgraph, values)
                for name, subgraph in step.subgraphs.items()
            }
            inputs = [None if slot is None else values[slot] for slot in step.inputs]
            with np.errstate(all="ignore"):
                results = step.run(inputs, self.context, **bodies)
            values.update(zip(step.outputs, results, strict=False))
            return
        if step.operator.has_keyword("caches"):
            return self.run_cache_step(step, values)
        host_values = {
            slot: _to_host(values[slot])
            for slot in (*step.inputs, RNG_STATE_SLOT)
            if slot in values
        }
        # An operator with no NumPy implementation runs on JAX's CPU device.
        timing = self.profile.record_host_step(step) if self.profile else contextlib.nullcontext()
        with jax.default_device(self.devices.host_device), timing:
            run_steps([step], host_values, self.context, prefer_numpy=True)
        values.update({slot: _to_host(host_values[slot]) for slot in step.outputs})

    def run_cache_step(self, step: Step, values: Values) -> None:
        """Bypasses `Step.run`, whose conversion of each array would take a tenth of a step."""
        assert self.cache_allocator is not None
        self.cache_allocator.output_slots = step.outputs
        inputs = [np.asarray(values[slot]) for slot in step.inputs if slot is not None]
        try:
            results = step.operator(*inputs, **step.attributes, caches=self.cache_allocator)
        except (ValueError, MemoryError) as error:
            raise errors.Fail(f"{step.label} failed: {error}.") from None
        values.update(zip(step.outputs, results, strict=True))

    def make_body(self, step: Step, subgraph: Subgraph, outer_values: Values) -> Body:
        plan = subgraph.plan

        def run_iteration(*inputs: PyTree, iteration: int | None = None) -> list[Any]:
            return self.run_plan(plan, plan.make_initial_values(outer_values, iteration), inputs)

        def run_chunk(*inputs: PyTree) -> list[Any]:
            assert self.get_loop_chunk
            chunk = self.get_loop_chunk(step)
            if any(x is None or isinstance(x, list | dict) or x.dtype == object for x in inputs):
                raise NeedsHostError(
                    f"{step.label} has a loop-carried value that is not a numeric tensor"
                )
            return self.run_plan(chunk, chunk.make_initial_values(outer_values), inputs)

        if step.operator.name != "If":
            self._bind_numpy_stages(plan)
        return dataclasses.replace(
            subgraph.body,
            run=lambda _, *inputs, **iteration: run_iteration(*inputs, **iteration),
            run_loop=functools.partial(
                host_loop.run_loop, run_iteration, run_chunk if self.get_loop_chunk else None
            ),
            on_host=True,
        )

    def _bind_numpy_stages(self, body: Plan) -> None:
        """Lets the stages of a repeated `body` skip the general path, where NumPy supports them."""
        if self.get_loop_chunk and not self.profile:
            may_replace_program = self.devices.is_cpu and not self.devices.is_multi_device
            for stage in body.stages:
                if stage not in self.numpy_stages and (stage.on_host or may_replace_program):
                    self.numpy_stages[stage] = NumpyStage.from_stage(stage, self.context)


def _to_host(x: object) -> object:
    needs_conversion = isinstance(
        x, PaddedArray | jax.Array | CudaArray | HostCopy
    ) and not isinstance(x, jax.core.Tracer)
    return np.asarray(x) if needs_conversion else x
