"""Encodes the protobuf constructs that onnx-ir cannot represent as ones that it can.

A sparse tensor becomes a dense one. A map type becomes a sequence of the map's values, whose
denotation is a key of `MAP_KEY_TYPES`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from jaxort import errors, limits
from jaxort.graph.interface import MAP_KEY_TYPES

_CONTAINER_FIELDS = ("optional_type", "sequence_type")


def make_map_type(key: ir.DataType, value: ir.DataType) -> ir.SequenceType:
    return ir.SequenceType(ir.TensorType(value), denotation=f"map({key.name.lower()},")


def encode_maps_and_sparse_tensors(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy of `model` with both encoded, or `model` itself if it has neither."""
    if next(_iter_unsupported_messages(model), None) is None:
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for message in list(_iter_unsupported_messages(copy)):
        if isinstance(message, onnx.TypeProto):
            _encode_map_type(message)
        elif isinstance(message, onnx.GraphProto):
            message.initializer.extend(map(_to_dense, message.sparse_initializer))
            del message.sparse_initializer[:]
        else:
            message.CopyFrom(onnx.helper.make_attribute("value", _to_dense(message.sparse_tensor)))
    return copy


def restore_map_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Restores the map types of `model` in place, and returns it."""
    for type_proto in _iter_unsupported_messages(model):
        values = type_proto.sequence_type.elem_type
        type_proto.CopyFrom(
            onnx.helper.make_map_type_proto(MAP_KEY_TYPES[type_proto.denotation], values)
        )
    return model


def _iter_unsupported_messages(model: onnx.ModelProto) -> Iterator[Any]:
    """Yields the types, graphs and attributes that need encoding, and the encoded map types."""
    for body in (bodies := [model.graph, *model.functions]):
        infos = list(body.value_info)
        if isinstance(body, onnx.GraphProto):
            infos += [*body.input, *body.output]
            yield from [body] * bool(body.sparse_initializer)
        for type_proto in (info.type for info in infos):
            while (
                field := type_proto.WhichOneof("value")
            ) in _CONTAINER_FIELDS and type_proto.denotation not in MAP_KEY_TYPES:
                type_proto = getattr(type_proto, field).elem_type
            yield from [type_proto] * (
                field == "map_type" or type_proto.denotation in MAP_KEY_TYPES
            )
        for attribute in (attribute for node in body.node for attribute in node.attribute):
            bodies += [attribute.g] * (attribute.type == attribute.GRAPH)
            yield from [attribute] * (attribute.type == attribute.SPARSE_TENSOR)


def _encode_map_type(type_proto: onnx.TypeProto) -> None:
    key, value = type_proto.map_type.key_type, type_proto.map_type.value_type.tensor_type.elem_type
    if key not in MAP_KEY_TYPES.values() or value not in list(ir.DataType)[1:]:
        raise errors.NotImplemented("A map must be from int64 or strings to numbers or strings.")
    type_proto.CopyFrom(ir.to_proto(make_map_type(ir.DataType(key), ir.DataType(value))))


def _to_dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    try:
        if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
            raise ValueError("its data is in another file")
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        limits.check_tensor_size(sparse.dims, values.itemsize)
        dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
        coordinates = (
            np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)
        )
        dense.flat[np.ravel_multi_index(coordinates, dense.shape)] = values.reshape(len(indices))
        return onnx.numpy_helper.from_array(dense, sparse.values.name)
    except (KeyError, MemoryError, TypeError, ValueError) as error:
        raise errors.InvalidGraph(
            f"The sparse tensor {sparse.values.name!r} cannot be read: {error}"
        ) from None
