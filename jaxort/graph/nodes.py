"""Queries on nodes and values that placement, the passes and the lowering share."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from jaxort import errors
from jaxort.data_types import DataType
from jaxort.graph.annotations import annotate, get_annotations
from jaxort.graph.interface import MAP_KEY_TYPES, Port
from jaxort.ops import catalog, registry  # noqa: F401

HOST_ONLY_DTYPES = (ir.DataType.STRING, ir.DataType.FLOAT6E2M3, ir.DataType.FLOAT6E3M2)


def describe_node(node: ir.Node) -> str:
    return f"Node {node.name!r} ({get_reported_op_type(node)})"


def get_reported_op_type(node: ir.Node) -> str:
    """Returns the `op_type` to report, which for a fused node is that of the first original."""
    return get_annotations(node).reported_op_type or node.op_type


def get_opset(node: ir.Node) -> int:
    assert node.graph is not None
    return node.version or node.graph.opset_imports.get(node.domain, 1)


def find_operator(node: ir.Node) -> registry.Operator | None:
    custom_operator = get_annotations(node).custom_operator
    return custom_operator or registry.find_operator(node.domain, node.op_type, get_opset(node))


def get_operator(node: ir.Node) -> registry.Operator:
    result = find_operator(node)
    assert result is not None
    return result


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Returns the inputs of `node`, without the omitted optional ones."""
    return [value for value in node.inputs if value is not None]


def get_shape_operands(node: ir.Node) -> list[ir.Value]:
    positions = get_operator(node).host_indices
    return [value for i, value in enumerate(node.inputs) if value is not None and i in positions]


def get_control_operands(node: ir.Node) -> list[ir.Value]:
    """Returns an If's condition, or a Loop's trip count and condition. These are best static."""
    count = {"If": 1, "Loop": 2}.get(node.op_type, 0)
    return [value for value in node.inputs[:count] if value is not None]


def get_attributes(node: ir.Node) -> dict[str, Any]:
    """Returns the attributes as Python and NumPy values that hold no reference to the model."""

    def convert_attribute(attribute: ir.Attr) -> object:
        if attribute.type == ir.AttributeType.TENSOR:
            return to_array(attribute.value).copy()
        return (
            tuple(attribute.value) if isinstance(attribute.value, list | tuple) else attribute.value
        )

    skipped_types = (ir.AttributeType.GRAPH, ir.AttributeType.TYPE_PROTO)
    converted = {
        name: convert_attribute(each)
        for name, each in node.attributes.items()
        if each.type not in skipped_types
    }
    return {**converted, **get_annotations(node).python_attributes}


def get_subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    graphs = (each for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH)
    return {attribute.name: attribute.as_graph() for attribute in graphs}


def to_array(tensor: ir.TensorProtocol) -> np.ndarray:
    try:
        if tensor.dtype == ir.DataType.STRING:
            strings = [text.decode() for text in tensor.string_data()]  # type: ignore[attr-defined]
            return np.array(strings, object).reshape(tensor.shape.numpy())
        return tensor.numpy()
    except ValueError as error:
        raise errors.InvalidGraph(
            f"The tensor {tensor.name!r} of shape {tensor.shape} is damaged: {error}"
        ) from None


def to_tensor(x: np.ndarray) -> ir.TensorProtocol:
    """Converts an array to an onnx-ir tensor. This is the inverse of `to_array`."""
    if x.dtype.kind not in "OU":
        return ir.tensor(x)
    return ir.StringTensor([text.encode() for text in x.flat], shape=ir.Shape(x.shape))


def read_initializer(initializer: ir.Value) -> np.ndarray:
    assert initializer.const_value is not None
    return to_array(initializer.const_value)


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
    """Sets the content, type and shape of `value` from `tensor`, and returns `value`."""
    value.const_value, value.type = tensor, ir.TensorType(tensor.dtype)
    value.shape = ir.Shape(tensor.shape.numpy())
    return value


def add_constant(graph: ir.Graph, name: str, content: ir.TensorProtocol) -> ir.Value:
    """Adds an initializer that is never a parameter, under a unique name, and returns it."""
    while name in graph.initializers:
        name += "'"
    value = set_constant(ir.Value(name=name), content)
    annotate(value, is_lifted=True)
    graph.initializers.add(value)
    return value


def get_rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def get_element_count(value: ir.Value) -> int | None:
    """Returns the element count of `value`, or None if its shape is not static."""
    return (
        math.prod(value.shape.numpy())
        if value.shape is not None and value.shape.is_static()
        else None
    )


def is_last_axis(axis: int, value: ir.Value) -> bool:
    return axis == -1 or axis + 1 == get_rank(value)


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def is_host_only(value: ir.Value) -> bool:
    """Returns whether `value` is a sequence, a map or an optional, or XLA lacks its dtype."""
    return value.dtype in HOST_ONLY_DTYPES or not isinstance(value.type, ir.TensorType | None)


def is_static(value: ir.Value) -> bool:
    """Returns whether placement found `value` to be available on the host during tracing."""
    return get_annotations(value).is_static


def is_parameter(value: ir.Value) -> bool:
    """Returns whether `value` is a float weight, whose content must not be read before run time."""
    return get_annotations(value).is_parameter


def is_constant(value: ir.Value) -> bool:
    return value.const_value is not None and not is_parameter(value)


def get_constant(value: ir.Value | None) -> np.ndarray | None:
    """Returns the content of `value` if a pass may depend on it, or None."""
    return read_initializer(value) if value is not None and is_constant(value) else None


def create_port(value: ir.Value) -> Port:
    sizes = None if value.shape is None else tuple(map(_convert_dimension, value.shape))
    containers, value_type = [], value.type
    while isinstance(value_type, ir.SequenceType | ir.OptionalType):
        prefix = "seq(" if isinstance(value_type, ir.SequenceType) else "optional("
        containers.append(
            value_type.denotation if value_type.denotation in MAP_KEY_TYPES else prefix
        )
        value_type = value_type.elem_type
    element_type = DataType(value.dtype or DataType.UNDEFINED)
    return Port(value.name or "", element_type, sizes, tuple(containers))


def _convert_dimension(dimension: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dimension, int):
        return dimension if dimension >= 0 else None
    # ONNX's shape inference generates the names that start with "unk__".
    return None if (dimension.value or "").startswith("unk__") else dimension.value
