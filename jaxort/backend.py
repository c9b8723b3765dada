"""jaxort as an ONNX backend. `onnx.backend.test.BackendTest` takes this module or `Backend`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from jaxort import errors
from jaxort.graph.interface import ModelSource
from jaxort.ort import providers
from jaxort.ort.session import InferenceSession
from jaxort.typing import PyTree

_PROVIDERS = {platform.upper(): name for platform, name in providers.PROVIDERS_BY_PLATFORM.items()}


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._outputs_type = base.namedtupledict("Outputs", [y.name for y in session.get_outputs()])

    def run(self, inputs: PyTree, **kwargs: object) -> tuple[PyTree, ...]:
        """Takes a mapping, a sequence or one array. Returns outputs indexed by position or name."""
        if not isinstance(inputs, Mapping):
            names = [x.name for x in self.session.get_inputs()]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise errors.InvalidArgument(
                    f"The model takes the inputs {names}, but got {len(inputs)}."
                )
            inputs = dict(zip(names, inputs, strict=True))
        return self._outputs_type(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _PROVIDERS.get(device.partition(":")[0]) in providers.get_available_providers()

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> BackendRep:  # noqa: ANN401
        """Passes `kwargs` to `InferenceSession`, except the test runner's `rtol` and `atol`."""
        if not cls.supports_device(device):
            raise errors.InvalidArgument(f"There is no device {device!r} here.")
        platform, _, device_id = device.partition(":")
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        provider = _PROVIDERS[platform], {"device_id": device_id or 0}
        return BackendRep(InferenceSession(model, providers=[provider], **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: PyTree,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,  # noqa: ANN401
    ) -> tuple[PyTree, ...]:
        """Runs `node` in the latest opset of its domain, unless `opset_version` is given."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        graph_inputs = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in arrays.items()
        ]
        graph_outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        _, latest_version = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", latest_version))
        graph = onnx.helper.make_graph([node], node.op_type, graph_inputs, graph_outputs)
        return cls.run_model(
            onnx.helper.make_model(graph, opset_imports=[opset]), arrays, device, **kwargs
        )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
