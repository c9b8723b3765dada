"""Benchmark cases. A case is one node, with a generator or a constant for each input."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike

from jaxort import errors, tooling

Shape = tuple[int, ...]
InputGenerator = Callable[[np.random.Generator, Shape], ArrayLike]

# A case uses the first of these opsets that defines its operator.
_OPSETS = range(21, onnx.defs.onnx_opset_version() + 1)
_IR_VERSION = 10
_MAX_DISPLAYED_ELEMENTS = 8  # Attributes and constants with more elements are abbreviated.


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """A randomly generated input: an initializer if `is_weight`, and otherwise a feed."""

    shape: Shape
    dtype: np.dtype
    generator: InputGenerator
    is_weight: bool = False
    value: np.ndarray | None = None  # Set if the contents are fixed.

    def generate_array(self, rng: np.random.Generator) -> np.ndarray:
        tooling.check_tensor_size(self.shape, 8)
        return np.asarray(self.generator(rng, self.shape)).astype(self.dtype, order="C")


def make_floats(*shape: int, within: tuple[float, float] | None = None) -> TensorSpec:
    """Returns a float32 input that is uniform in the range `within`, or by default normal."""

    def draw_floats(rng: np.random.Generator, shape: Shape) -> np.ndarray:
        return rng.uniform(*within, shape) if within else rng.standard_normal(shape, np.float32)

    return TensorSpec(shape, np.dtype(np.float32), draw_floats)


def make_integers(
    *shape: int, dtype: DTypeLike = np.int64, within: tuple[int, int] | None = None
) -> TensorSpec:
    """Returns an input in the half-open range `within`, by default the whole range of `dtype`."""
    low, high = within or (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    return TensorSpec(shape, np.dtype(dtype), lambda rng, shape: rng.integers(low, high, shape))


def make_booleans(*shape: int) -> TensorSpec:
    return make_integers(*shape, dtype=bool, within=(0, 2))


def make_fixed_feed(value: ArrayLike) -> TensorSpec:
    """Returns a feed of fixed integers. A constant input would get the node constant-folded."""
    x = np.asarray(value, np.int64)
    return TensorSpec(x.shape, x.dtype, lambda rng, shape: np.resize(x, shape), value=x)


def as_initializer(tensor: TensorSpec) -> TensorSpec:
    return dataclasses.replace(tensor, is_weight=True)


def make_weight(*shape: int, within: tuple[float, float] = (-0.1, 0.1)) -> TensorSpec:
    return as_initializer(make_floats(*shape, within=within))


@dataclasses.dataclass(frozen=True)
class Case:
    """A single node to benchmark.

    Attributes:
        operator: The operator's name, prefixed with its domain unless that is the standard one.
        inputs: Each is a `Tensor`, None, a constant, or a function from the case to a constant.
        variant: A label that distinguishes the case from the operator's other cases.
        dtype: The dtype of the constants that are Python floats.
        tolerance: The allowed difference from onnxruntime, if the dtype's default is too strict.
        has_gradient: False if the node is not differentiable despite float inputs and outputs.
    """

    operator: str
    inputs: Sequence[object]
    attributes: Mapping[str, Any]
    variant: str = ""
    outputs: int = 1
    opset: int | None = None
    dtype: np.dtype = dataclasses.field(default=np.dtype(np.float32))
    tolerance: float = 0
    is_random: bool = False
    has_gradient: bool = True
    category: str = ""
    size: str = ""

    def with_fields(self, **changes: Any) -> "Case":  # noqa: ANN401
        return dataclasses.replace(self, **changes)

    @property
    def operator_key(self) -> tuple[str, str]:
        """The domain and the name of the operator."""
        domain, _, name = self.operator.rpartition(".")
        return domain, name

    def build_model(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        """Returns the model and its feeds. Both are deterministic."""
        rng, helper = np.random.default_rng(0), onnx.helper
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        feeds: dict[str, np.ndarray] = {}
        weights: dict[str, np.ndarray] = {}
        for name, x in zip(names, self.inputs, strict=True):
            if isinstance(x, TensorSpec):
                (weights if x.is_weight else feeds)[name] = x.generate_array(rng)
            elif x is not None:
                weights[name] = self._evaluate_constant(x)
        while names and not names[-1]:
            names.pop()
        (domain, name), outputs = self.operator_key, [f"y{i}" for i in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(name, names, outputs, name, domain=domain, **self.attributes)],
            name,
            [
                helper.make_tensor_value_info(
                    key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for key, x in feeds.items()
            ],
            list(map(helper.make_empty_tensor_value_info, outputs)),
            [onnx.numpy_helper.from_array(x, key) for key, x in weights.items()],
        )
        opsets = [helper.make_opsetid(*opset) for opset in self._get_opsets().items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION), feeds

    def describe_inputs(self) -> str:
        def describe_input(source: object) -> str:
            x = source if isinstance(source, TensorSpec) else self._evaluate_constant(source)
            value = x.value if isinstance(x, TensorSpec) else x
            if (
                value is not None
                and value.shape == x.shape
                and value.size <= _MAX_DISPLAYED_ELEMENTS
            ):
                return _format_abbreviated(value.tolist())
            return (
                f"{'string' if x.dtype == object else x.dtype}({_format_abbreviated(x.shape, 'x')})"
            )

        return " ".join(describe_input(x) for x in self.inputs if x is not None)

    def describe_attributes(self) -> str:
        return " ".join(
            f"{name}={_format_abbreviated(x)}" for name, x in sorted(self.attributes.items())
        )

    def with_dtype(self, dtype: np.dtype) -> "Case":
        """Returns the case with `dtype` instead of float32."""

        def convert_input(x: object) -> object:
            if not isinstance(x, TensorSpec) or x.dtype != np.float32:
                return x
            generator = (
                make_integers(within=(1, 100)).generator if dtype.kind in "iu" else x.generator
            )
            return dataclasses.replace(x, dtype=dtype, generator=generator)

        return self.with_fields(inputs=list(map(convert_input, self.inputs)), dtype=dtype)

    def with_changes(self, changes: Mapping[str, Any]) -> "Case":
        """Returns a custom case. `changes` is one of the `inputs` of `run_performance_test`."""
        domain, name = self.operator_key
        schema = tooling.get_operator_schema(domain, name, self._get_opsets()[domain])
        inputs, attributes = list(self.inputs), dict(self.attributes)
        if "shapes" in changes:
            inputs = _with_shapes(inputs, changes["shapes"])
        for key, value in changes.items():
            if key in schema.input_names:
                position = schema.input_names.index(key)
                inputs += [None] * (position + 1 - len(inputs))
                inputs[position] = value
            elif key in schema.attribute_names:
                attributes[key] = value
            elif key != "shapes":
                raise errors.InvalidArgument(
                    f"{self.operator} has no {key!r}. Its inputs are {schema.input_names}, and "
                    f"its attributes are {schema.attribute_names}."
                )
        attributes = {key: value for key, value in attributes.items() if value is not None}
        return self.with_fields(inputs=inputs, attributes=attributes, size="custom")

    def _evaluate_constant(self, value: object) -> np.ndarray:
        x = np.asarray(value := value(self) if callable(value) else value)
        is_typed = isinstance(value, np.ndarray | np.generic)
        return x if is_typed or x.dtype.kind != "f" else x.astype(self.dtype)

    def _get_opsets(self) -> dict[str, int]:
        domain, name = self.operator_key
        if domain:
            return {"": _OPSETS[0], domain: self.opset or 1}
        return {"": self.opset or next(n for n in _OPSETS if onnx.defs.has(name, n))}


def make_case(operator: str, *inputs: object, **attributes: object) -> Case:
    return Case(operator, inputs, attributes)


def make_cases(operators: str, *inputs: object, **attributes: object) -> list[Case]:
    """Returns the same case for each of the space-separated `operators`."""
    return [make_case(operator, *inputs, **attributes) for operator in operators.split()]


def _with_shapes(inputs: Sequence[object], shapes: Sequence[Sequence[int]]) -> list[object]:
    """Returns `inputs` with `shapes` assigned to its tensors in order.

    A tensor without a shape is omitted. Each surplus shape adds a copy of the last tensor.
    """
    with errors.wrap_errors(
        errors.InvalidArgument, f"shapes must be like [(2, 3)], not {shapes!r}"
    ):
        remaining = [np.broadcast_shapes(tuple(shape)) for shape in shapes]
    new_inputs, last_tensor = [], make_floats()
    for x in inputs:
        if isinstance(x, TensorSpec):
            last_tensor, x = (
                x,
                dataclasses.replace(x, shape=remaining.pop(0)) if remaining else None,
            )
        new_inputs.append(x)
    return new_inputs + [dataclasses.replace(last_tensor, shape=shape) for shape in remaining]


def _format_abbreviated(value: object, separator: str = ",") -> str:
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value).tolist()
    if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str):
        is_short = len(value) <= _MAX_DISPLAYED_ELEMENTS
        return (
            separator.join(map(_format_abbreviated, value))
            if is_short
            else f"({len(value)} values)"
        )
    return f"{value:g}" if isinstance(value, float) else str(value)
