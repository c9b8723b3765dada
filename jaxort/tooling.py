"""The public interface for tools, on which the `jaxort` command and `opperf` are built.

It reports what onnxruntime's API does not expose. docs/commands.md describes it.
"""

import collections
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import jax
import onnx_ir as ir

from jaxort import errors, limits, pallas_cpu, pipeline
from jaxort.config import CacheConfig
from jaxort.graph import loader, nodes, serialization, validation
from jaxort.graph.interface import ModelSource, Placement, Port
from jaxort.lowering.plan import Stage, iter_steps
from jaxort.ops import registry
from jaxort.options import Options, check_choice
from jaxort.ort import providers
from jaxort.ort.session import InferenceSession
from jaxort.passes import inlining
from jaxort.runtime import disk_cache
from jaxort.runtime.profiling import Profile

__all__ = [
    "KernelInfo",
    "ModelInfo",
    "OperatorSchema",
    "SessionInspector",
    "StageInfo",
    "ValueInfo",
    "check_tensor_size",
    "describe_model",
    "export_cache",
    "get_cpu_target",
    "get_cpu_thread_count",
    "get_operator_schema",
    "open_atomically",
    "read_model",
    "write_model",
]


class ValueInfo(NamedTuple):
    """A graph input or output. Unlike in a `NodeArg`, `shape` is None if the rank is unknown."""

    name: str
    type: str
    element_type: ir.DataType
    shape: tuple[int | str | None, ...] | None


class StageInfo(NamedTuple):
    """A compiled program, or a sequence of host nodes between two programs."""

    where: Literal["host", "device"]
    step_names: tuple[str, ...]


class KernelInfo(NamedTuple):
    """An operator whose steps call a jaxort kernel if it supports their dtypes and shapes."""

    operator: str
    step_count: int
    fused_node_count: int


class OperatorSchema(NamedTuple):
    input_names: Sequence[str]
    attribute_names: Sequence[str]


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """The result of `describe_model`. The last three fields are empty if an operator is missing."""

    opsets: Mapping[str, int]
    inputs: Sequence[ValueInfo]
    outputs: Sequence[ValueInfo]
    missing_operators: Mapping[str, Sequence[str | None]]  # Node names, by operator.
    placement: Mapping[str, Placement] = dataclasses.field(default_factory=dict)
    stages: Sequence[StageInfo] = ()
    kernels: Sequence[KernelInfo] = ()


class SessionInspector:
    """Exposes the device, the memory usage and the profile of an `InferenceSession`."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    @property
    def inputs(self) -> list[ValueInfo]:
        return list(map(_describe_port, self._session._loaded.inputs))

    @property
    def device(self) -> jax.Device:
        return self._session._selection.devices.local_device

    @property
    def is_quantized(self) -> bool:
        return self._session._loaded.quantizes

    def measure_device_memory(self) -> int:
        """Returns the peak bytes allocated on `device`, or 0 if it is a CPU."""
        return self._session._selection.devices.measure_peak_bytes()

    def estimate_program_memory(self) -> int | None:
        """Returns XLA's estimate of the bytes that the largest program needs, or None if none."""
        stages = self._session._loaded.executor.program_caches.values()
        usages = [program.executable.memory_analysis() for stage in stages for program in stage]
        return max(
            (
                usage.argument_size_in_bytes
                + usage.output_size_in_bytes
                + usage.temp_size_in_bytes
                - usage.alias_size_in_bytes
                for usage in filter(None, usages)
            ),
            default=None,
        )

    @contextlib.contextmanager
    def record_profile(self) -> Iterator[list[dict[str, Any]]]:
        """Yields a list that receives the Chrome trace events of the calls inside the block."""
        session, previous = self._session, self._session._profile
        session._profile = profile = Profile(session.get_providers()[0])
        try:
            yield profile.events
        finally:
            session._profile = previous


