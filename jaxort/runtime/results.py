"""Returns results to the caller in memory that nothing else refers to."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxort.cuda.arrays import CudaArray
from jaxort.cuda.launcher import HostCopy
from jaxort.ops.common import map_tensors
from jaxort.shapes.padding import PaddedArray

MAX_COPIED_BYTES = 64 * 1024  # Up to this size, a copy is faster than taking ownership.


def to_owned_arrays(
    results: list[Any], retained: Sequence[Iterable[Any]], is_new: Sequence[bool] = ()
) -> list[Any]:
    """Returns `results` as writable NumPy arrays.

    A large contiguous result keeps its memory, unless it is also in one of `retained`, or occurs
    twice. `is_new` marks the NumPy results that were allocated for the caller.
    """
    owned, reference_counts = [], None
    for index, result in enumerate(results):
        if is_new and is_new[index]:
            owned.append(result)
            continue
        if result is None or isinstance(result, list | dict):
            # A sequence may alias any of the other results.
            return map_tensors(lambda x: np.array(x, order="C"), results)
        x = np.asarray(result)
        is_own_buffer = isinstance(result, jax.Array | PaddedArray | HostCopy)
        if x.nbytes > MAX_COPIED_BYTES and is_own_buffer and x.flags.c_contiguous:
            reference_counts = reference_counts or collections.Counter(
                map(_get_buffer_id, itertools.chain(results, *retained))
            )
            if reference_counts[_get_buffer_id(result)] == 1:
                owned.append(np.asarray(_WritableView(x)).view(x.dtype))
                continue
        owned.append(x.copy())
    return owned


def _get_buffer_id(x: object) -> int:
    return id(x.buffer if type(x) is PaddedArray else x)


def detach_results(results: list[Any], feeds: Sequence[Any]) -> list[Any]:
    """Waits for the results, and copies any that is a feed in GPU memory, which may change."""
    if pending := [y for y in results if type(y) not in (CudaArray, np.ndarray)]:
        jax.block_until_ready(pending)
    feed_ids = set(map(id, feeds))
    return [y.copy() if type(y) is CudaArray and id(y) in feed_ids else y for y in results]


class _WritableView:
    """Exposes the memory of `read_only` to NumPy as writable."""

    def __init__(self, read_only: np.ndarray) -> None:
        self._owner, self.__array_interface__ = read_only, read_only.__array_interface__
        self.__array_interface__["data"] = self.__array_interface__["data"][0], False
