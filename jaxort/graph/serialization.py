"""Saves an onnx-ir model as a standard ONNX file."""

import contextlib
import glob
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import onnx_ir as ir

from jaxort import errors
from jaxort.graph import proto_compat

_MAX_EMBEDDED_WEIGHT_BYTES = 2**31 - 2**27  # Protobuf limits a message to 2 GB.


def save_model(model: ir.Model, path: str | os.PathLike) -> None:
    """Saves `model` to `path` atomically.

    Weights that exceed protobuf's limit go to an external data file with a new name, so that the
    previous model's data stays valid until that model is replaced. The previous data is then
    removed.
    """
    path = Path(path).resolve()
    data_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    try:
        with open_atomically(path) as file:
            old_data_paths = _find_data_files(path)
            if sum(x.nbytes for x in tensors if x is not None) > _MAX_EMBEDDED_WEIGHT_BYTES:
                data_path.touch(mode := stat.S_IMODE(os.fstat(file.fileno()).st_mode))
                ir.external_data.unload_from_model(
                    model, path.parent, data_path.name, size_threshold_bytes=1024
                )
                data_path.chmod(mode)
            file.write(proto_compat.restore_map_types(ir.to_proto(model)).SerializeToString())
    except BaseException:
        data_path.unlink(missing_ok=True)
        raise
    for old_data_path in old_data_paths:
        old_data_path.unlink(missing_ok=True)


def _find_data_files(path: Path) -> list[Path]:
    """Returns the data files that `save_model` created for `path`. Others may be shared."""
    candidates = list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 8}.data"))
    content = path.read_bytes() if candidates and path.is_file() else b""
    return [each for each in candidates if each.name.encode() in content]


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary file that atomically replaces `path` if the block succeeds."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # A pipe, or /dev/null.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                temporary_path.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise errors.Fail(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        temporary_path.unlink(missing_ok=True)