def describe_model(
    source: ModelSource,
    provider: str = providers.CPU,
    **options: Any,  # noqa: ANN401
) -> ModelInfo:
    """Returns how the model would run on `provider`, without compiling it or uploading weights.

    `options` are the keyword options of `InferenceSession`.
    """
    check_choice("provider", provider, providers.PLATFORMS)
    model = loader.load_model(source)
    inlining.inline_functions(model)
    info = ModelInfo(
        opsets=dict(model.opset_imports),
        inputs=[
            _describe_port(nodes.create_port(x))
            for x in model.graph.inputs
            if not x.is_initializer()
        ],
        outputs=[_describe_port(nodes.create_port(y)) for y in model.graph.outputs],
        missing_operators=validation.find_missing_operators(model.graph),
    )
    if info.missing_operators:
        return info
    built = pipeline.lower_model(model, Options(**options), providers.PLATFORMS[provider])
    return dataclasses.replace(
        info,
        outputs=list(map(_describe_port, built.outputs)),
        placement=built.placement,
        stages=list(map(_describe_stage, built.plan.stages)),
        kernels=[] if options.get("kernels") == "xla" else _count_kernels(built.plan.stages),
    )


def read_model(source: ModelSource) -> ir.Model:
    """Returns the model as onnx-ir, with its functions inlined and its structure validated."""
    model = loader.load_model(source)
    inlining.inline_functions(model)
    return pipeline.copy_model(model)


def write_model(model: ir.Model, path: str | os.PathLike) -> None:
    """Writes a model from `read_model` as standard ONNX, and leaves `model` unchanged."""
    serialization.save_model(model.clone(), path)


def get_operator_schema(domain: str, op_type: str, opset: int) -> OperatorSchema:
    """Returns the input and attribute names that jaxort's implementation of an operator accepts."""
    operator = registry.find_operator(domain, op_type, opset)
    if operator is None:
        raise errors.NotImplemented(
            f"There is no operator {op_type!r} in domain {domain!r} at opset {opset}."
        )
    parameters = operator.signature.parameters.values()
    keywords = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    return OperatorSchema(operator.input_names, sorted(keywords - operator.reserved_keywords))


def get_cpu_target() -> str | None:
    """Returns the instruction set of the Pallas CPU kernels, or None if this CPU is unsupported."""
    target = pallas_cpu.get_host_target()
    return target.name if target else None


def get_cpu_thread_count() -> int:
    """Returns the number of threads that the Pallas CPU kernels use by default."""
    return pallas_cpu.get_host_thread_count()


@contextlib.contextmanager
def export_cache(
    directory: str | os.PathLike[str], target: str | None = None, thread_count: int | None = None
) -> Iterator[CacheConfig]:
    """Yields the `cache` option of a session whose programs other machines will load.

    The block changes the target and the thread count of the whole process, so it must create the
    session and warm it up, and no other session may run meanwhile.

    Args:
        directory: The output directory. It is created if necessary.
        target: The instruction set, which this CPU must support. By default its best.
        thread_count: The number of threads to plan for. By default this machine's.
    """
    if thread_count is not None and thread_count < 1:
        raise errors.InvalidArgument(f"thread_count must be positive, but is {thread_count}.")
    with pallas_cpu.override_host(target, thread_count):
        config = CacheConfig(directory=directory, max_bytes=sys.maxsize, is_export=True)
        disk_cache.open_cache(config, tuple)  # An unusable directory raises before any compilation.
        yield config


def check_tensor_size(shape: Sequence[int], itemsize: int) -> None:
    """Raises `MemoryError` if a tensor exceeds the largest memory or the limit on an axis."""
    limits.check_tensor_size(shape, itemsize)


def open_atomically(path: str | os.PathLike) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Opens a binary file that replaces `path` when the block exits without an exception."""
    return serialization.open_atomically(Path(path))


def _describe_port(port: Port) -> ValueInfo:
    return ValueInfo(port.name, port.type_name, ir.DataType(port.element_type), port.shape)


def _describe_stage(stage: Stage) -> StageInfo:
    steps = [step for step in stage.steps if stage.on_host or not step.on_host] or stage.steps
    return StageInfo("host" if stage.on_host else "device", tuple(step.name for step in steps))


def _count_kernels(stages: Sequence[Stage]) -> list[KernelInfo]:
    steps = [
        step for step in iter_steps(stages) if not step.on_host and step.operator.may_call_kernel
    ]
    step_counts = collections.Counter(step.operator.name for step in steps)
    fused_counts = collections.Counter(
        step.operator.name for step in steps for _ in step.fused_node_names
    )
    return [
        KernelInfo(name, count, fused_counts[name]) for name, count in step_counts.most_common()
    ]
