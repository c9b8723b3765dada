"""The CUDA driver API, and the per-GPU state that jaxort keeps through it.

All of jaxort's copies and launches go to the legacy default stream, which orders them after the
work that PyTorch and CuPy enqueue by default.
"""

import ctypes
import functools
import threading
from collections.abc import Callable

import jax

from jaxort import errors

DEFAULT_STREAM = 0

_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_RELEASE_THRESHOLD = 4  # CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
_PEAK_USAGE = 8  # CU_MEMPOOL_ATTR_USED_MEM_HIGH

_PARAMETER_COUNTS = {
    "cuCtxPopCurrent_v2": 1,
    "cuCtxPushCurrent_v2": 1,
    "cuCtxSynchronize": 0,
    "cuDeviceGet": 2,
    "cuDevicePrimaryCtxRetain": 2,
    "cuGraphDestroy": 1,
    "cuGraphExecDestroy": 1,
    "cuGraphInstantiateWithFlags": 3,
    "cuGraphLaunch": 2,
    "cuMemAllocFromPoolAsync": 4,
    "cuMemAllocHost_v2": 2,
    "cuMemFreeAsync": 2,
    "cuMemFreeHost": 1,
    "cuMemPoolCreate": 2,
    "cuMemPoolGetAttribute": 3,
    "cuMemPoolSetAttribute": 3,
    "cuMemcpy2DUnaligned_v2": 1,
    "cuMemcpyAsync": 4,
    "cuStreamBeginCapture_v2": 2,
    "cuStreamEndCapture": 2,
    "cuStreamSynchronize": 1,
}


# On 64-bit Linux, every parameter of these functions is passed like a pointer.
PROTOTYPES = {
    name: ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)
    for name, count in _PARAMETER_COUNTS.items()
}


@functools.cache
def load_functions() -> dict[str, Callable[..., int]]:
    library = ctypes.CDLL("libcuda.so.1")
    return {name: prototype((name, library)) for name, prototype in PROTOTYPES.items()}


def call_driver(name: str, *arguments: object) -> None:
    if status := load_functions()[name](*arguments):
        cause = "the GPU is out of memory" if status == _OUT_OF_MEMORY else f"status {status}"
        raise errors.RuntimeException(f"CUDA's {name} failed: {cause}.")


def create_handle(name: str, *arguments: object) -> int:
    """Calls a driver function whose first parameter receives a handle or an address."""
    handle = ctypes.c_uint64()
    call_driver(name, ctypes.byref(handle), *arguments)
    return handle.value


class Context:
    """A GPU's primary context, which JAX and PyTorch also use.

    Entering it makes it current and excludes jaxort's other threads from the GPU.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._lock = threading.RLock()
        self._releases: list[tuple[str, tuple[int, ...]]] = []
        self._handle = create_handle(
            "cuDevicePrimaryCtxRetain", create_handle("cuDeviceGet", ordinal)
        )
        # CUmemPoolProps: pinned memory that cannot be exported, located on the device `ordinal`.
        properties = (ctypes.c_int * 22)(1, 0, 1, ordinal)
        with self:
            self.memory_pool = create_handle("cuMemPoolCreate", properties)
            # By default, a pool returns its free memory to the system at each synchronization.
            unlimited = ctypes.byref(ctypes.c_int64(-1))
            call_driver("cuMemPoolSetAttribute", self.memory_pool, _RELEASE_THRESHOLD, unlimited)

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            call_driver("cuCtxPushCurrent_v2", self._handle)
            while self._releases:
                name, arguments = self._releases.pop()
                call_driver(name, *arguments)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            call_driver("cuCtxPopCurrent_v2", None)
        finally:
            self._lock.release()

    def release_later(self, name: str, *arguments: int) -> None:
        """Defers a driver call to the next entry, since a finalizer may run on any thread."""
        self._releases.append((name, arguments))

    def measure_peak_bytes(self) -> int:
        """Returns the peak number of bytes allocated from `memory_pool`."""
        peak = ctypes.c_uint64()
        with self:
            call_driver("cuMemPoolGetAttribute", self.memory_pool, _PEAK_USAGE, ctypes.byref(peak))
        return peak.value

    def synchronize(self, stream: int | None = None) -> None:
        """Waits for the work on `stream`, or on all streams if it is None."""
        with self:
            if stream is None:
                call_driver("cuCtxSynchronize")
            else:
                call_driver("cuStreamSynchronize", stream)


_CONTEXTS: dict[int, Context] = {}


def get_context(ordinal: int) -> Context:
    """Requires that CUDA has been initialized."""
    return _CONTEXTS.get(ordinal) or _CONTEXTS.setdefault(ordinal, Context(ordinal))


def find_context(device: jax.Device) -> Context | None:
    """Returns None unless `device` is a CUDA GPU."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    return get_context(device.local_hardware_id) if is_cuda else None
