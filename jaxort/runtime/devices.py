"""The devices that run a model: one, or several that split the batch."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxort import errors, host_resources, jax_internals
from jaxort.cuda import graphs
from jaxort.cuda.arrays import CudaArray
from jaxort.cuda.driver import Context
from jaxort.shapes import padding
from jaxort.shapes.padding import PaddedArray
from jaxort.typing import Array


@dataclasses.dataclass(frozen=True)
class Devices:
    """A model's devices. With several, XLA partitions each program, with the same results.

    They may belong to several processes. Each then makes the same calls, and gets full results.

    Attributes:
        members: The JAX devices.
        is_default: Whether the user chose no device, so that a call follows its inputs, as in JAX.
        context: The CUDA context of a single GPU, whose programs then run as CUDA graphs.
        keeps_subnormals: Whether to undo XLA's flushing of subnormal floats to zero on a CPU.
        memory_limit: The maximum size in bytes of the weights and one program's buffers.
        thread_count: The pool size of a session's own CPU client, or None for JAX's clients.
    """

    members: tuple[jax.Device, ...]
    is_default: bool = False
    context: Context | None = None
    keeps_subnormals: bool = False
    memory_limit: int | None = None
    thread_count: int | None = None

    @classmethod
    def from_cpu(cls, thread_count: int | None, keeps_subnormals: bool) -> "Devices":
        """Returns a synchronous CPU device with at most `thread_count` threads."""
        cpu_count = host_resources.get_host_cpu_count()
        thread_count = min(thread_count or cpu_count, cpu_count)
        purpose = "" if keeps_subnormals else "flushing"
        device = jax_internals.get_synchronous_cpu_device(purpose, thread_count)
        return cls((device,), keeps_subnormals=keeps_subnormals, thread_count=thread_count)

    @property
    def host_device(self) -> jax.Device:
        """The device of host steps whose operators have no NumPy implementation."""
        return jax_internals.get_synchronous_cpu_device(thread_count=self.thread_count)

    @functools.cached_property
    def local_device(self) -> jax.Device:
        return next(
            device
            for device in self.members
            if device.process_index == device.client.process_index()
        )

    @functools.cached_property
    def is_multi_device(self) -> bool:
        return len(self.members) > 1

    @functools.cached_property
    def is_cpu(self) -> bool:
        return self.local_device.platform == "cpu" and not self.context

    @functools.cached_property
    def replicated_sharding(self) -> jax.sharding.Sharding:
        """The sharding that puts a full copy of an array on each device."""
        if self.is_multi_device:
            return NamedSharding(Mesh(self.members, "batch"), PartitionSpec())
        return jax.sharding.make_single_device_sharding(self.local_device)

    @functools.cached_property
    def _batch_sharding(self) -> NamedSharding:
        return NamedSharding(Mesh(self.members, "batch"), PartitionSpec("batch"))

    def apply_batch_sharding(self, x: jax.Array) -> jax.Array:
        """Shards `x` along its leading axis inside a program, where that need not divide evenly."""
        if self.is_default:
            return x
        is_sharded = self.is_multi_device and x.ndim and x.shape[0] > 1
        return jax.lax.with_sharding_constraint(
            x, self._batch_sharding if is_sharded else self.replicated_sharding
        )

    def get_argument_sharding(self, shape: Sequence[int]) -> jax.sharding.Sharding:
        """Returns an argument's sharding, which is replicated unless its batch divides evenly."""
        is_divisible = (
            self.is_multi_device and shape and shape[0] and shape[0] % len(self.members) == 0
        )
        return self._batch_sharding if is_divisible else self.replicated_sharding

    def contains_array(self, x: jax.Array) -> bool:
        return x.devices() == set(self.members)

    def move_array(self, x: jax.Array | PaddedArray | CudaArray) -> Array | PaddedArray | CudaArray:
        """Returns `x` on these devices, or as a NumPy array if it must pass through the host."""
        if isinstance(x, CudaArray):
            return x if x.context is self.context else np.asarray(x)
        if self.contains_array(x.buffer if isinstance(x, PaddedArray) else x):
            return x
        return (
            np.asarray(x) if self.is_multi_device else padding.move_to_device(x, self.local_device)
        )

    def measure_peak_bytes(self) -> int:
        """Returns the sum of the peak usage of each allocator on the local device. A CPU has 0."""
        clients = [
            self.local_device,
            *([graphs.get_private_device(self.context)] if self.context else []),
        ]
        peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in clients]
        return sum(peaks) + (self.context.measure_peak_bytes() if self.context else 0)

    def check_program_memory(self, resident_bytes: int, executable: jax.stages.Compiled) -> None:
        if self.memory_limit is not None and (usage := executable.memory_analysis()):
            byte_count = resident_bytes + usage.temp_size_in_bytes + usage.output_size_in_bytes
            self.check_memory_limit(
                byte_count, "The weights and the buffers for these input shapes"
            )

    def check_memory_limit(self, byte_count: int, consumer: str) -> None:
        if self.memory_limit is not None and byte_count > self.memory_limit:
            raise errors.Fail(
                f"{consumer} need {byte_count:,} bytes on the GPU, "
                f"but gpu_mem_limit is {self.memory_limit:,}."
            )


def put_sharded(x: Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """Puts `x` on devices. Of a NumPy array, each process reads only its own devices' shards."""
    if isinstance(x, jax.Array):
        return jax.device_put(x, sharding)
    return jax.make_array_from_callback(x.shape, sharding, lambda index: np.array(x[index]))


def find_device(platform: str, device_id: int) -> jax.Device:
    """Returns the device that another process has described, since a device cannot be pickled."""
    (device,) = (each for each in jax.devices(platform) if each.id == device_id)
    return device
