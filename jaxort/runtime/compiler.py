"""Compiles a stage: traces it with symbolic sizes, optimizes, pads, lowers and compiles it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun

from jaxort import errors, host_resources, jax_internals, pallas_cpu
from jaxort.cuda import graphs, launcher
from jaxort.cuda.self_test import supports_graphs
from jaxort.lowering.plan import Stage, StageInput, iter_steps
from jaxort.lowering.steps import RNG_STATE_SLOT, Slot
from jaxort.ops import checks
from jaxort.ops.common import to_device
from jaxort.ops.context import LoweringContext
from jaxort.pallas_cpu import spans
from jaxort.pallas_cpu.ffi import subnormals
from jaxort.runtime import executables, zero_copy
from jaxort.runtime.compiler_options import CompilerOptions
from jaxort.runtime.devices import Devices
from jaxort.runtime.program import CudaGraphSpec, PendingSearch, Program, ProgramSpec, get_device
from jaxort.runtime.signatures import Signature
from jaxort.runtime.stage_tracing import TracedStage, raise_if_data_dependent, trace_stage
from jaxort.runtime.support_code import compile_support_code
from jaxort.shapes import buckets, dynamic_padder, sizes
from jaxort.shapes.appending import AppendingPadder
from jaxort.shapes.constraints import ShapeConstraints
from jaxort.shapes.sizes import Dim, ShapeEnv, UnprovableError
from jaxort.typing import PyTree

logger = logging.getLogger(__name__)

# Each argument adds microseconds to every call, so weights up to this size become constants.
_MAX_LITERAL_BYTES = 16 * 1024


class _PaddedStage(NamedTuple):
    """A stage's function of arrays that are padded to static shapes.

    Attributes:
        function: Takes the leaves of the feeds, then the large weights, then `size_vectors`.
        feed_types: The types of the feeds, with each symbolic size replaced by its upper bound.
        size_vectors: The values of the symbols in the current call.
        appends: Maps the index of a result to that of the feed which it extends in place.
    """

    function: Callable[..., list[jax.Array]]
    feed_types: list[jax.ShapeDtypeStruct]
    size_vectors: Sequence[np.ndarray] = ()
    appends: Mapping[int, int] = {}


@dataclasses.dataclass(frozen=True)
class Compiler:
    stage: Stage
    weights: Mapping[Slot, PyTree]
    context: LoweringContext
    devices: Devices
    options: CompilerOptions

    @property
    def feed_slots(self) -> list[Slot]:
        return [slot for slot in self.stage.arguments if slot not in self.weights]

    @property
    def large_weights(self) -> list[jax.Array]:
        return [x for x in jax.tree.leaves(self.weights) if _is_large(x)]

    @functools.cached_property
    def supports_worker(self) -> bool:
        """Whether another process can compile the stage. It would lack registered operators."""
        return not any(step.operator.is_custom for step in iter_steps([self.stage]))

    @property
    def portable_target(self) -> pallas_cpu.Target | None:
        """The target that XLA's code is restricted to, or None if it is for the device itself."""
        is_single_cpu = self.devices.is_cpu and not self.devices.is_multi_device
        return pallas_cpu.get_requested_target() if is_single_cpu else None

    @property
    def _portable_device(self) -> jax.Device | None:
        return get_portable_device(target) if (target := self.portable_target) else None

    def describe_sizes(self, signature: Signature) -> list[buckets.SizeInfo]:
        slots = (*self.feed_slots, *self.stage.static_arguments)
        inputs = {RNG_STATE_SLOT: StageInput("the RNG state", (4,)), **self.stage.inputs}
        return signature.describe_sizes([inputs[slot] for slot in slots])

    def replace_weights(
        self, large: Sequence[object], convert_small: Callable[[np.ndarray], object]
    ) -> dict[Slot, PyTree]:
        """Returns the weights, with `large` in place of the large ones."""
        remaining = iter(large)
        return jax.tree.map(
            lambda x: next(remaining) if _is_large(x) else convert_small(np.array(x)),
            self.weights,
        )

    def compile(self, signature: Signature, earlier_sizes: Sequence[Sequence[int]]) -> Program:
        """Compiles for `signature`, with a symbol for each size that differs in `earlier_sizes`."""
        size_infos, has_headroom = self.describe_sizes(signature), True
        specialized: set[Any] = set()
        while True:
            with ShapeEnv() as shape_env:
                input_sizes = buckets.create_symbolic_sizes(
                    shape_env,
                    signature.sizes,
                    earlier_sizes,
                    size_infos,
                    specialized=specialized,
                    with_headroom=has_headroom,
                )
                try:
                    return self._run_phases(shape_env, signature, input_sizes)
                except UnprovableError as error:
                    raise_if_data_dependent(shape_env, error)
                    if has_headroom and isinstance(error, dynamic_padder.ExcessivePaddingError):
                        has_headroom = False
                        continue
                    symbols = shape_env.get_free_symbols(error.sizes)
                    specialized.update(symbol.position for symbol in symbols)
                    logger.info("Specializing %s. %s", ", ".join(s.name for s in symbols), error)

    def _run_phases(
        self, shape_env: ShapeEnv, signature: Signature, input_sizes: Sequence[Dim]
    ) -> Program:
        feed_types, static_arguments = signature.substitute_sizes(input_sizes)
        # Arrays that get padded are copied anyway.
        is_exact = all(isinstance(n, int) for n in input_sizes)
        allows_zero_copy = is_exact and self.devices.is_cpu and not self.devices.is_multi_device
        zero_copy_indices = tuple(signature.zero_copy_indices) if allows_zero_copy else ()

        support_code = None
        if self.devices.keeps_subnormals:
            support_code = compile_support_code(self._portable_device or self.devices.local_device)
            support_code.install(self.devices.local_device)
        collector = checks.CheckCollector()
        jaxpr, static_results = self.trace_stage(
            shape_env,
            collector,
            _replace_with_spans(feed_types, zero_copy_indices),
            static_arguments,
        )
        padded = self._pad_jaxpr(shape_env, jaxpr, feed_types)
        traced = self._trace_program(padded, zero_copy_indices)
        # Padding may add guards, so the constraints are complete only now.
        spec = ProgramSpec.from_trace(
            ShapeConstraints.from_shape_env(shape_env, input_sizes),
            signature.sizes,
            [x.shape for x in padded.feed_types],
            zero_copy_indices,
            [x.shape for x in jaxpr.out_avals[: len(self.stage.results)]],
            static_results,
        )
        if program := self._compile_cuda_graph(traced, spec, collector.messages, padded.appends):
            return program
        program = self._compile_program(traced.lower, spec, collector.messages, None)
        self._check_memory(program.executable)
        program.support_code = support_code
        return program

    def trace_stage(
        self,
        shape_env: ShapeEnv,
        collector: checks.CheckCollector,
        feeds: PyTree,
        static_arguments: Sequence[np.ndarray],
    ) -> TracedStage:
        """The jaxpr takes the leaves of `feeds`, and then the large weights."""
        context = dataclasses.replace(self.context, collector=collector, shape_env=shape_env)

        def bind_arguments(feeds: PyTree, weights: Sequence[jax.Array]) -> dict[Slot, PyTree]:
            values = dict(zip(self.feed_slots, spans.to_arrays(feeds), strict=True))
            return self.replace_weights(weights, to_device) | values

        return trace_stage(
            self.stage, context, static_arguments, bind_arguments, feeds, self.large_weights
        )

    def _pad_jaxpr(
        self, shape_env: ShapeEnv, jaxpr: Jaxpr, feed_types: list[jax.ShapeDtypeStruct]
    ) -> _PaddedStage:
        devices, input_count = self.devices, len(jaxpr.invars)
        if not shape_env.symbols and not devices.is_multi_device:
            return _PaddedStage(jaxpr_as_fun(jaxpr), feed_types)
        padder, appends = dynamic_padder.DynamicPadder(shape_env), {}
        if not devices.is_cpu and not devices.is_multi_device:
            padder = AppendingPadder(shape_env, jaxpr, len(feed_types))
            appends = padder.appends

        def run_padded(*leaves: jax.Array) -> list[jax.Array]:
            inputs = list(leaves[:input_count])
            if devices.is_multi_device:
                inputs[: len(feed_types)] = map(
                    devices.apply_batch_sharding, inputs[: len(feed_types)]
                )
            return padder.bind_symbols(*leaves[input_count:]).run(jaxpr, *inputs)

        # A feed keeps its bucket's padded shape, even if a guard has narrowed a size's range.
        types = [x.update(shape=tuple(map(sizes.get_upper_bound, x.shape))) for x in feed_types]
        for result, feed in appends.items():
            padded_shape = padder.get_padded_shape(jaxpr.out_avals[result].shape)
            types[feed] = types[feed].update(shape=padded_shape)
        if devices.is_multi_device:
            types = [x.update(sharding=devices.get_argument_sharding(x.shape)) for x in types]
        return _PaddedStage(
            run_padded,
            types,
            dynamic_padder.pack_symbol_values(shape_env, shape_env.hints),
            appends,
        )

    def _trace_program(
        self, padded: _PaddedStage, zero_copy_indices: Sequence[int]
    ) -> jax.stages.Traced:
        def run(*arguments: PyTree) -> list[jax.Array]:
            leaves = jax.tree.leaves(arguments)
            if self.devices.keeps_subnormals:
                leaves = subnormals.restore_environment(leaves)
            return padded.function(*leaves)

        feeds = _replace_with_spans(padded.feed_types, zero_copy_indices)
        sharding = self.devices.replicated_sharding
        weights: Sequence[jax.Array | jax.ShapeDtypeStruct] = self.large_weights
        if device := self._portable_device:
            sharding = jax.sharding.make_single_device_sharding(device)
            weights = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in weights]
        return jax.jit(run, out_shardings=sharding).trace(feeds, weights, *padded.size_vectors)

    def _compile_cuda_graph(
        self,
        traced: jax.stages.Traced,
        spec: ProgramSpec,
        messages: Sequence[checks.Message],
        appends: Mapping[int, int],
    ) -> Program | None:
        """Returns None unless the program can run as a CUDA graph."""
        context = self.devices.context
        if not (context and launcher.supports_program(traced) and supports_graphs(context)):
            return None
        (feeds, weights, *size_vectors), _ = traced.args_info

        # A launcher takes the size vectors as further arguments.
        def run(arguments: list[jax.Array], weights: list[jax.Array]) -> list[jax.Array]:
            return jaxpr_as_fun(traced.jaxpr)(
                *arguments[: len(feeds)], *weights, *arguments[len(feeds) :]
            )

        types = [*feeds, *size_vectors], weights, traced.out_info
        cuda_graph = CudaGraphSpec(appends)
        device = get_device(self.devices, cuda_graph)
        program = self._compile_program(
            lambda: launcher.lower_in_place(run, types, appends, device), spec, messages, cuda_graph
        )
        return program if graphs.is_capturable(program.executable.as_text() or "") else None

    def _compile_program(
        self,
        lower: Callable[[], jax.stages.Lowered],
        spec: ProgramSpec,
        messages: Sequence[checks.Message],
        cuda_graph: CudaGraphSpec | None,
    ) -> Program:
        with pallas_cpu.collect_kernels() as kernels:
            lowered, options = lower(), self.options
            if self.devices.context:
                options = options.specialize_for_gpu(
                    lowered.as_text(), is_captured=cuda_graph is not None
                )
            executable = lowered.compile(dict(options.initial))
        program = Program(spec, executable, kernels, messages, cuda_graph)
        if self.portable_target:  # The executable belongs to a device that cannot run it.
            program.image = image = executables.serialize_compiled(executable)
            program.executable = executables.deserialize_compiled(image, self.devices.local_device)
        if options.tuned is not None:
            program.pending_search = PendingSearch(
                jax_internals.get_bytecode(lowered), options.tuned
            )
        return program

    def _check_memory(self, executable: jax.stages.Compiled) -> None:
        """Raises `errors.Fail` if the buffers of a CPU program exceed the host's memory.

        On an accelerator the allocation fails, but Linux would overcommit and kill the process.
        """
        if self.devices.is_cpu and (usage := executable.memory_analysis()):
            byte_count = usage.temp_size_in_bytes + usage.output_size_in_bytes
            if byte_count > (host_bytes := host_resources.get_host_memory_bytes()):
                raise errors.Fail(
                    f"The nodes up to {self.stage.steps[-1].name!r} need {byte_count / 1e9:,.0f} "
                    f"GB at once, but the host has {host_bytes / 1e9:,.0f} GB."
                )


def get_portable_device(target: pallas_cpu.Target) -> jax.Device:
    """Returns the compile-only device whose code runs on every CPU that supports `target`."""
    return jax_internals.get_compile_only_cpu_device(
        llvm.get_process_triple(), target.baseline_cpu, target.portable_features
    )


def _is_large(x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return x.size * x.dtype.itemsize > _MAX_LITERAL_BYTES


def _replace_with_spans(
    types: Sequence[jax.ShapeDtypeStruct], indices: Sequence[int]
) -> list[jax.ShapeDtypeStruct | spans.Span]:
    return [zero_copy.get_span_type(x) if i in indices else x for i, x in enumerate(types)]
