"""Passes a large NumPy array to a CPU program without copying it.

XLA copies an argument that is not 64-byte aligned, and NumPy's large arrays never are. So the
program takes a flat array that starts at the previous aligned address, and the offset of the data
in it.
"""

import mmap

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxort.pallas_cpu.spans import Span
from jaxort.shapes.padding import ALIGNMENT, allocate_aligned

_MIN_BYTES = 256 * 1024  # A smaller array is faster to copy.


def should_alias(x: object) -> bool:
    if type(x) is not np.ndarray or x.dtype.kind not in "biuf":
        return False
    is_canonical = jax.dtypes.canonicalize_dtype(x.dtype) == x.dtype
    return is_canonical and x.nbytes >= _MIN_BYTES and x.size < 2**31 - ALIGNMENT


def to_span(x: ArrayLike) -> Span:
    """Returns a span that aliases `x`, or an aligned copy if the layout of `x` prevents that.

    The span's margins are never read, and are in pages that also hold data of `x`.
    """
    x = np.asarray(x)
    size, address = x.size + ALIGNMENT // x.itemsize, x.__array_interface__["data"][0]
    offset, end = address % ALIGNMENT, address + x.nbytes
    if x.flags.c_contiguous and x.flags.aligned and -end % mmap.PAGESIZE >= ALIGNMENT - offset:
        flat = np.asarray(_MemoryView(x, address - offset, size))
        return Span(flat, np.int32(offset // x.itemsize), x.shape)
    flat = allocate_aligned((size,), x.dtype)
    flat[: x.size].reshape(x.shape)[...] = x
    return Span(flat, np.int32(0), x.shape)


def get_span_type(x: jax.ShapeDtypeStruct) -> Span:
    flat = x.update(shape=(x.size + ALIGNMENT // x.dtype.itemsize,))
    return Span(flat, jax.ShapeDtypeStruct((), np.int32), x.shape)


class _MemoryView:
    """Exposes read-only memory at `address` to NumPy, and keeps its `owner` alive."""

    def __init__(self, owner: np.ndarray, address: int, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (size,),
            "typestr": owner.dtype.str,
            "version": 3,
        }
