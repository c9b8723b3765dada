"""Runs the weight transforms, and uploads their results to the devices."""

import concurrent.futures
import threading
from collections.abc import Sequence

import jax
import numpy as np

from jaxort import errors, garbage_collection, jax_internals
from jaxort.lowering.steps import Slot
from jaxort.lowering.weight_transforms import WeightTransform
from jaxort.ops.context import LoweringContext
from jaxort.runtime.devices import Devices, put_sharded
from jaxort.shapes.padding import ALIGNMENT
from jaxort.typing import Array, PyTree

_BLOCK_BYTES = 32 * 2**20


@errors.wrap_errors(errors.RuntimeException, "The weights cannot be put on the device")
def upload_weights(
    transforms: Sequence[WeightTransform], context: LoweringContext, devices: Devices
) -> dict[Slot, PyTree]:
    """Processes two weights at a time, so that a full second copy of the model never exists."""
    arena, device = _Arena(), devices.local_device
    total_bytes, total_lock = 0, threading.Lock()

    def upload_array(x: Array) -> jax.Array:
        nonlocal total_bytes
        with total_lock:
            total_bytes += x.nbytes
            devices.check_memory_limit(total_bytes, "The weights")
        if devices.is_multi_device:
            return put_sharded(np.asarray(x), devices.replicated_sharding)
        if device.platform == "cpu" and isinstance(x, np.ndarray):
            x = arena.copy_aligned(x)  # JAX aliases this aligned copy.
        return jax.device_put(x, None if devices.is_default else device)

    def prepare_weight(transform: WeightTransform) -> tuple[Slot, PyTree]:
        with jax_internals.use_default_config(), jax.default_device(device):
            return transform.slot, jax.tree.map(upload_array, transform.apply({}, context))

    with concurrent.futures.ThreadPoolExecutor(2, "jaxort-weights") as pool:
        weights = dict(pool.map(prepare_weight, transforms))
    garbage_collection.release_free_memory()
    return weights


class _Arena:
    """Allocates weights contiguously in large blocks, for which NumPy requests huge pages."""

    def __init__(self) -> None:
        self._free, self._lock = np.empty(0, np.uint8), threading.Lock()

    def copy_aligned(self, x: np.ndarray) -> np.ndarray:
        with self._lock:
            if x.nbytes + ALIGNMENT > self._free.size:
                self._free = np.empty(max(_BLOCK_BYTES, x.nbytes + ALIGNMENT), np.uint8)
            start = -self._free.ctypes.data % ALIGNMENT
            block, self._free = np.split(self._free[start:], [x.nbytes])
        result = block.view(x.dtype).reshape(x.shape)
        result[...] = x
        return result
