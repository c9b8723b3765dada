"""Memory for the operands and results of kernels, which are compiled for padded shapes."""

import collections
import math
import mmap
import operator
import weakref

import numpy as np

from jaxort.addresses import get_addresses

_MIN_POOLED_BYTES = 64 * 1024  # malloc reuses smaller blocks by itself.


class BufferPool:
    """Reuses buffers, so that their pages are faulted in once and stay in the CPU's cache.

    A buffer is mapped lazily, so the padding that no kernel touches takes no physical memory.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[mmap.mmap]] = collections.defaultdict(list)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an uninitialized array. Its buffer is reused once no view of it is left."""
        byte_count = math.prod(shape) * dtype.itemsize
        if byte_count < _MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        free = self._free[size_class := (byte_count - 1).bit_length()]
        try:
            buffer = free.pop()
        except IndexError:
            buffer = mmap.mmap(-1, 1 << size_class, access=mmap.ACCESS_COPY)
        array = np.ndarray(shape, dtype, buffer)
        weakref.finalize(array, free.append, buffer).atexit = False
        return array

    def pad_array(self, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Returns a contiguous array of `shape` whose leading corner is `x`.

        If `x` is a corner of such an array already, as a kernel's result is, nothing is copied.
        """
        if (padded := _find_enclosing_array(x, shape)) is None:
            padded = self.allocate(shape, x.dtype)
            padded[tuple(map(slice, x.shape))] = x
        return padded


def _find_enclosing_array(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    base, byte_count = x.base, x.itemsize
    if not isinstance(base, np.ndarray) or not base.flags.c_contiguous or base.dtype != x.dtype:
        return None
    for size, extent, stride in zip(x.shape[::-1], shape[::-1], x.strides[::-1], strict=True):
        if size > 1 and stride != byte_count:
            return None
        byte_count *= extent
    start = operator.sub(*get_addresses((x, base))) // x.itemsize
    flat = base.reshape(-1)[start : start + math.prod(shape)]
    return flat.reshape(shape) if flat.nbytes == byte_count else None
