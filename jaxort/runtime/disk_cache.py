"""Caches programs and models between processes. Any failure here costs only a compilation.

A file holds its provenance, a header that says which calls the program supports, and the program.
The last two are pickles, so nobody but the user and root may be able to write to it.

A program contains its model's small weights, and the model's owner may not want those on disk. So
each record is encrypted, and the key is the hash of everything that the program was compiled from:
only a process that has the model can read it. A record's HMAC is both its checksum and the nonce of
a SHAKE-256 key stream.
"""

import contextlib
import dataclasses
import functools
import hashlib
import hmac
import io
import logging
import os
import pickle
import tempfile
import time
from collections.abc import Buffer, Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs

from jaxort.config import CacheConfig
from jaxort.runtime import fingerprints
from jaxort.runtime.provenance import Provenance

logger = logging.getLogger(__name__)


_SUFFIX = ".jaxort-program"
_ATTACHMENT_SUFFIX = ".jaxort-weights"
_MAX_MEMO_BYTES = 2**18


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    path: Path
    header: Any
    secret: bytes
    provenance: Provenance

    @property
    def attachment_path(self) -> Path:
        """A file that is evicted with the entry. It is not encrypted, verified or touched."""
        return self.path.with_suffix(_ATTACHMENT_SUFFIX)

    def load[T](self, parse: Callable[[bytes], T]) -> T | None:
        """Returns the parsed content, or None if the file is corrupt or has been deleted."""
        with log_and_suppress(self.path), open_trusted_file(self.path) as file:
            file.readline()
            _read_record(file, self.secret)
            result = parse(_read_record(file, self.secret))
            with contextlib.suppress(OSError):
                _record_use(self.path)
            return result
        return None


@dataclasses.dataclass(frozen=True)
class DiskCache:
    """The cache entries under one key.

    Attributes:
        directory: If it is None, the cache stores nothing.
        secret: The hash of the key.
        max_bytes: The size above which entries are evicted.
        is_named: Whether the user chose the directory.
        is_export: As in `CacheConfig`.
        provenance: That of new entries.
    """

    directory: Path | None = None
    secret: bytes = b""
    max_bytes: int = 0
    is_named: bool = False
    is_export: bool = False
    provenance: Provenance = dataclasses.field(default_factory=Provenance)

    @property
    def file_mode(self) -> int:
        """The permissions of a new file in the directory."""
        return 0o644 if self.is_export else 0o600

    @property
    def file_prefix(self) -> str:
        return hmac.digest(self.secret, b"name", "sha256").hex()[:32]

    @property
    def is_writable(self) -> bool:
        return self.directory is not None and os.access(self.directory, os.W_OK)

    def list_entries(self) -> list[CacheEntry]:
        entries = []
        for path in self.directory.glob(f"{self.file_prefix}-*{_SUFFIX}") if self.directory else ():
            with log_and_suppress(path), open_trusted_file(path) as file:
                secret = _derive_secret(self.secret, line := file.readline())
                header = pickle.loads(_read_record(file, secret))
                entries.append(CacheEntry(path, header, secret, Provenance.from_bytes(line)))
        return entries

    def list_provenances(self) -> list[Provenance]:
        """Returns the distinct provenances of the entries under all keys."""
        provenances = {}
        for path in self.directory.glob(f"*-*{_SUFFIX}") if self.directory else ():
            with contextlib.suppress(Exception), path.open("rb") as file:
                if (line := file.readline()) not in provenances:
                    provenances[line] = Provenance.from_bytes(line)
        return list(provenances.values())

    def make_subdirectory(self, name: str) -> Path | None:
        """Returns a directory that all keys share, or None if there can be none."""
        if self.directory is not None:
            with log_and_suppress():
                (path := self.directory / name).mkdir(0o700, exist_ok=True)
                return path if os.access(path, os.W_OK) else None
        return None

    def add_entry(
        self, header: object, serialize: Callable[[], bytes], attachment: Sequence[Buffer] = ()
    ) -> None:
        if self.directory is None:
            return
        with contextlib.nullcontext() if self.is_export else log_and_suppress():
            line, records = self.provenance.to_bytes(), (pickle.dumps(header), serialize())
            secret = _derive_secret(self.secret, line)
            header_digest = hmac.digest(secret, records[0], "sha256").hex()[:16]
            path = self.directory / f"{self.file_prefix}-{header_digest}{_SUFFIX}"
            if attachment:
                with _open_atomically(path.with_suffix(_ATTACHMENT_SUFFIX), self.file_mode) as file:
                    file.writelines(attachment)
                    file.flush()
                    os.fsync(file.fileno())  # Or else the first reader would wait for this.
            with _open_atomically(path, self.file_mode) as file:
                file.write(line)
                for record in records:
                    tag = hmac.digest(secret, record, "sha256")
                    file.write(tag + len(record).to_bytes(8) + _apply_cipher(secret, tag, record))
            _record_use(path)
            _evict_entries(self.directory, self.max_bytes)


