"""OrtValue, a tensor that stays on its device, and OrtDevice."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxort import errors
from jaxort.cuda import dlpack, driver
from jaxort.cuda.arrays import CudaArray
from jaxort.data_types import DataType
from jaxort.graph.interface import Port
from jaxort.ops.common import get_numpy_dtype, map_tensors
from jaxort.ort import providers
from jaxort.runtime import kv_caches
from jaxort.shapes import padding
from jaxort.typing import Array, PyTree

# A value of `onnx.TensorProto.DataType`, or a NumPy dtype.
type ElementType = int | DTypeLike
type Tensor = Array | padding.PaddedArray | CudaArray

_DEVICE_TYPE_CODES = {"cpu": 0, "cuda": 1, "tpu": 3}  # onnxruntime's codes for CPU, GPU and NPU.


@dataclasses.dataclass(frozen=True)
class OrtDevice:
    name: str
    index: int

    @classmethod
    def make(cls, ort_device_name: str, device_id: int = 0, vendor_id: int = -1) -> "OrtDevice":
        name = {"gpu": "cuda"}.get(ort_device_name.lower(), ort_device_name.lower())
        providers.get_jax_device(name, index := max(device_id or 0, 0) * (name != "cpu"))
        return cls(name, index)

    def device_id(self) -> int:
        return self.index

    def device_type(self) -> int:
        return _DEVICE_TYPE_CODES[self.name]

    @property
    def jax_device(self) -> jax.Device:
        return providers.get_jax_device(self.name, self.index)

    @functools.cached_property
    def context(self) -> driver.Context | None:
        return driver.find_context(self.jax_device) if self.name == "cuda" else None


CPU = OrtDevice("cpu", 0)


def to_numpy_dtype(element_type: ElementType) -> np.dtype:
    return (
        get_numpy_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    )


class OrtValue:
    """Holds either mutable memory or an immutable result.

    Mutable memory is a NumPy array or a `CudaArray`. A result keeps its program's buffer, padded
    and possibly aliased, until its address is requested. Sequences, maps and optionals are stored
    in the representation that `run` returns.
    """

    def __init__(
        self, content: PyTree, device: OrtDevice = CPU, *, is_result: bool = False
    ) -> None:
        self._content, self._device, self._is_result = content, device, is_result

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: np.ndarray,
        /,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        """Copies `numpy_obj` to the device. On the CPU it shares the array's memory instead."""
        if not isinstance(numpy_obj, np.ndarray | np.generic):
            raise errors.InvalidArgument(
                f"Expected a NumPy array, not a {type(numpy_obj).__name__}."
            )
        device = OrtDevice.make(device_type, device_id)
        if device == CPU:
            return cls(np.asarray(numpy_obj, order="C"))
        if numpy_obj.dtype.kind in "OSTU" or not numpy_obj.dtype.isnative:
            raise errors.InvalidArgument(
                f"An array of {numpy_obj.dtype} cannot be put on the device {device.name!r}."
            )
        if device.context:
            return cls(CudaArray.from_numpy(device.context, np.asarray(numpy_obj)), device)
        with jax.enable_x64(True):
            return cls(
                jax.device_put(np.array(numpy_obj), device.jax_device), device, is_result=True
            )

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, /, onnx_element_type: int
    ) -> "OrtValue":
        return cls.ortvalue_from_numpy(data.view(get_numpy_dtype(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> "OrtValue":
        return cls.ortvalue_from_numpy(
            np.zeros(shape, to_numpy_dtype(element_type)), device_type, device_id
        )

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":  # noqa: ANN401
        """Shares the memory of a DLPack capsule, or of anything that has `__dlpack__`."""
        if not hasattr(data, "__dlpack__"):
            data = dlpack.Capsule(data)
        device_type, device_id = data.__dlpack_device__()
        if device_type != dlpack.CPU_DEVICE_TYPE:
            device = OrtDevice.make(
                "cuda" if device_type == dlpack.CUDA_DEVICE_TYPE else str(device_type), device_id
            )
            return cls(dlpack.import_array(data), device)
        if re.search("bfloat|float8", str(getattr(data, "dtype", ""))):  # NumPy's DLPack lacks it.
            x = np.asarray(jax.dlpack.from_dlpack(data))
        else:
            x = np.from_dlpack(data)
        dlpack.check_contiguous(x.shape, tuple(stride // x.itemsize for stride in x.strides))
        return cls(x)

    def numpy(self) -> PyTree:
        """Returns the value's own memory on the CPU, and a copy on other devices."""
        return self._get_memory() if self._device == CPU else self._copy_to_host()

    def data_ptr(self) -> int:
        memory = self._get_memory()
        return memory.address if isinstance(memory, CudaArray) else memory.ctypes.data

    def update_inplace(self, data: "OrtValue | ArrayLike") -> None:
        self._write_tensor(
            data._content if isinstance(data, OrtValue) else np.array(data), "the OrtValue"
        )

    def shape(self) -> list[int]:
        return list(self._content.shape)

    def element_type(self) -> int:
        return self._create_port().element_type.value

    def data_type(self) -> str:
        return self._create_port().type_name

    def tensor_size_in_bytes(self) -> int:
        bit_width = self._create_port().element_type.get_bit_width()
        return math.ceil(math.prod(self.shape()) * bit_width / 8)

    def device_name(self) -> str:
        return self._device.name

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return hasattr(self._content, "dtype")

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: object) -> object:
        if isinstance(memory := self._get_memory(), CudaArray):
            memory.context.synchronize(driver.DEFAULT_STREAM)
            return dlpack.export_capsule(memory)
        return memory.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1 if self._device == CPU else 2, self._device.index

    def _create_port(self) -> Port:
        is_list = self.is_tensor_sequence()
        dtype = (self._content[0] if is_list else self._content).dtype
        return Port("", DataType.from_numpy(dtype), None, ("seq(",) * is_list)

    def _get_memory(self) -> PyTree:
        """Returns the content as mutable memory, whose address is stable from then on."""
        if not self._is_result:
            return self._content
        if self._device == CPU:
            self._content = np.array(self._content, order="C")
        elif context := self._device.context:
            self._content = _as_cuda_array(context, self._content).copy()
        else:
            raise errors.NotImplemented("A tensor on a TPU has no address.")
        self._is_result = False
        return self._content

    def _copy_to_host(self) -> PyTree:
        return map_tensors(lambda x: np.array(x, order="C"), self._content)

    def _check_assignable(self, x: Tensor, description: str) -> None:
        if not self.is_tensor() or (x.shape, x.dtype) != (self._content.shape, self._content.dtype):
            raise errors.InvalidArgument(
                f"A tensor of {x.dtype}{list(x.shape)} does not fit {description}, "
                f"which is {self.data_type()} of shape {self.shape()}."
            )
        is_memory = isinstance(self._content, np.ndarray) and not self._is_result
        if is_memory and not self._content.flags.writeable:
            raise errors.InvalidArgument(f"The memory of {description} is read-only.")

    def _write_tensor(self, x: Tensor, description: str) -> None:
        self._check_assignable(x, description)
        if self._device.name == "tpu":
            self._content = wrap_result(x, self._device)._content
        elif isinstance(memory := self._get_memory(), CudaArray):
            memory.write(_as_cuda_array(memory.context, wrap_result(x, self._device)._content))
        else:
            memory[...] = np.asarray(x)


def _as_cuda_array(
    context: driver.Context, x: CudaArray | jax.Array | padding.PaddedArray
) -> CudaArray:
    return x if isinstance(x, CudaArray) else dlpack.import_result(context, x)


def wrap_result(result: PyTree, device: OrtDevice) -> OrtValue:
    """Returns a run's `result` on `device`. NumPy arrays may alias feeds, so they are copied."""
    if type(result) is CudaArray and result.context is device.context:
        return OrtValue(result, device, is_result=True)
    if device.name == "cpu" and kv_caches.is_growing_view(result):
        return OrtValue(result, is_result=True)
    if isinstance(result, jax.Array | padding.PaddedArray):
        return OrtValue(padding.move_to_device(result, device.jax_device), device, is_result=True)
    copy = OrtValue(result)._copy_to_host()
    if isinstance(copy, np.ndarray) and copy.dtype != object and device != CPU:
        return OrtValue.ortvalue_from_numpy(copy, device.name, device.index)
    return OrtValue(copy)
