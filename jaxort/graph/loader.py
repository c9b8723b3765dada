"""Loads an onnx-ir model from a file, bytes or a ModelProto."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import cast

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from jaxort import errors, limits
from jaxort.graph import lazy_initializers, proto_compat
from jaxort.graph.interface import ModelSource

# As in onnxruntime, a model may use these domains without importing them. It gets their latest
# versions.
_IMPLICIT_DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}

# Hints for the files that a failed download produces, by their first bytes.
_HINTS_BY_FILE_PREFIX = {
    b"version https://git-lfs": "It is a Git LFS pointer: run `git lfs pull` to get the model.",
    b"<": "It looks like an HTML page: download the raw file.",
}


@errors.wrap_errors(errors.InvalidGraph, "The model is malformed")
def _deserialize_model(proto: onnx.ModelProto) -> ir.Model:
    graphs = [proto.graph]
    for _ in range(limits.MAX_NESTING_DEPTH + 1):  # This check precedes all recursive code.
        graphs = [
            a.g
            for graph in graphs
            for node in graph.node
            for a in node.attribute
            if a.HasField("g")
        ]
    if graphs:
        raise errors.InvalidGraph(f"Subgraphs nest more than {limits.MAX_NESTING_DEPTH} deep.")
    try:
        model = ir.serde.deserialize_model(proto_compat.encode_maps_and_sparse_tensors(proto))
    except ir.serde.SerdeError as error:
        raise _find_root_cause(error) from None
    for graph in _list_top_level_graphs(model):
        imports = graph.opset_imports
        if "ai.onnx" in imports:  # An alias of the default domain.
            imports.setdefault("", imports.pop("ai.onnx"))
        for domain in {node.domain for node in graph.all_nodes()} & _IMPLICIT_DOMAINS.keys():
            imports.setdefault(domain, _IMPLICIT_DOMAINS[domain])
    return model


def _list_top_level_graphs(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def load_model(
    source: ModelSource,
    *,
    directory: str | None = None,
    files: Mapping[str, bytes] = {},
    tensors: Mapping[str, ir.TensorProtocol] = {},
    optional_names: Collection[str] = (),
    on_data_file: Callable[[str], object] = str,
) -> ir.Model:
    """Loads a model, and validates the locations of its external data.

    Args:
        source: The model's path, bytes or proto.
        directory: The directory of the external data, if `source` is not a path.
        files: The contents of external data files by name, to use instead of the files.
        tensors: Replacements for initializers, by name.
        optional_names: The keys of `tensors` for which the model may have no initializer.
        on_data_file: Called with the location of each external data file, before that is read.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    proto, lazy_tensors = _parse_proto(source, path)
    model = _deserialize_model(proto)
    for name, tensor in lazy_tensors.items():
        model.graph.initializers[name].const_value = tensor
    resolve_tensor = functools.partial(
        _resolve_external_tensor,
        path or (Path(directory, "model") if directory else None),
        files,
        on_data_file,
    )
    for name, tensor in tensors.items():
        original = (
            model.graph.initializers[name].const_value if name in model.graph.initializers else None
        )
        if original is None and name in optional_names:
            continue
        if original is None or (original.dtype, original.shape) != (tensor.dtype, tensor.shape):
            raise errors.InvalidArgument(
                f"The model has no initializer {name!r} of {tensor.dtype}{tensor.shape}."
            )
        model.graph.initializers[name].const_value = tensor
    _replace_tensors(model, resolve_tensor)
    return model


def load_external_data(model: ir.Model) -> ir.Model:
    """Reads lazy tensors into memory, for a model that is kept after its files may change."""

    def load_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.LazyTensor):
            return tensor
        return ir.Tensor(
            tensor.numpy().copy(),
            tensor.dtype,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
        )

    _replace_tensors(model, load_tensor)
    return model


