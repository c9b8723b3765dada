"""XLA FFI handlers written in Python, for calls that are too rare to need speed.

The word indices are those of xla/ffi/api/c_api.h.
"""

import ctypes
from _ctypes import CFuncPtr
from collections.abc import Callable

_FFI_VERSION = [0, 3]  # The oldest FFI version that has these structures.
_METADATA_EXTENSION = 1  # XLA_FFI_Extension_Metadata
_INITIALIZE_STAGE = 2  # XLA_FFI_ExecutionStage_INITIALIZE
_STREAM_GET, _THREAD_POOL_SCHEDULE, _THREAD_POOL_NUM_THREADS = 10, 17, 18  # In XLA_FFI_Api.

_FunctionType = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


class CallFrame:
    """A view of the XLA_FFI_CallFrame at `address`."""

    def __init__(self, address: int) -> None:
        self._api, self._context = _read_word(address, 2), _read_word(address, 3)
        self.is_initializing = ctypes.c_int.from_address(address + 32).value == _INITIALIZE_STAGE

    def get_stream(self) -> int:
        return self._call_api(_STREAM_GET, 0)[0]

    def count_threads(self) -> int:
        count = ctypes.c_int64()
        self._call_api(_THREAD_POOL_NUM_THREADS, ctypes.addressof(count))
        return count.value

    def schedule_task(self, task: CFuncPtr, argument: int) -> None:
        """`task` must be native code: a pool thread that waits for the GIL blocks the exit."""
        address = ctypes.cast(task, ctypes.c_void_p).value or 0
        self._call_api(_THREAD_POOL_SCHEDULE, address, argument)

    def _call_api(self, index: int, *fields: int) -> list[int]:
        """Calls entry `index` with the context and `fields`, and returns the updated `fields`."""
        word_count = 3 + len(fields)
        arguments = (ctypes.c_uint64 * word_count)(8 * word_count, 0, self._context, *fields)
        _FunctionType(_read_word(self._api, index))(arguments)
        return arguments[3:]


def create_handler(function: Callable[[CallFrame], None]) -> CFuncPtr:
    """Wraps `function` for `jax.ffi.pycapsule`. Its exceptions do not propagate into XLA."""

    def handle_call(frame: int) -> None:
        extension = _read_word(frame, 1)
        if extension and ctypes.c_int.from_address(extension + 8).value == _METADATA_EXTENSION:
            (ctypes.c_int * 2).from_address(_read_word(extension, 3) + 24)[:] = [*_FFI_VERSION]
        else:
            function(CallFrame(frame))

    return _FunctionType(handle_call)


def _read_word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value
