"""Caches the plan and the packed weights of a model file, for the CPU.

An entry's key covers the settings and the model's size, and its header has the digests of the
model's files. So a model that has no entry is loaded before it is hashed. The weights are the
entry's attachment, which a later process maps into memory and passes to its programs uncopied.
"""

import dataclasses
import functools
import hashlib
import mmap
import pickle
import stat
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jaxort import forking, jax_internals
from jaxort.config import CacheConfig
from jaxort.lowering.plan import Plan
from jaxort.lowering.steps import Slot
from jaxort.runtime import disk_cache, file_digests, fingerprints
from jaxort.runtime.file_digests import FileSnapshot
from jaxort.shapes.padding import ALIGNMENT
from jaxort.typing import PyTree

_MIN_MODEL_BYTES = 2**20  # A smaller model loads quickly without an entry.
_MAX_CAPACITY_SHARE = 0.9  # A larger entry would evict the model's own programs.
_MODEL_LOCATION = ""  # The model file itself, among the locations of its external data.


class PreparedModel[Interface](NamedTuple):
    """The result of loading a model. `interface` is any picklable value that does not change."""

    interface: Interface
    plan: Plan
    weights: Mapping[Slot, PyTree]


@dataclasses.dataclass(frozen=True)
class _StoredArray:
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class ModelCache:
    """Loads or stores one model's entry. Any failure here costs only a rebuild."""

    def __init__(self, path: Path, settings: object, config: CacheConfig) -> None:
        """`settings` holds all options that affect the plan or the weights."""
        self._path, self._config = path, config
        self._snapshots: dict[str, FileSnapshot | None] = {}
        self._entries = disk_cache.open_cache(
            config, lambda: (fingerprints.hash_model_builder(), settings, path.stat().st_size)
        )

    def load_model(self, device: jax.Device) -> PreparedModel | None:
        """Returns the cached model. After None, the caller may read the model file and store it."""

        @functools.cache
        def hash_source(location: str) -> bytes | None:
            with (
                disk_cache.log_and_suppress(),
                file_digests.open_regular_file(self._get_path(location)) as file,
            ):
                return file_digests.hash_file(file, self._config)
            return None

        for entry in self._entries.list_entries():
            if all(hash_source(location) == digest for location, digest in entry.header.items()):
                parse = functools.partial(self._parse_entry, entry.attachment_path, device)
                if model := entry.load(parse):
                    return model
        self.track_file(_MODEL_LOCATION)
        return None

    def track_file(self, location: str) -> None:
        """Makes the entry depend on the data file at `location`. Call it before reading that."""
        if self._entries.is_writable and location not in self._snapshots:
            self._snapshots[location] = None
            with disk_cache.log_and_suppress():
                path = self._get_path(location)
                self._snapshots[location] = FileSnapshot.from_path(path, self._config)

    def store_model(self, model: PreparedModel) -> None:
        """Writes the entry on another thread, which the interpreter waits for at exit."""
        snapshots = {location: each for location, each in self._snapshots.items() if each}
        source_bytes = sum(snapshot.status.size for snapshot in snapshots.values())
        if snapshots == self._snapshots and source_bytes >= _MIN_MODEL_BYTES:

            def write_entry() -> None:
                with forking.delay_fork(), disk_cache.log_and_suppress():
                    self._write_entry(snapshots, model)

            if self._config.is_export:  # The caller copies the directory next.
                return write_entry()
            with disk_cache.log_and_suppress():
                threading.Thread(None, write_entry, "jaxort-model-cache", daemon=False).start()

    def _get_path(self, location: str) -> Path:
        return self._path if location == _MODEL_LOCATION else self._path.parent / location

    def _write_entry(self, snapshots: Mapping[str, FileSnapshot], model: PreparedModel) -> None:
        # The attachment starts with padding, because an empty file cannot be mapped.
        chunks, size = [memoryview(bytes(ALIGNMENT))], ALIGNMENT

        def append_array(x: jax.Array) -> _StoredArray:
            nonlocal size
            content = np.asarray(x).ravel().view(np.uint8).data
            stored, padding = _StoredArray(size, x.shape, x.dtype), -len(content) % ALIGNMENT
            chunks.extend([content, memoryview(bytes(padding))])
            size += len(content) + padding
            return stored

        layout = jax.tree.map(append_array, model.weights)
        if size > _MAX_CAPACITY_SHARE * self._config.max_bytes:
            raise OSError(
                f"the weights of {self._path} need {size:,} bytes, too many for max_bytes"
            )
        header = {name: each.compute_digest(self._config) for name, each in snapshots.items()}
        checksum = hashlib.sha256()
        for chunk in chunks:
            checksum.update(chunk)
        stage_digests = fingerprints.hash_stages(model.plan)
        content = model._replace(weights=layout), stage_digests, checksum.digest()
        # The weights must not become readable by more users than the model's own files are.
        is_public = all(each.path.stat().st_mode & stat.S_IROTH for each in snapshots.values())
        entries = dataclasses.replace(
            self._entries, is_export=self._entries.is_export and is_public
        )
        entries.add_entry(header, functools.partial(pickle.dumps, content), chunks)

    def _parse_entry(self, weights_path: Path, device: jax.Device, content: bytes) -> PreparedModel:
        model, stage_digests, checksum = pickle.loads(content)
        # Entries are only ever replaced or unlinked, which leaves a mapped file intact.
        with disk_cache.open_trusted_file(weights_path) as file:
            if file_digests.hash_file(file, self._config) != checksum:
                raise ValueError(f"{weights_path} is corrupt")
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        arrays = jax.tree.map(
            lambda x: np.ndarray(x.shape, x.dtype, memory, x.offset), model.weights
        )
        fingerprints.STAGE_DIGESTS.update(stage_digests)
        with jax_internals.use_default_config():
            return model._replace(weights=jax.device_put(arrays, device))  # JAX aliases them.
