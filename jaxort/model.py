"""`Model`, which exposes an ONNX model as a JAX function and a pytree."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax.experimental import multihost_utils

from jaxort import errors, host_resources, pipeline
from jaxort.data_types import DataType
from jaxort.graph import loader, nodes, serialization
from jaxort.graph.interface import ModelSource, Placement, Port
from jaxort.kernels import backends
from jaxort.lowering.steps import RNG_STATE_SLOT, Slot
from jaxort.lowering.weight_transforms import WeightTransform
from jaxort.ops import rng
from jaxort.ops.common import check_range, map_tensors, to_device
from jaxort.options import Options
from jaxort.runtime import devices, weights
from jaxort.runtime.compiler_options import CompilerOptions
from jaxort.runtime.devices import Devices
from jaxort.runtime.executor import Executor
from jaxort.runtime.model_function import ModelFunction
from jaxort.shapes.padding import PaddedArray
from jaxort.typing import Array, PyTree

Sharding = jax.sharding.Sharding


class _ModelDefinition:
    """The static part of a `Model`: its pytree's auxiliary data, which is compared by identity.

    Weights that take at least half of the device's memory are uploaded lazily, since the caller may
    shard them instead.
    """

    def __init__(
        self,
        original: ir.Model,
        built: pipeline.LoweredModel,
        options: Options,
        device_set: Devices,
    ) -> None:
        self.original, self.built = original, built
        context = options.make_context(device_set.local_device.platform)
        self.executor = Executor(
            built.plan,
            {},
            context,
            device_set,
            CompilerOptions(),
            options.cache,
            options.choose_compile_mode(device_set),
        )
        self.function = ModelFunction(
            self.executor, built.weight_transforms, is_quantized=built.is_quantized
        )
        self._parameters: dict[bool, dict[str, jax.Array]] = {}  # By x64 mode.
        self._weights_fit_32_bits = False
        if 2 * sum(
            x.nbytes for x in built.parameters.values()
        ) < host_resources.get_device_memory_bytes(device_set.local_device):
            self.weights  # noqa: B018

    def read_trainable_arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        for name in self.built.trainable_names:
            yield name, nodes.to_array(self.built.parameters[name])

    def get_parameters(self) -> dict[str, jax.Array]:
        if (mode := jax.enable_x64.value) not in self._parameters:
            with jax.ensure_compile_time_eval():
                arrays = self.read_trainable_arrays()
                self._parameters[mode] = {name: jnp.array(x) for name, x in arrays}
        return self._parameters[mode]

    @functools.cached_property
    def fixed_weights(self) -> dict[Slot, PyTree]:
        return self._upload_weights(
            [
                transform
                for transform in self.built.weight_transforms
                if transform not in self.function.parameter_transforms
            ]
        )

    @functools.cached_property
    def weights(self) -> dict[Slot, PyTree]:
        self.executor.weights = self.fixed_weights | self._upload_weights(
            self.function.parameter_transforms
        )
        return self.executor.weights

    def check_weights_fit_32_bits(self) -> None:
        if not self._weights_fit_32_bits:
            for value in (
                v for transform in self.built.weight_transforms for v in transform.sources.values()
            ):
                if value.dtype and value.dtype.itemsize == 8:
                    check_range(nodes.read_initializer(value), f"The initializer {value.name!r}")
            self._weights_fit_32_bits = True

    def drop_weights(self) -> None:
        self.executor.weights, self.executor.program_caches = {}, {}
        vars(self).pop("weights", None)

    def _upload_weights(self, transforms: Sequence[WeightTransform]) -> dict[Slot, PyTree]:
        uploaded = weights.upload_weights(transforms, self.executor.context, self.executor.devices)
        # 64-bit weights stay NumPy arrays, so that they follow each caller's x64 mode.
        return jax.tree.map(lambda x: np.asarray(x) if x.dtype.itemsize == 8 else x, uploaded)


@jax.tree_util.register_pytree_node_class
class Model:
    """Calls an ONNX model on arrays, given by position or by name. `load` creates it.

    Several outputs are returned as a tuple, in the graph's order. Random operators use `key=`. The
    model is a pytree whose leaves are its packed weights: if it is an argument of a jitted
    function, the weights are arguments too, and not constants.
    """

    def __init__(
        self, definition: _ModelDefinition, weights: Mapping[Slot, PyTree] | None = None
    ) -> None:
        # `weights` is None for the original weights.
        self._definition, self._weights = definition, weights

    def __call__(self, /, *inputs: PyTree, **named_inputs: PyTree) -> PyTree:
        return self._run_model(None, inputs, named_inputs)

    @property
    def params(self) -> dict[str, jax.Array]:
        """The file's trainable float weights, by name."""
        self._require_original_weights()
        return dict(self._definition.get_parameters())

    def sharded_params(
        self, sharding_for: Callable[[str, tuple[int, ...]], Sharding]
    ) -> dict[str, jax.Array]:
        """Returns `params`, each loaded directly into `sharding_for(name, shape)`.

        The model frees its own copy of the weights, until it is next called without `apply`.
        """
        self._require_original_weights()
        self._definition.drop_weights()
        arrays = self._definition.read_trainable_arrays()
        return {name: devices.put_sharded(x, sharding_for(name, x.shape)) for name, x in arrays}

    def apply(
        self, params: Mapping[str, Array], /, *inputs: PyTree, **named_inputs: PyTree
    ) -> PyTree:
        """Calls the model with `params` in place of all of `self.params`."""
        self._check_params(params, required=self._definition.built.trainable_names)
        return self._run_model(dict(params), inputs, named_inputs)

    def save(self, path: str | os.PathLike, params: Mapping[str, Array] | None = None) -> None:
        """Writes the loaded model as standard ONNX, with `params` in place of those weights.

        A weight that `params` lacks keeps the file's value. The write is atomic. With several
        processes, all must call this method, and process 0 writes.
        """
        model, replacements = self._definition.original.clone(), {}
        built = self._definition.built
        if params is None or set(built.trainable_names) - params.keys():
            self._require_original_weights()
        self._check_params(params := params or {})
        for name, initializer in built.parameters.items():  # All processes gather in this order.
            if name in params:
                replacements[id(initializer)] = _to_initializer(params[name], initializer)
        for graph in model.graphs():
            for value in graph.initializers.values():
                value.const_value = replacements.get(id(value.const_value), value.const_value)
        if jax.process_index() == 0:
            serialization.save_model(model, path)

    def placement(self) -> dict[str, Placement]:
        """Returns each node's placement and the reason for it, by node name."""
        return dict(self._definition.built.placement)

    def _require_original_weights(self) -> None:
        if self._weights is not None:
            raise ValueError(
                "This copy of the model has been through a JAX transformation, so its weights may "
                "no longer be the file's. Take `params` from what `jaxort.load` returned."
            )

    def _check_params(self, params: Mapping[str, Array], required: Collection[str] = ()) -> None:
        expected = self._definition.built.parameters
        missing = sorted(set(required) - params.keys())
        unknown = sorted(params.keys() - expected.keys())
        if missing or unknown:
            raise errors.InvalidArgument(
                f"params must match model.params, but lacks {missing} and adds {unknown}."
            )
        for name, x in params.items():
            port = Port(name, DataType(expected[name].dtype), tuple(expected[name].shape.numpy()))
            _check_in_x64_mode(port, x)

    def _run_model(
        self,
        params: dict[str, Array] | None,
        inputs: Sequence[PyTree],
        named_inputs: dict[str, PyTree],
    ) -> PyTree:
        definition = self._definition
        executor, ports = definition.executor, definition.built.inputs
        has_key_input = "key" in [port.name for port in ports[len(inputs) :]]
        key = None if has_key_input else named_inputs.pop("key", None)
        feeds, model_weights = _bind_inputs(ports, inputs, named_inputs), self._weights
        if model_weights is None:
            model_weights = definition.weights if params is None else definition.fixed_weights
        is_direct = self._weights is params is key is None
        if is_direct and all(
            _supports_direct_call(x, executor.devices) for x in jax.tree.leaves(feeds)
        ):
            with jax.enable_x64(True):
                feeds = [
                    port.map_tensors(_widen_feed, x) for port, x in zip(ports, feeds, strict=True)
                ]
                outputs = executor.run(feeds, executor.plan.outputs)
        else:
            if not jax.enable_x64.value:
                definition.check_weights_fit_32_bits()
                for port, x in zip(ports, feeds, strict=True):
                    port.map_tensors(_check_fits_32_bits, x)
            rng_state = {} if key is None else {RNG_STATE_SLOT: rng.convert_key_to_rng_state(key)}
            outputs = definition.function({**model_weights, **rng_state}, params, feeds)
        outputs = map_tensors(functools.partial(_convert_output, executor.devices), outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def tree_flatten(self) -> tuple[tuple[PyTree], _ModelDefinition]:
        return (
            self._definition.weights if self._weights is None else self._weights,
        ), self._definition

    @classmethod
    def tree_unflatten(cls, definition: _ModelDefinition, children: Sequence[PyTree]) -> "Model":
        return cls(definition, *children)

    def __repr__(self) -> str:
        built = self._definition.built
        inputs, outputs = ([port.name for port in ports] for ports in (built.inputs, built.outputs))
        return f"Model(inputs={inputs}, outputs={outputs})"


def _to_initializer(x: Array, original: ir.TensorProtocol) -> ir.TensorProtocol:
    """Converts `x` to the dtype of `original`.

    A float64 element that JAX's 32-bit mode has only rounded gets its original value back.
    """
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = multihost_utils.process_allgather(x, tiled=True)
    values, dtype = np.asarray(x), original.dtype.numpy()
    if values.dtype != dtype:
        values = np.where(
            values == nodes.to_array(original).astype(values.dtype),
            nodes.to_array(original),
            values,
        )
    return ir.tensor(values.astype(dtype, copy=False))


def _convert_output(device_set: Devices, y: Array | PaddedArray) -> Array:
    if not isinstance(y, np.ndarray) and y.dtype != jax.dtypes.canonicalize_dtype(y.dtype):
        narrowed = _convert_output(device_set, np.asarray(y))
        return (
            narrowed
            if device_set.is_default
            else devices.put_sharded(np.asarray(narrowed), device_set.replicated_sharding)
        )
    if isinstance(y, PaddedArray):
        return devices.put_sharded(np.asarray(y), device_set.replicated_sharding)
    if not isinstance(y, np.ndarray):
        return y
    is_host_only = y.dtype == object or ir.DataType.from_numpy(y.dtype) in nodes.HOST_ONLY_DTYPES
    return y.copy() if is_host_only else to_device(y.copy())


def _supports_direct_call(x: Array, device_set: Devices) -> bool:
    """Returns whether the executor can take `x` as it is, without tracing."""
    if isinstance(x, jax.core.Tracer):
        return False
    return (
        not isinstance(x, jax.Array)
        or device_set.contains_array(x)
        or (device_set.is_multi_device and len(x.devices()) == 1)
    )


def _bind_inputs(
    ports: Sequence[Port], inputs: Sequence[PyTree], named_inputs: Mapping[str, PyTree]
) -> list[PyTree]:
    names = [port.name for port in ports]
    if len(inputs) > len(names) or named_inputs.keys() != set(names[len(inputs) :]):
        raise errors.InvalidArgument(
            f"The model takes the inputs {names}, but got {len(inputs)} by position "
            f"and {list(named_inputs)} by name."
        )
    feeds = [*inputs, *(named_inputs[name] for name in names[len(inputs) :])]
    return [port.map_tensors(_convert_feed, feed) for port, feed in zip(ports, feeds, strict=True)]


def _convert_feed(port: Port, feed: object) -> Array:
    x = feed if isinstance(feed, jax.Array) else port.as_array(feed)
    _check_in_x64_mode(port, x)
    return x


def _check_in_x64_mode(port: Port, x: Array) -> None:
    """Validates `x`. Unless x64 is enabled, a 64-bit dtype and its 32-bit counterpart match."""
    if jax.enable_x64.value or "O" in (x.dtype.kind, port.dtype.kind):
        return port.validate_array(x, port.dtype)
    narrow = jax.dtypes.canonicalize_dtype(port.dtype)
    port.validate_array(
        x, x.dtype if jax.dtypes.canonicalize_dtype(x.dtype) == narrow else port.dtype
    )


def _widen_feed(port: Port, x: Array) -> Array:
    """Casts `x` to the port's dtype, which a direct call uses regardless of the x64 mode."""
    return x if x.dtype == port.dtype else x.astype(port.dtype)


def _check_fits_32_bits(port: Port, x: Array) -> None:
    if isinstance(x, np.ndarray):
        check_range(x, f"The input {port.name!r}")


def load(
    model: ModelSource,
    *,
    outputs: Sequence[str] | None = None,
    **options: Any,  # noqa: ANN401
) -> Model:
    """Loads an ONNX model, from a path, bytes or a `ModelProto`.

    Args:
        model: The model.
        outputs: The names of graph values to compute instead of the model's declared outputs.
        **options: The options of `InferenceSession`: see docs/session.md.
            By default it runs on JAX's default device, or where its inputs are.
    """
    parsed_options, original = (
        Options(**options),
        loader.load_external_data(loader.load_model(model)),
    )
    with jax.ensure_compile_time_eval():
        backends.initialize_backends()
        device_set = Devices(
            tuple(parsed_options.devices or jax.device_put(np.zeros(())).devices()),
            is_default=not parsed_options.devices,
        )
        platform = device_set.local_device.platform
        built = pipeline.lower_model(
            pipeline.copy_model(original), parsed_options, platform, outputs=outputs
        )
    return Model(_ModelDefinition(original, built, parsed_options, device_set))
