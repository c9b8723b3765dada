"""The limits on a model's size, which docs/session.md documents."""

import math
from collections.abc import Sequence

import jax

from jaxort import host_resources

MAX_NESTING_DEPTH = 30  # For subgraphs and function calls. Protobuf's own limit is similar.
MAX_NODE_COUNT = 1_000_000  # After functions are inlined.
MAX_AXIS_SIZE = 2**31 - 1  # Indices are computed in int32.


def _get_max_memory_bytes() -> int:
    return max(
        host_resources.get_host_memory_bytes(),
        *map(host_resources.get_device_memory_bytes, jax.local_devices()),
    )


def check_tensor_size(shape: Sequence[int], itemsize: int) -> None:
    """Raises `MemoryError` if the tensor exceeds every device's memory, or `MAX_AXIS_SIZE`."""
    byte_count = math.prod(shape) * itemsize
    if byte_count > host_resources.get_host_memory_bytes() and byte_count > _get_max_memory_bytes():
        raise MemoryError(
            f"a tensor of shape {list(shape)} needs {byte_count / 1e9:,.0f} GB, "
            f"and the memory is {_get_max_memory_bytes() / 1e9:,.0f} GB"
        )
    if max(shape, default=0) > MAX_AXIS_SIZE:
        raise MemoryError(f"a tensor of shape {list(shape)} has an axis of over {MAX_AXIS_SIZE:,}")
