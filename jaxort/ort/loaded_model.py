"""A session's model, once it is built or loaded from the model cache."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxort import errors
from jaxort.cuda.arrays import CudaArray
from jaxort.graph.interface import Placement, Port
from jaxort.lowering.steps import Slot
from jaxort.ops.context import LoweringContext
from jaxort.options import Options
from jaxort.ort.providers import ProviderSelection
from jaxort.ort.settings import SessionOptions
from jaxort.ort.values import OrtValue
from jaxort.runtime.executor import Executor
from jaxort.runtime.model_cache import PreparedModel
from jaxort.runtime.program_cache import CompileMode
from jaxort.shapes import padding
from jaxort.typing import PyTree


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Interface(NamedTuple):
    """What a session reports about its model."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    placement: Mapping[str, Placement]
    is_quantized: bool
    metadata: ModelMetadata


def make_context(
    session_options: SessionOptions, options: Options, selection: ProviderSelection
) -> LoweringContext:
    if not selection.allows_tensorfloat32 and options.precision is None:
        options = dataclasses.replace(options, precision="float32")
    thread_count = max(session_options.intra_op_num_threads, 0) or None
    return options.make_context(selection.platform, thread_count=thread_count, may_compress=True)


# Rebuilds the model with the named initializers as inputs.
type OverrideLoader = Callable[[frozenset[str]], LoadedModel]


class LoadedModel:
    """A model that is built and uploaded to a device. It holds no reference to the source file."""

    def __init__(
        self,
        model: PreparedModel[Interface],
        session_options: SessionOptions,
        options: Options,
        selection: ProviderSelection,
    ) -> None:
        devices, (interface, plan, device_weights) = selection.devices, model
        context = make_context(session_options, options, selection)
        # The model cache pickles `interface` on another thread, so what can change is copied.
        self.inputs, self.outputs, self.overridable, self.metadata = copy.deepcopy(
            (interface.inputs, interface.outputs, interface.overridable, interface.metadata)
        )
        self.input_names = dict.fromkeys(port.name for port in self.inputs).keys()
        self.placement, self.quantizes = interface.placement, interface.is_quantized
        mode = options.choose_compile_mode(devices)
        if session_options.use_deterministic_compute:
            mode = CompileMode.DETERMINISTIC
        self.executor = Executor(
            plan,
            device_weights,
            context,
            devices,
            selection.compiler_options,
            options.cache,
            mode,
        )
        self._slots = dict(zip((port.name for port in self.outputs), plan.outputs, strict=True))

    def get_output_slots(self, output_names: Sequence[str] | None) -> Sequence[Slot]:
        if not output_names:
            return self.executor.plan.outputs
        if isinstance(output_names, str) or not self._slots.keys() >= set(output_names):
            raise errors.InvalidArgument(
                f"output_names must be a list drawn from {list(self._slots)}, "
                f"but is {output_names!r}."
            )
        return [self._slots[name] for name in output_names]

    def map_to_slots[T](self, by_output_name: Mapping[str, T]) -> dict[Slot, T]:
        """Rekeys `by_output_name` by slot. Returns an empty dict if two names share a slot."""
        by_slot = {self._slots[name]: x for name, x in by_output_name.items()}
        return by_slot if len(by_slot) == len(by_output_name) else {}

    def convert_feed(self, port: Port, feed: PyTree) -> PyTree:
        """Validates and converts `feed` for `port`. A device tensor stays on a device."""
        feed = feed._content if isinstance(feed, OrtValue) else feed
        if type(feed) is np.ndarray and port.is_exact_match(feed):
            return feed
        if type(feed) is CudaArray and port.is_exact_match(feed):
            return self.executor.devices.move_array(feed)
        if port.containers:
            return port.map_tensors(Port.prepare_feed, feed)
        if not isinstance(feed, CudaArray | padding.PaddedArray | jax.Array):
            return port.prepare_feed(feed)
        port.validate_array(feed, port.dtype)
        return self.executor.devices.move_array(feed)
