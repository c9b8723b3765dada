"""The GPU memory that launches copy their buffers through, and its page-locked mirror on the host.

All programs on a GPU share one area, since a call holds the GPU's `Context` until it is complete.
"""

import numpy as np

from jaxort.addresses import view_host_memory
from jaxort.cuda.arrays import Allocation, copy_bytes
from jaxort.cuda.driver import DEFAULT_STREAM, Context, call_driver, create_handle

ALIGNMENT = 256  # The alignment of CUDA's allocations, which cuBLAS and cuDNN may rely on.

_MIN_BYTES = 2**20


class StagingArea:
    """A staging buffer and its host mirror. All methods require that the context is entered."""

    def __init__(self) -> None:
        self.address = self.byte_count = self._mirror_address = 0
        self.memory: Allocation | None = None
        self._mirror = np.empty(0, np.uint8)

    def get_mirror(self, byte_count: int) -> np.ndarray:
        """Returns at least `byte_count` bytes. Growing discards the contents."""
        if byte_count > len(self._mirror) or not self._mirror_address:
            size = _round_up(byte_count)
            address = create_handle("cuMemAllocHost_v2", size)
            if self._mirror_address:
                call_driver("cuStreamSynchronize", DEFAULT_STREAM)
                call_driver("cuMemFreeHost", self._mirror_address)
            self._mirror_address = address
            self._mirror = view_host_memory(address, (size,), np.dtype(np.uint8))
        return self._mirror

    def upload_range(self, start: int, stop: int) -> None:
        copy_bytes(self.address + start, self._mirror_address + start, stop - start)

    def download_range(self, start: int, stop: int) -> None:
        copy_bytes(self._mirror_address + start, self.address + start, stop - start)


_AREAS: dict[Context, StagingArea] = {}


def reserve_area(context: Context, byte_count: int) -> StagingArea:
    """Returns the context's area, with at least `byte_count` bytes. Growing moves it."""
    area = _AREAS.get(context) or _AREAS.setdefault(context, StagingArea())
    if byte_count > area.byte_count or not area.memory:
        area.memory = Allocation(context, size := _round_up(byte_count))
        area.address, area.byte_count = area.memory.address, size
    return area


def _round_up(byte_count: int) -> int:
    return max(1 << (byte_count - 1).bit_length(), _MIN_BYTES)
