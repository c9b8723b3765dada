"""Runs a plan, stage by stage."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxort import errors, forking, jax_internals
from jaxort.config import CacheConfig
from jaxort.graph.frozen_array import FrozenArray
from jaxort.interpreter import BufferPool, compile_thread
from jaxort.lowering.plan import Plan, Stage, make_loop_chunk_plan
from jaxort.lowering.steps import RNG_STATE_SLOT, Slot
from jaxort.ops import rng
from jaxort.ops.context import LoweringContext
from jaxort.runtime import blas_threads, stage_function
from jaxort.runtime.compiler import Compiler
from jaxort.runtime.compiler_options import CompilerOptions
from jaxort.runtime.devices import Devices
from jaxort.runtime.interpreted_stage import InterpretedCall
from jaxort.runtime.kv_caches import RunCaches
from jaxort.runtime.numpy_stage import NumpyStage
from jaxort.runtime.plan_runner import PlanRunner, StageResults, Values
from jaxort.runtime.profiling import Profile
from jaxort.runtime.program_cache import CompileMode, ProgramCache
from jaxort.runtime.repeated_call import RepeatedCall, find_repeated_call
from jaxort.shapes.padding import move_to_device
from jaxort.typing import PyTree

_RESET_LOCK = forking.create_lock()
_NULL_CONTEXT = contextlib.nullcontext()


class Executor:
    """Runs a plan. Its NumPy, JAX, padded or CUDA results may alias feeds or weights."""

    def __init__(
        self,
        plan: Plan,
        weights: Mapping[Slot, PyTree],
        context: LoweringContext,
        devices: Devices,
        compiler_options: CompilerOptions,
        cache: CacheConfig,
        mode: CompileMode,
    ) -> None:
        self.plan, self.weights, self.context, self._devices = plan, weights, context, devices
        self._fork_count = forking.fork_count
        self.program_caches: dict[Stage, ProgramCache] = {}
        self._options, self._cache_config = compiler_options, cache
        self._mode, self._pool = mode, BufferPool()
        self._uses_rng = RNG_STATE_SLOT in plan.implicit_inputs
        stages = plan.stages
        self._is_one_program = len(stages) == 1 and not (stages[0].on_host or stages[0].fallback)
        # The outputs whose memory a `CacheAllocator` chooses. They alias no feed or weight.
        self.cache_slots = frozenset(
            slot
            for stage in stages
            if stage.on_host and stage.steps[0].operator.has_keyword("caches")
            for slot in stage.steps[0].outputs
        )
        self._has_run = False
        self.repeated_call: RepeatedCall | None = None
        self._host_stages = {
            stage: NumpyStage.from_stage(stage, context)
            for stage in stages
            if stage.on_host and devices.is_cpu and not stage.steps[0].operator.unbounded_output
        }
        self._get_loop_chunk = functools.cache(make_loop_chunk_plan)
        self._call_counter = itertools.count()
        self._get_stage_function = functools.cache(
            functools.partial(
                stage_function.make_stage_function,
                context=context,
                devices=devices,
                inputs=plan.inputs,
            )
        )

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.weights, self.program_caches, self.repeated_call = {}, {}, None
            jax_internals.release_aliased_arrays()

    @property
    def devices(self) -> Devices:
        """In a forked child, the first access moves a CPU session to a new client."""
        if self._fork_count != forking.fork_count:
            with forking.delay_fork(), _RESET_LOCK:
                if self._fork_count != forking.fork_count:
                    self._reset_after_fork()
        return self._devices

    def run(
        self,
        feeds: Sequence[Any],
        outputs: Sequence[Slot],
        *,
        fetched: Collection[Slot] = (),
        destinations: Mapping[Slot, Any] = {},
        should_stop: Callable[[], bool] = bool,
        profile: Profile | None = None,
        must_compile: bool = False,
        may_grow_caches: bool = False,
    ) -> list[Any]:
        """Computes `outputs` with the executor's own weights. A failed value check raises.

        Args:
            feeds: The values of the plan's inputs.
            outputs: Some of the plan's outputs.
            fetched: The outputs that the caller is about to read on the host.
            destinations: The arrays that the caller will copy outputs to. If an output has already
                been written to its destination, that array is returned.
            should_stop: Polled before each graph or subgraph runs. If true, the run fails.
            profile: Records the time of each node.
            must_compile: Whether to wait for a compiled program, where the interpreter could serve.
            may_grow_caches: Whether a key-value cache may be returned as a read-only view.
        """
        devices = self.devices
        fetched = set(fetched) if fetched and not devices.is_cpu else ()
        # A destination may overlap a feed, so nothing may read one after it has been written.
        writes_results = (
            destinations
            and self._is_one_program
            and set(self.plan.stages[0].results).issuperset(outputs)
        )

        def run_stage(stage: Stage, values: Values) -> StageResults:
            stage_programs = self.program_caches.get(stage) or self._create_program_cache(stage)
            arguments = [values[slot] for slot in stage_programs.feed_slots]
            static = [FrozenArray.from_array(values[slot]) for slot in stage.static_arguments]
            bound: Any = stage_programs.get_program(arguments, static, must_compile)
            indices = fetched and {i for i, slot in enumerate(stage.results) if slot in fetched}
            targets = {}
            if writes_results:
                slots = enumerate(stage.results)
                targets = {i: destinations[slot] for i, slot in slots if slot in destinations}
            run = functools.partial(profile.run_program, stage, bound) if profile else bound.run
            if type(bound) is InterpretedCall:
                with blas_threads.limit_threads(self._choose_blas_thread_count()):
                    return run(arguments), bound.static_results
            arrays = run(arguments, stage_programs.weights, devices, indices, targets)
            return arrays, bound.static_results

        values = {**self.plan.constants, **self.weights}
        if self._uses_rng:
            values[RNG_STATE_SLOT] = rng.make_rng_state(next(self._call_counter))
        caches = (
            RunCaches(self._pool, feeds, destinations, may_grow_caches)
            if self.cache_slots
            else None
        )
        runner = PlanRunner(
            run_stage,
            self.context,
            devices,
            should_stop,
            self._get_loop_chunk,
            profile,
            caches,
            {} if profile else dict(self._host_stages),
        )
        errstate = np.errstate(all="ignore") if self._host_stages else _NULL_CONTEXT
        with forking.delay_fork(), errstate:
            try:
                runner.run_plan(self.plan, values, feeds)
            except errors.BadValue:
                if not (caches and caches.has_appended):
                    raise
                # The new tokens may replace rows of the past. This time they go into a copy.
                runner.run_plan(self.plan, values, feeds)
        self._has_run = True
        return [values[slot] for slot in outputs]

    def record_call(
        self,
        output_names: Sequence[str] | None,
        outputs: Sequence[Slot],
        feed: Mapping[str, object],
        input_names: Collection[str],
    ) -> None:
        """Sets `repeated_call` if the call that has just succeeded is a small, repeated one."""
        stages = self.plan.stages
        programs = self.program_caches.get(stages[0]) if len(stages) == 1 else None
        if programs and programs.has_begun_repeating:
            names = dict(zip(self.plan.inputs, input_names, strict=True))
            call = find_repeated_call(programs, names, feed, output_names, outputs)
            self.repeated_call = call or self.repeated_call

    def wait_for_compilations(self) -> None:
        """Waits until nothing is being compiled or autotuned in the background."""
        compile_thread.start_thread()  # A forked child may have inherited tasks.
        compile_thread.wait_until_idle()
        for stage_programs in list(self.program_caches.values()):
            stage_programs.wait_for_jobs()

    def trace_plan(
        self, weights: Mapping[Slot, PyTree], feeds: Sequence[Any], *, straight_through: bool
    ) -> list[Any]:
        """Runs the plan as ordinary JAX code, so that the feeds may be tracers or sharded arrays.

        `weights` includes the RNG state if the model has random operators.
        """
        if self._uses_rng and RNG_STATE_SLOT not in weights:
            raise errors.InvalidArgument(
                "The model has random operators, so under a transformation it needs a key: "
                "model(x, key=jax.random.key(0))."
            )

        def trace_stage(stage: Stage, values: Values) -> StageResults:
            arguments = {slot: values[slot] for slot in stage.arguments}
            static_arguments = [values[slot] for slot in stage.static_arguments]
            return self._get_stage_function(stage, straight_through=straight_through)(
                arguments, static_arguments
            )

        run = PlanRunner(trace_stage, self.context, self.devices, bool, None)
        return run.run_plan(self.plan, {**self.plan.constants, **weights}, feeds)

    def _choose_blas_thread_count(self) -> int:
        """BLAS's threads spin long after each call, and take the cores from the kernels' threads.

        So it gets several only while the kernels are still being compiled, which takes one core.
        """
        if self._has_run and compile_thread.is_idle():
            return 1
        return max(self.context.config.get_thread_count() - 1, 1)

    def _reset_after_fork(self) -> None:
        """The new weights alias the old ones, whose pages stay shared with the parent."""
        if thread_count := self._devices.thread_count:
            self._devices = devices = Devices.from_cpu(thread_count, self._devices.keeps_subnormals)
            self.weights = jax.tree.map(
                lambda x: move_to_device(x, devices.local_device), self.weights
            )
            for stage_programs in self.program_caches.values():
                stage_programs.reset_after_fork(devices, self.weights)
        compile_thread.start_thread()
        self._fork_count = forking.fork_count

    def _create_program_cache(self, stage: Stage) -> ProgramCache:
        weights = {slot: self.weights[slot] for slot in stage.arguments if slot in self.weights}
        compiler = Compiler(stage, weights, self.context, self.devices, self._options)
        return self.program_caches.setdefault(
            stage,
            ProgramCache(compiler, self._mode, self._cache_config, self._pool, self._weight_bytes),
        )

    @functools.cached_property
    def _weight_bytes(self) -> int:
        return sum(x.nbytes for x in jax.tree.leaves(self.weights))
