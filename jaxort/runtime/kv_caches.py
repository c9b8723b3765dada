"""Chooses the memory of a decoder's new key-value cache, so that a step copies as little as it can.

- A present that is bound to its past's memory is updated in place.
- A present that stays in an OrtValue is a read-only view of a buffer with spare capacity. The next
  step appends to that buffer, unless another step already has, so no view ever changes.
- Any other present is a new contiguous array.
"""

import dataclasses
import itertools
import math
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxort import limits
from jaxort.addresses import get_addresses
from jaxort.interpreter.buffers import BufferPool
from jaxort.kernels.cache_descriptors import (
    MAX_CACHE_SIZE,
    CacheLayout,
    make_descriptors,
    make_past_descriptors,
)
from jaxort.lowering.steps import Slot

_F32 = np.dtype(np.float32)
_MIN_CAPACITY = 256  # In rows.


class _GrowingBuffer(mmap.mmap):
    """The memory of a group of caches. Its pages are mapped when they are first written.

    Attributes:
        extendable: Holds the length and the ids of the longest views, until a step pops them.
    """

    extendable: dict[tuple[int, ...], bool]


class _Presents(NamedTuple):
    """`arrays` are the first rows of the elements of `memory`, which is writable."""

    memory: np.ndarray
    arrays: list[np.ndarray]
    is_extension: bool = False  # The memory already holds the pasts.


def is_growing_view(x: object) -> bool:
    """Whether `x` is a view of a growing cache, and so never changes."""
    return type(x) is np.ndarray and type(getattr(x.base, "base", None)) is _GrowingBuffer


