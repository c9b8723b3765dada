"""Where compiled programs are cached."""

import dataclasses
import os

from jaxort import errors

_DEFAULT_CACHE_MEGABYTES = 2048


def _read_max_bytes() -> int:
    megabytes = os.environ.get("JAXORT_CACHE_MB") or str(_DEFAULT_CACHE_MEGABYTES)
    if not megabytes.isdecimal():
        raise errors.InvalidArgument(
            f"JAXORT_CACHE_MB must be a whole number, but is {megabytes!r}."
        )
    return int(megabytes) * 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheConfig:
    """The disk cache of a session or a model.

    Attributes:
        directory: By default `JAXORT_CACHE_DIR`. None stands for the user's cache directory.
        max_bytes: The size above which the least recently used entries are removed. 0 turns the
            cache off. By default `JAXORT_CACHE_MB` megabytes, or else 2,048.
        is_export: Whether the directory is being built for deployment, as `tooling.export_cache`
            does. All users can then read it, nothing is evicted, and a failure to write raises.
    """

    directory: str | os.PathLike[str] | None = dataclasses.field(
        default_factory=lambda: os.environ.get("JAXORT_CACHE_DIR") or None
    )
    max_bytes: int = dataclasses.field(default_factory=_read_max_bytes)
    is_export: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.directory, str | os.PathLike | None):
            raise errors.InvalidArgument(f"directory must be a path, but is {self.directory!r}.")
        if not isinstance(self.max_bytes, int) or self.max_bytes < 0:
            raise errors.InvalidArgument(
                f"max_bytes must be a non-negative integer, but is {self.max_bytes!r}."
            )
