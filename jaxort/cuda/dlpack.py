"""Zero-copy exchange of `CudaArray`s with JAX and other libraries, through DLPack."""

import ctypes
import math
import types
from typing import Protocol

import jax
import numpy as np

from jaxort import errors, jax_internals
from jaxort.cuda import driver
from jaxort.cuda.arrays import CudaArray
from jaxort.shapes.padding import PaddedArray

CPU_DEVICE_TYPE, CUDA_DEVICE_TYPE = 1, 2  # DLDeviceType

_LEGACY_DEFAULT_STREAM = 1  # As `__dlpack__` numbers it.

# DLDataTypeCode, for each type whose elements XLA and NumPy store identically.
_DTYPE_NAMES = {
    0: "int8 int16 int32 int64",
    1: "uint8 uint16 uint32 uint64",
    2: "float16 float32 float64",
    4: "bfloat16",
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
}
TYPE_CODES = {
    np.dtype(name): code for code, names in _DTYPE_NAMES.items() for name in names.split()
}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in TYPE_CODES.items()}


class SupportsDLPack(Protocol):
    """A tensor of any library that can export itself as a DLPack capsule."""

    def __dlpack__(self, *, stream: int | None = None) -> object: ...


class _Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _get_tensor(capsule: object) -> _Tensor:
    return _Tensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))


class Capsule:
    """Wraps a raw DLPack capsule in the `__dlpack__` protocol that libraries require."""

    def __init__(self, capsule: object) -> None:
        tensor = _get_tensor(capsule)
        self._capsule, self._device = capsule, (tensor.device_type, tensor.device_id)
        self.dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


def export_capsule(x: CudaArray, device_type: int = CUDA_DEVICE_TYPE) -> object:
    """Returns a capsule of all of `x.extents`, which keeps `x.owner` alive.

    NumPy builds the capsule and its deleter, and never reads the memory.
    """
    if x.dtype not in TYPE_CODES:
        raise errors.NotImplemented(f"DLPack cannot describe an array of {x.dtype}.")
    interface = {"data": (x.address, False), "shape": x.extents, "typestr": f"u{x.dtype.itemsize}"}
    holder = types.SimpleNamespace(__array_interface__=interface, owner=x.owner)
    capsule = np.asarray(holder).__dlpack__()
    tensor = _get_tensor(capsule)
    tensor.device_type, tensor.device_id = device_type, x.context.ordinal
    tensor.code = TYPE_CODES[x.dtype]
    return capsule


def import_array(source: jax.Array | SupportsDLPack) -> CudaArray:
    """Returns a zero-copy view of the GPU tensor `source`."""
    if isinstance(source, jax.Array):
        capsule = source.block_until_ready().__dlpack__()
    else:
        capsule = source.__dlpack__(stream=_LEGACY_DEFAULT_STREAM)
    tensor = _get_tensor(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise errors.InvalidArgument(
            f"The DLPack type with code {tensor.code} and {tensor.bits} bits is unsupported."
        )
    if tensor.strides:
        check_contiguous(shape, tuple(tensor.strides[: tensor.ndim]))
    context = driver.get_context(tensor.device_id)
    return CudaArray(context, tensor.data + tensor.byte_offset, dtype, shape, shape, capsule)


def import_result(context: driver.Context, x: jax.Array | PaddedArray) -> CudaArray:
    """Returns a JAX array on the context's GPU as a `CudaArray`, in the same memory if possible."""
    if x.dtype not in TYPE_CODES or 0 in x.shape:
        return CudaArray.from_numpy(context, np.asarray(x))
    array = import_array(x.buffer if isinstance(x, PaddedArray) else x)
    array.shape = x.shape
    return array


def check_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """Raises unless `strides`, in elements, are row-major."""
    if 0 not in shape and any(
        size > 1 and stride != math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    ):
        raise errors.InvalidArgument(
            f"A DLPack tensor must be contiguous, but this one has shape {shape} and strides "
            f"{strides}. Pass a contiguous copy."
        )


def view_in_jax(x: CudaArray, device: jax.Device) -> jax.Array:
    """Returns all of `x.extents` as a JAX array in the same memory."""
    device_type = CPU_DEVICE_TYPE if device.platform == "cpu" else CUDA_DEVICE_TYPE
    return jax_internals.import_capsule(export_capsule(x, device_type), device)
