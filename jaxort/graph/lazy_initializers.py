"""Parses a model without the data of its large initializers, which is read on demand.

Protobuf's parser would copy all the weights, and keep them until the last one is dropped.
"""

import math
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

_MIN_LAZY_BYTES = 16 * 1024
# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _LENGTH_DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # Protobuf's wire types.
_MAX_HEADER_BYTES = 20  # A tag and a length.
_DTYPES: dict[int, np.dtype] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)): np.dtype(code).newbyteorder("<")
    for code in "bBhHiIqQefd"
}


class ModelFile:
    """An open file that is sliced like bytes. Replacing or deleting its path does not affect it."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)

    def __len__(self) -> int:
        return self._status.st_size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(len(self))
        content = os.pread(self._descriptor, stop - start, start)
        is_modified = os.fstat(self._descriptor).st_mtime_ns != self._status.st_mtime_ns
        if is_modified or len(content) != stop - start:
            raise OSError(f"{self._path} was modified while it was being loaded")
        return content


type Content = ModelFile | memoryview


class _Field(NamedTuple):
    number: int  # 0 unless the field is length-delimited.
    start: int
    value_start: int
    stop: int


def parse_model(content: Content) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Returns the model, and the tensors whose data it lacks by name.

    Raises:
        DecodeError: If `content` is not a ModelProto.
    """
    try:
        model, graph, initializers = _split_model(content)
    except ValueError:  # Protobuf decides whether it is damaged, and says how.
        return onnx.ModelProto.FromString(bytes(content[:])), {}
    proto, tensors = onnx.ModelProto.FromString(model), {}
    if graph is not None:
        proto.MergeFromString(bytes([_GRAPH << 3 | _LENGTH_DELIMITED]) + _prefix_length(graph))
    for field in initializers:
        initializer = proto.graph.initializer.add()
        tensor = _parse_initializer(content, field, initializer)
        tensors[initializer.name] = tensor  # Of several with one name, the last one counts.
    return proto, {name: tensor for name, tensor in tensors.items() if name and tensor is not None}


def _split_model(content: Content) -> tuple[bytes, bytes | None, list[_Field]]:
    """Returns the model without its graph, the graph without its initializers, and those."""
    model, graphs = _extract_fields(content, _Field(0, 0, 0, len(content)), _GRAPH)
    parts = [_extract_fields(content, graph, _INITIALIZER) for graph in graphs]
    graph = b"".join(remainder for remainder, _ in parts) if graphs else None
    return model, graph, [field for _, fields in parts for field in fields]


def _parse_initializer(
    content: Content, field: _Field, proto: onnx.TensorProto
) -> ir.TensorProtocol | None:
    """Parses `field` into `proto`. If that leaves out the data, returns a tensor that reads it."""
    if field.stop - field.value_start >= _MIN_LAZY_BYTES:
        try:
            header, (data,) = _extract_fields(content, field, _RAW_DATA)
        except ValueError:
            pass
        else:
            proto.ParseFromString(header)
            if (tensor := _create_lazy_tensor(content, data, proto)) is not None:
                return tensor
    proto.ParseFromString(bytes(content[field.value_start : field.stop]))
    return None


def _create_lazy_tensor(
    content: Content, data: _Field, proto: onnx.TensorProto
) -> ir.TensorProtocol | None:
    dtype, shape, name = _DTYPES.get(proto.data_type), tuple(proto.dims), proto.name
    if (
        dtype is None
        or proto.data_location == proto.EXTERNAL
        or min(shape, default=0) <= 0
        or math.prod(shape) * dtype.itemsize != data.stop - data.value_start
    ):
        return None

    def read_tensor() -> ir.Tensor:
        array = np.frombuffer(content[data.value_start : data.stop], dtype).reshape(shape)
        return ir.Tensor(array if array.flags.aligned else array.copy(), name=name)

    return ir.LazyTensor(
        read_tensor,
        ir.DataType(proto.data_type),
        ir.Shape(shape),
        name=name,
        doc_string=proto.doc_string or None,
        metadata_props={entry.key: entry.value for entry in proto.metadata_props},
    )


def _extract_fields(content: Content, message: _Field, number: int) -> tuple[bytes, list[_Field]]:
    """Returns `message` without its fields of `number`, and those fields."""
    fields = [field for field in _iter_fields(content, message) if field.number == number]
    starts = [message.value_start, *(field.stop for field in fields)]
    stops = [*(field.start for field in fields), message.stop]
    spans = (slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop)
    return b"".join(content[span] for span in spans), fields


def _iter_fields(content: Content, message: _Field) -> Iterator[_Field]:
    start = message.value_start
    while start < message.stop:
        header = content[start : start + _MAX_HEADER_BYTES]
        tag, offset = _decode_varint(header, 0)
        number, wire_type = divmod(tag, 8)
        if wire_type == _LENGTH_DELIMITED:
            size, offset = _decode_varint(header, offset)
        elif wire_type == _VARINT:
            number, size = 0, _decode_varint(header, offset)[1] - offset
        elif wire_type in _FIXED_SIZES:
            number, size = 0, _FIXED_SIZES[wire_type]
        else:
            raise ValueError(f"the wire type {wire_type} is unsupported")
        if tag < 8 or (stop := start + offset + size) > message.stop:
            raise ValueError("a field has the number 0, or exceeds its message")
        yield _Field(number, start, start + offset, stop)
        start = stop


def _decode_varint(header: bytes | memoryview, offset: int) -> tuple[int, int]:
    """Returns the value at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(header[offset:]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, offset + index + 1
    raise ValueError("a varint is truncated")


def _prefix_length(message: bytes) -> bytes:
    digits = [len(message) >> shift & 0x7F for shift in range(0, 35, 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]]) + message