def drop_initializers(model: ir.Model) -> None:
    """Frees the weights of `model`, whose reference cycles would keep them until a collection."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            value.const_value = None


@errors.wrap_errors(errors.InvalidGraph, "The model's data cannot be read")
def _replace_tensors(
    model: ir.Model, function: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for graph in _list_top_level_graphs(model):
        for each in (graph, *graph.subgraphs()):
            for value in each.initializers.values():
                assert value.const_value is not None
                value.const_value = function(value.const_value)
        for node in graph.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor | ir.LazyTensor):
                    node.attributes[name] = ir.AttrTensor(name, function(attribute.value))


def _open_file(path: Path) -> lazy_initializers.Content:
    if hasattr(os, "pread") and path.is_file():  # A pipe can be read only once.
        return lazy_initializers.ModelFile(path)
    return memoryview(path.read_bytes())


def _parse_proto(
    source: ModelSource, path: Path | None
) -> tuple[onnx.ModelProto, Mapping[str, ir.TensorProtocol]]:
    """Returns the proto, and by name the initializers whose data it lacks."""
    if isinstance(source, onnx.ModelProto):
        return source, {}
    if path is None and not isinstance(source, bytes):
        raise TypeError(f"A model is a path, bytes or a ModelProto, not {type(source).__name__}.")
    try:
        content = _open_file(path) if path else memoryview(cast(bytes, source))
        prefix = bytes(content[:64])
        proto, lazy_tensors = lazy_initializers.parse_model(content)
        if proto.HasField("graph"):
            return proto, lazy_tensors
        cause = "It has no graph." if prefix else "It is empty."
    except (OSError, ValueError) as error:
        raise errors.NoSuchFile(
            f"Cannot read the model {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    except DecodeError as error:
        cause = "It is truncated, damaged or in another format."
        if "depth" in str(error).lower():
            cause = (
                f"It is damaged, or its subgraphs nest more than {limits.MAX_NESTING_DEPTH} deep."
            )
    if prefix[4:8] == b"ORTM":
        cause = "It is in onnxruntime's own .ort format: use the .onnx file that it was made from."
    start = prefix.lstrip()
    cause = next(
        (hint for magic, hint in _HINTS_BY_FILE_PREFIX.items() if start.startswith(magic)), cause
    )
    raise errors.InvalidProtobuf(f"{path or 'The data'} is not an ONNX model. {cause}")


def _find_root_cause(error: BaseException) -> BaseException:
    return _find_root_cause(error.__cause__) if error.__cause__ else error


def _resolve_external_tensor(
    model_path: Path | None,
    files: Mapping[str, bytes],
    on_data_file: Callable[[str], object],
    tensor: ir.TensorProtocol,
) -> ir.TensorProtocol:
    """Validates an external tensor, and returns one that is memory-mapped only while its array
    lives.

    Any other tensor is returned unchanged.
    """
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    description = f"The tensor {tensor.name!r} stores its data in {os.fspath(tensor.location)!r}"
    start = tensor.offset or 0
    end = start + tensor.nbytes
    if content := files.get(os.fspath(tensor.location)):
        raw_data = content[start:end]
        return ir.serde.deserialize_tensor(
            onnx.TensorProto(
                name=tensor.name,
                data_type=tensor.dtype,
                dims=tensor.shape.numpy(),
                raw_data=raw_data,
            )
        )
    if model_path is None:
        raise errors.InvalidArgument(f"{description}, so the model must be loaded by its path.")
    file = (model_path.parent / tensor.location).resolve()
    # The Hugging Face cache links a model and its data to two files in one other directory.
    directories = (model_path.parent.resolve(), model_path.resolve().parent)
    if not any(map(file.is_relative_to, directories)):
        raise errors.InvalidGraph(f"{description}, which is outside the model's directory.")
    if not file.is_file():
        raise errors.NoSuchFile(f"{description}, which is missing from {model_path.parent}.")
    on_data_file(os.fspath(tensor.location))
    if (file_size := file.stat().st_size) < end:
        raise errors.InvalidGraph(
            f"{description}, which has {file_size} bytes of the {end} needed."
        )
    map_tensor = functools.partial(
        ir.ExternalTensor,
        file,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name,
    )
    return ir.LazyTensor(map_tensor, tensor.dtype, tensor.shape, name=tensor.name)
