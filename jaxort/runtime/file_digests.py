"""Hashes files, and memoizes their digests in the disk cache by inode and timestamps.

A program can restore a file's mtime, but not its ctime. So a file with the same `_FileStatus` has
the same content, unless it changed twice within one tick of the file system's clock. As in git,
such a "racy" file is hashed each time, until its ctime is old enough.
"""

import contextlib
import dataclasses
import hashlib
import io
import os
import time
from pathlib import Path
from typing import NamedTuple

from jaxort.config import CacheConfig
from jaxort.runtime import disk_cache

_RACY_NANOSECONDS = 10**9


class _FileStatus(NamedTuple):
    device: int
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def from_file(cls, file: io.BufferedReader) -> "_FileStatus":
        s = os.fstat(file.fileno())
        return cls(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)

    @property
    def is_racy(self) -> bool:
        """Whether other content could have this status.

        Windows has no ctime. One in whole seconds is coarse, or is synthetic as in SquashFS.
        """
        is_recent = time.time_ns() - self.ctime_ns < _RACY_NANOSECONDS
        return is_recent or os.name != "posix" or self.ctime_ns % 10**9 == 0


def hash_file(file: io.BufferedReader, config: CacheConfig) -> bytes:
    """Returns the SHA-256 digest of `file`, without reading it if the cache has a memo."""
    status = _FileStatus.from_file(file)
    memos, key = disk_cache.DiskCache(), ("file digest", *status)
    if not status.is_racy:
        memos = disk_cache.open_cache(config, lambda: key)
    if memos.directory and not memos.is_writable and not memos.list_entries():
        memos = disk_cache.open_memo_cache(key)
    for entry in memos.list_entries():
        if digest := entry.load(bytes):
            return digest
    if memos.is_writable:
        # A write through a memory map updates the ctime only if its page is clean.
        with contextlib.suppress(OSError):
            os.fsync(file.fileno())
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256").digest()
    if _FileStatus.from_file(file) != status:
        raise OSError(f"{file.name} changed while it was hashed")
    memos.add_entry(None, lambda: digest)
    return digest


def open_regular_file(path: Path) -> io.BufferedReader:
    """Opening a pipe could block, and reading it would consume the model."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a regular file")
    return path.open("rb")


@dataclasses.dataclass(frozen=True)
class FileSnapshot:
    """The state of a file before it is read. Hashing is deferred, unless the file is racy."""

    path: Path
    status: _FileStatus
    racy_digest: bytes | None

    @classmethod
    def from_path(cls, path: Path, config: CacheConfig) -> "FileSnapshot":
        with open_regular_file(path) as file:
            status = _FileStatus.from_file(file)
            return cls(path, status, hash_file(file, config) if status.is_racy else None)

    def compute_digest(self, config: CacheConfig) -> bytes:
        """Raises `OSError` if the file has changed since the snapshot."""
        with open_regular_file(self.path) as file:
            digest = hash_file(file, config)
            if _FileStatus.from_file(file) != self.status or self.racy_digest not in (None, digest):
                raise OSError(f"{self.path} changed while it was loaded")
        return digest
