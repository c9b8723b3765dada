"""Releases the memory that loading and tracing leave behind."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def free_new_cycles() -> Iterator[None]:
    """Pauses garbage collection during the block, and then collects the youngest generation.

    Loading and tracing allocate many live objects, which a collection would walk in vain. They also
    leave cycles that would keep a session's memory: onnx-ir's graphs, and exceptions that JAX
    catches for symbolic sizes, which refer to every frame on the stack.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def release_free_memory() -> None:
    """Returns to the system the pages of freed blocks, which glibc would keep resident."""
    if sys.platform == "linux" and (trim_heaps := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim_heaps(ctypes.c_size_t(0))