@dataclasses.dataclass(slots=True)
class RunCaches:
    """The `CacheAllocator` of one run. It must outlive the run, whose kernels have only addresses.

    Attributes:
        feeds: All the inputs of the run, which no present may overwrite.
        destinations: The memory that outputs are bound to.
        may_grow: Whether the caller keeps the results in OrtValues.
        output_slots: The outputs of the current node, of which the presents are the last.
        has_appended: Whether a kernel is to extend a past's buffer.
    """

    pool: BufferPool
    feeds: Sequence[object]
    destinations: Mapping[Slot, Any]
    may_grow: bool
    output_slots: Sequence[Slot] = ()
    has_appended: bool = False
    _copies: list[np.ndarray] = dataclasses.field(default_factory=list)

    def allocate_presents(
        self,
        pasts: Sequence[np.ndarray],
        leading_shape: tuple[int, ...],
        total_length: int,
        is_aligned: bool,
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        shapes = [x.shape[2:] for x in pasts]
        if shapes[::2] != shapes[1::2]:
            raise ValueError("the inputs past_key and past_value must have the same shape")
        destinations = list(map(self.destinations.get, self.output_slots[-len(pasts) :]))
        descriptors, presents = [], list[np.ndarray]()
        for (past_length, head_size), run in itertools.groupby(shapes):
            group = slice(len(presents), len(presents) + len(list(run)))
            shape = *leading_shape, max(past_length, total_length), head_size
            _check_size(len(pasts[group]), shape)
            group_descriptors, group_presents = self._bind_destinations(
                pasts[group], destinations[group], shape
            ) or self._bind_new_memory(pasts[group], shape, may_extend=is_aligned)
            descriptors.append(group_descriptors)
            presents += group_presents
        return np.concatenate(descriptors), presents

    def describe_pasts(self, pasts: Sequence[np.ndarray]) -> np.ndarray:
        _check_size(len(pasts), pasts[0].shape)
        return make_past_descriptors(*self._locate_pasts(pasts), pasts[0].shape[2])

    def append_rows(self, pasts: Sequence[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
        batch, heads, past_length, head_size = pasts[0].shape
        length = past_length + rows.shape[3]
        presents = self._allocate_memory(pasts, (batch, heads, length, head_size), may_extend=True)
        if not presents.is_extension:
            np.stack(pasts, out=presents.memory[:, :, :, :past_length])
        presents.memory[:, :, :, past_length:length] = rows
        return presents.arrays

    def _bind_destinations(
        self,
        pasts: Sequence[np.ndarray],
        destinations: Sequence[np.ndarray | None],
        shape: tuple[int, ...],
    ) -> tuple[np.ndarray, list[np.ndarray]] | None:
        """Returns None unless the kernel can write every present directly to its destination."""
        presents = [
            x
            for x in destinations
            if type(x) is np.ndarray and x.shape == shape and x.dtype == _F32 and x.flags.carray
        ]
        if len(presents) < len(pasts):
            return None
        (past_addresses, capacity), addresses = self._locate_pasts(pasts), get_addresses(presents)
        is_in_place = addresses == past_addresses and pasts[0].shape == shape
        if self._overlaps_feeds(addresses, presents[0].nbytes, pasts if is_in_place else ()):
            return None
        layout = CacheLayout(capacity, shape[2], pasts[0].shape[2], shape[2], shape[3], is_in_place)
        return make_descriptors(past_addresses, addresses, layout), presents

    def _overlaps_feeds(
        self, addresses: Sequence[int], byte_count: int, excluded: Sequence[np.ndarray]
    ) -> bool:
        """Whether the ranges at `addresses` overlap each other, or a feed besides `excluded`."""
        remaining = dict.fromkeys(map(id, excluded), True)  # One array may be fed twice.
        ranges = [(address, address + byte_count) for address in addresses]
        for x in self.feeds:
            if not remaining.pop(id(x), False) and isinstance(x, np.ndarray) and x.size:
                ranges.append(np.lib.array_utils.byte_bounds(x))
        return any(end > start for (_, end), (start, _) in itertools.pairwise(sorted(ranges)))

    def _bind_new_memory(
        self, pasts: Sequence[np.ndarray], shape: tuple[int, ...], *, may_extend: bool
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        memory, presents, is_extension = self._allocate_memory(pasts, shape, may_extend=may_extend)
        (start,), stride, capacity = get_addresses([memory]), memory.strides[0], memory.shape[3]
        addresses, past_length = [start + i * stride for i in range(len(pasts))], pasts[0].shape[2]
        past_addresses, past_capacity = (
            (addresses, capacity) if is_extension else self._locate_pasts(pasts)
        )
        self.has_appended |= is_extension
        layout = CacheLayout(
            past_capacity,
            capacity,
            past_length,
            shape[2],
            shape[3],
            is_extension,
            past_length * is_extension,
        )
        return make_descriptors(past_addresses, addresses, layout), presents

    def _allocate_memory(
        self, pasts: Sequence[np.ndarray], shape: tuple[int, ...], *, may_extend: bool
    ) -> _Presents:
        batch, heads, length, head_size = shape
        growing_shape = batch, heads, max(2 * length, _MIN_CAPACITY), head_size
        size = math.prod(growing_shape)
        if not (self.may_grow and pasts[0].shape[2] < length and 0 < size <= MAX_CACHE_SIZE):
            memory = self.pool.allocate((len(pasts), *shape), _F32)
            return _Presents(memory, list(memory))
        extended: Any = _claim_buffer(pasts, length) if may_extend else None
        memory = extended
        if extended is None:
            buffer = _GrowingBuffer(-1, len(pasts) * size * _F32.itemsize, access=mmap.ACCESS_COPY)
            memory = np.ndarray((len(pasts), *growing_shape), _F32, buffer)
        used = memory[:, :, :, :length]
        used.flags.writeable = False
        views = list(used)
        memory.base.extendable = {(length, *map(id, views)): True}  # type: ignore[union-attr]
        return _Presents(memory, views, extended is not None)

    def _locate_pasts(self, pasts: Sequence[np.ndarray]) -> tuple[list[int], int]:
        """Returns the addresses of `pasts` or of copies, and the rows from one head to the next."""
        (_, heads, capacity, head_size), strides = pasts[0].shape, pasts[0].strides
        row_bytes = head_size * _F32.itemsize
        if not all(x.flags.c_contiguous and x.flags.aligned for x in pasts):
            padded = strides[1] // row_bytes
            expected = heads * padded * row_bytes, padded * row_bytes, row_bytes, _F32.itemsize
            if padded >= capacity and all(
                is_growing_view(x) and x.strides == expected for x in pasts
            ):
                capacity = padded
            else:
                pasts = [np.array(x, order="C") for x in pasts]
                self._copies += pasts
        return get_addresses(pasts), capacity


def _claim_buffer(pasts: Sequence[np.ndarray], length: int) -> np.ndarray | None:
    """Returns the memory of which `pasts` are the longest views, if it has `length` rows."""
    memory: Any = pasts[0].base
    if not is_growing_view(pasts[0]) or any(x.base is not memory for x in pasts):
        return None
    key = pasts[0].shape[2], *map(id, pasts)
    is_claimed = length <= memory.shape[3] and memory.base.extendable.pop(key, False)  # Atomic.
    return memory if is_claimed else None


def _check_size(count: int, shape: tuple[int, ...]) -> None:
    limits.check_tensor_size((count, *shape), _F32.itemsize)
    if math.prod(shape) > MAX_CACHE_SIZE:
        raise ValueError(f"a cache of shape {list(shape)} has 2^31 elements or more")
