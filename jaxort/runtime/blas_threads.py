"""Limits the threads of NumPy's BLAS library, which has one setting for the whole process."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import threadpoolctl

from jaxort import forking

_LOCK = forking.create_lock()
_active_limits: list[int] = []  # One for each thread that is inside `limit_threads`.
_original_counts: list[int] = []  # For each library, before the first of those limits.


@contextlib.contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Of several concurrent limits, the lowest applies. The last to end restores the setting."""
    with _LOCK:
        if not _active_limits:
            _original_counts[:] = [library.num_threads for library in _find_libraries()]
        _active_limits.append(thread_count)
        _apply_limits()
    try:
        yield
    finally:
        with _LOCK:
            _active_limits.remove(thread_count)
            _apply_limits()


def _apply_limits() -> None:
    for library, original_count in zip(_find_libraries(), _original_counts, strict=True):
        library.set_num_threads(min([original_count, *_active_limits]))


@functools.cache
def _find_libraries() -> list[Any]:
    controller = threadpoolctl.ThreadpoolController().select(user_api="blas")
    return [library for library in controller.lib_controllers if library.num_threads]
