"""Arrays in GPU memory, given by address, and copies between them."""

import dataclasses
import itertools
import math
import operator
import struct
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxort.cuda.driver import DEFAULT_STREAM, Context, call_driver, create_handle

Shape = tuple[int, ...]

# CUDA_MEMCPY2D: the source's and the destination's memory type, address and pitch; width; height.
_MEMCPY_2D = struct.Struct("<16xQ8xQ8xQ16xQ8xQ8xQQQ")
_DEVICE_MEMORY = 2  # CU_MEMORYTYPE_DEVICE


class Allocation:
    """GPU memory that returns to the context's pool when this object is collected.

    Attributes:
        appended_shape: The shape of the latest array that a program appended to in this memory.
            Only that array can be appended to in place: no other array reads beyond it.
    """

    __slots__ = ("_context", "address", "appended_shape")

    def __init__(self, context: Context, byte_count: int) -> None:
        """Requires that `context` has been entered."""
        self.address = 0
        self.appended_shape: Shape | None = None
        self._context = context
        self.address = create_handle(
            "cuMemAllocFromPoolAsync", max(byte_count, 1), context.memory_pool, DEFAULT_STREAM
        )

    def __del__(self) -> None:
        if self.address:
            self._context.release_later("cuMemFreeAsync", self.address, DEFAULT_STREAM)


@dataclasses.dataclass(slots=True, eq=False)
class CudaArray:
    """The leading slice, of size `shape`, of a row-major array of size `extents` at `address`.

    `owner` keeps the memory alive. It is None if the caller bound a pointer.
    """

    context: Context
    address: int
    dtype: np.dtype
    shape: Shape
    extents: Shape
    owner: Any = None

    @classmethod
    def allocate(
        cls, context: Context, dtype: np.dtype, shape: Shape, extents: Shape
    ) -> "CudaArray":
        """Requires that `context` has been entered."""
        memory = Allocation(context, math.prod(extents) * dtype.itemsize)
        return cls(context, memory.address, dtype, shape, extents, memory)

    @classmethod
    def from_numpy(cls, context: Context, x: np.ndarray) -> "CudaArray":
        with context:
            result = cls.allocate(context, x.dtype, x.shape, x.shape)
            result.write(x)
        return result

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the memory, padding included."""
        return math.prod(self.extents) * self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        padded = np.empty(self.extents, self.dtype)
        with self.context:
            copy_bytes(padded.ctypes.data, self.address, padded.nbytes)
            call_driver("cuStreamSynchronize", DEFAULT_STREAM)
        return np.asarray(padded[tuple(map(slice, self.shape))], dtype)

    def copy(self, extents: Shape | None = None) -> "CudaArray":
        """Returns a copy in new memory of size `extents`, by default without padding."""
        with self.context:
            result = self.allocate(self.context, self.dtype, self.shape, extents or self.shape)
            result.write(self)
        return result

    def write(self, x: "np.ndarray | CudaArray") -> None:
        """Copies `x`, of the same shape and dtype, and waits. A NumPy `x` allows no padding."""
        with self.context:
            if isinstance(x, CudaArray):
                copy_array(self.address, self.extents, x)
            else:
                x = np.asarray(x, order="C")
                copy_bytes(self.address, x.ctypes.data, x.nbytes)
            call_driver("cuStreamSynchronize", DEFAULT_STREAM)


def copy_bytes(destination: int, source: int, byte_count: int) -> None:
    """Enqueues a copy between host or device addresses."""
    if byte_count:
        call_driver("cuMemcpyAsync", destination, source, byte_count, DEFAULT_STREAM)


def copy_array(destination: int, extents: Shape, x: CudaArray) -> None:
    """Enqueues a copy of `x` into the leading slice of an array of size `extents`."""
    if extents[1:] == x.extents[1:] == x.shape[1:] or 0 in x.shape:
        return copy_bytes(destination, x.address, math.prod(x.shape) * x.dtype.itemsize)
    (width, _, _), *outer_axes = _merge_axes(x, extents)
    height, destination_pitch, source_pitch = outer_axes[0] if outer_axes else (1, width, width)
    for index in itertools.product(*(range(size) for size, _, _ in outer_axes[1:])):
        offsets = [
            sum(map(operator.mul, index, (axis[i] for axis in outer_axes[1:]))) for i in (1, 2)
        ]
        parameters = _MEMCPY_2D.pack(
            *(_DEVICE_MEMORY, x.address + offsets[1], source_pitch),
            *(_DEVICE_MEMORY, destination + offsets[0], destination_pitch),
            *(width, height),
        )
        # Unlike the asynchronous variant it takes any pitch. Between GPU buffers it does not wait.
        call_driver("cuMemcpy2DUnaligned_v2", parameters)
    return None


def _merge_axes(x: CudaArray, extents: Shape) -> list[tuple[int, int, int]]:
    """Returns (size, stride in `extents`, stride in `x`) in bytes, innermost axis first."""
    destination_stride = source_stride = x.dtype.itemsize
    axes = [(x.dtype.itemsize, 1, 1)]
    for size, destination_extent, source_extent in zip(
        x.shape[::-1], extents[::-1], x.extents[::-1], strict=True
    ):
        inner_size, *strides = axes[-1]
        if (inner_size * strides[0], inner_size * strides[1]) == (
            destination_stride,
            source_stride,
        ):
            axes[-1] = inner_size * size, strides[0], strides[1]
        elif size > 1:
            axes.append((size, destination_stride, source_stride))
        destination_stride *= destination_extent
        source_stride *= source_extent
    return axes
