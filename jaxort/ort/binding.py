"""IOBinding, which binds a run's inputs and outputs to memory in advance."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxort import errors
from jaxort.addresses import view_host_memory
from jaxort.cuda.arrays import CudaArray
from jaxort.ort import values
from jaxort.ort.values import ElementType, OrtDevice, OrtValue
from jaxort.typing import PyTree

if TYPE_CHECKING:
    from jaxort.ort.session import InferenceSession


class IOBinding:
    def __init__(self, session: "InferenceSession") -> None:
        self._input_names = [
            x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())
        ]
        self._output_names = [y.name for y in session.get_outputs()]
        self._get_device = functools.cache(OrtDevice.make)
        self._inputs: dict[str, OrtValue] = {}
        # An output that is bound to a device gets a new OrtValue in each run.
        self._targets: dict[str, OrtValue | OrtDevice] = {}
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds `buffer_ptr`, which each run reads, so it must stay valid while it is bound."""
        device = self._get_device(device_type, device_id)
        self.bind_ortvalue_input(name, _wrap_pointer(buffer_ptr, shape, element_type, device))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, "inputs", self._input_names)
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output. Without `buffer_ptr`, each run allocates a new value on the device."""
        _check_name(name, "outputs", self._output_names)
        device = self._get_device(device_type, device_id)
        if buffer_ptr is None:
            self._targets[name] = device
            self._outputs.pop(name, None)
        else:
            self.bind_ortvalue_output(name, _wrap_pointer(buffer_ptr, shape, element_type, device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        _check_name(name, "outputs", self._output_names)
        self._targets[name] = self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """Returns the outputs in the order in which they were first bound."""
        if self._outputs.keys() != self._targets.keys() or not self._targets:
            raise errors.Fail("The binding has no outputs yet: bind some, and run it.")
        return [self._outputs[name] for name in self._targets]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[PyTree]:
        return [value._copy_to_host() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Waits for all streams of the inputs' GPUs. A run waits only for the default stream."""
        for context in {value._device.context for value in self._inputs.values()}:
            if context:
                context.synchronize()

    def synchronize_outputs(self) -> None:
        """Does nothing, because a run returns only after its outputs are written."""

    def _execute_bound(self, execute: Callable[..., list[PyTree]]) -> None:
        """Validates every output before it writes any, since a target may alias an input."""
        if not self._targets:
            raise errors.InvalidArgument(
                f"The binding has none of the outputs {self._output_names}."
            )
        destinations = {
            name: target._content if target._device.name == "tpu" else target._get_memory()
            for name, target in self._targets.items()
            if isinstance(target, OrtValue)
        }
        fetched = [
            name
            for name, target in self._targets.items()
            if (target._device if isinstance(target, OrtValue) else target).name == "cpu"
        ]
        results = execute(
            list(self._targets), self._inputs, fetched=fetched, destinations=destinations
        )
        outputs, pending_writes = {}, []
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            if not isinstance(target, OrtValue):
                outputs[name] = values.wrap_result(result, target)
                continue
            outputs[name] = target
            if result is not destinations[name]:
                target._check_assignable(result, f"the memory bound to the output {name!r}")
                pending_writes.append((name, target, values.wrap_result(result, target._device)))
        for name, target, value in pending_writes:
            target._write_tensor(value._content, name)
        self._outputs = outputs


def _check_name(name: str, kind: str, names: Sequence[str]) -> None:
    if name not in names:
        raise errors.InvalidArgument(f"The model has the {kind} {list(names)}, and no {name!r}.")


def _wrap_pointer(
    address: int, sizes: Sequence[int] | None, element_type: ElementType | None, device: OrtDevice
) -> OrtValue:
    """Returns an OrtValue that aliases the caller's memory at `address`."""
    if sizes is None or element_type is None:
        raise errors.InvalidArgument("buffer_ptr requires both element_type and shape.")
    shape, dtype = tuple(map(int, sizes)), values.to_numpy_dtype(element_type)
    if (
        min(shape, default=0) < 0
        or dtype.kind in "OU"
        or device.name == "tpu"
        or not (address or 0 in shape)
    ):
        raise errors.InvalidArgument(
            f"Cannot bind a tensor of {dtype}{list(shape)} at {address:#x} on the {device.name}."
        )
    if device.context:
        return OrtValue(CudaArray(device.context, address, dtype, shape, shape), device)
    return OrtValue(view_host_memory(address, shape, dtype) if address else np.empty(shape, dtype))