def open_cache(config: CacheConfig, compute_key: Callable[[], object]) -> DiskCache:
    """Returns the cache for `compute_key()`, or a disabled one if `config` allows no other."""
    if config.max_bytes:
        with contextlib.nullcontext() if config.is_export else log_and_suppress():
            directory, secret = _prepare_directory(config), fingerprints.hash_value(compute_key())
            return DiskCache(
                directory, secret, config.max_bytes, bool(config.directory), config.is_export
            )
    return DiskCache()


def open_memo_cache(key: object) -> DiskCache:
    """Returns a small cache inside the user's, for what a read-only directory cannot store."""
    cache = open_cache(CacheConfig(directory=None, max_bytes=_MAX_MEMO_BYTES), lambda: key)
    return dataclasses.replace(cache, directory=cache.make_subdirectory("memos"))


@contextlib.contextmanager
def _open_atomically(path: Path, mode: int) -> Iterator[IO[bytes]]:
    """A killed process leaves a temporary file, whose suffix lets it be evicted."""
    descriptor, temporary_path = tempfile.mkstemp(path.suffix, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.chmod(temporary_path, mode)
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


@contextlib.contextmanager
def open_trusted_file(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file of the cache, or raises `PermissionError` if another user can write to it."""
    with path.open("rb") as file:
        _check_writers(path, os.fstat(file.fileno()), trusts_root=True)
        yield file


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def _prepare_directory(config: CacheConfig) -> Path:
    """Creates the directory if necessary, and raises `OSError` if it must not be used."""
    try:
        directory = Path(config.directory or platformdirs.user_cache_dir("jaxort")).expanduser()
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if config.is_export and not any(directory.iterdir()):
            directory.chmod(0o755)
        _check_writers(directory, directory.stat(), trusts_root=bool(config.directory))
        if not os.access(directory, os.R_OK | os.X_OK | os.W_OK * config.is_export):
            raise PermissionError(f"this user has no access to {directory}")
    except OSError as error:
        if config.directory and not config.is_export:
            warn_once(f"The disk cache is not used: {error}.")
        raise
    return directory


def _check_writers(path: Path, status: os.stat_result, *, trusts_root: bool) -> None:
    if os.name == "posix":
        is_owner_trusted = status.st_uid == os.geteuid() or (trusts_root and status.st_uid == 0)
        if not is_owner_trusted or status.st_mode & 0o022:
            raise PermissionError(f"other users can write to {path}")


def _derive_secret(secret: bytes, provenance: bytes) -> bytes:
    """Returns an entry's own secret, with which its checksums also cover its provenance."""
    return hmac.digest(secret, provenance, "sha256")


def _apply_cipher(secret: bytes, nonce: bytes, data: bytes) -> bytes:
    """Encrypts or decrypts `data`, which is the same operation in a stream cipher."""
    key_stream = hashlib.shake_256(secret + nonce).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(key_stream, np.uint8)).tobytes()


def _read_record(file: IO[bytes], secret: bytes) -> bytes:
    tag, length = file.read(32), int.from_bytes(file.read(8))
    record = _apply_cipher(secret, tag, file.read(min(length, os.fstat(file.fileno()).st_size)))
    if hmac.digest(secret, record, "sha256") != tag:
        raise ValueError(f"{file.name} is corrupt")
    return record


def _record_use(path: Path) -> None:
    """The file system's own clock is too coarse to order uses that are milliseconds apart."""
    now = time.time_ns()
    os.utime(path, ns=(now, now))


def _evict_entries(directory: Path, max_bytes: int) -> None:
    """Deletes the least recently used entries until the rest fit in `max_bytes`."""
    statuses: dict[Path, os.stat_result] = {}
    for path in [*directory.glob(f"*{_SUFFIX}"), *directory.glob(f"*{_ATTACHMENT_SUFFIX}")]:
        with contextlib.suppress(FileNotFoundError):
            statuses[path] = path.stat()

    def get_last_use(path: Path) -> float:
        return statuses.get(path.with_suffix(_SUFFIX), statuses[path]).st_mtime

    for path in sorted(statuses, key=get_last_use, reverse=True):
        if (max_bytes := max_bytes - statuses[path].st_size) < 0:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def log_and_suppress(invalid_path: Path | None = None) -> Iterator[None]:
    """Logs and suppresses any exception, and then deletes `invalid_path`."""
    try:
        yield
    except Exception as error:
        logger.info("Skipping the disk cache: %s", error)
        if invalid_path:
            with contextlib.suppress(OSError):
                invalid_path.unlink()
