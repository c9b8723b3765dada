"""The descriptors with which kernels reach a key-value cache by address."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

type Size = int | Array  # An array inside a kernel.

ADDRESS_WORDS = 8  # Four addresses: the past's keys and values, and then the present's.
PAST_DESCRIPTOR_SIZE = 4  # An address in two words, a capacity and a length.
MAX_CACHE_SIZE = 2**31 - 1  # In elements. A kernel indexes in int32.


class CacheLayout(NamedTuple):
    """The past and the present are [batch, key heads, capacity, head size].

    Attributes:
        is_in_place: The present is the past's memory, so only the new rows are written.
        min_start: The rows before this index must not be written.
    """

    past_capacity: Size
    present_capacity: Size
    past_length: Size
    present_length: Size
    head_size: Size
    is_in_place: Size = False
    min_start: Size = 0


DESCRIPTOR_SIZE = ADDRESS_WORDS + len(CacheLayout._fields)


def make_descriptors(
    past_addresses: Sequence[int], present_addresses: Sequence[int], layout: CacheLayout
) -> np.ndarray:
    """Returns a descriptor for each two addresses, which are those of a layer's keys and values."""
    descriptors = np.empty((len(past_addresses) // 2, DESCRIPTOR_SIZE), np.int32)
    addresses = np.array([past_addresses, present_addresses], np.uint64).reshape(2, -1, 2)
    descriptors[:, :ADDRESS_WORDS] = np.concatenate(addresses, 1).view(np.int32)
    descriptors[:, ADDRESS_WORDS:] = layout
    return descriptors


def make_past_descriptors(addresses: Sequence[int], capacity: int, length: int) -> np.ndarray:
    """Returns a descriptor for each past that a kernel only reads."""
    descriptors = np.empty((len(addresses), PAST_DESCRIPTOR_SIZE), np.int32)
    descriptors.view(np.uint64)[:, 0], descriptors[:, 2:] = addresses, (capacity, length)
    return descriptors


def read_past_descriptor(descriptor: Any) -> tuple[Size, Size]:  # noqa: ANN401
    """Returns the capacity and the length from an array or a kernel's reference."""
    return descriptor[2], descriptor[3]
