"""XLA's autotuning, as a job for the worker process, while an untuned program serves the calls.

A thread would not do: the autotuner synchronizes the whole GPU, which invalidates a graph capture.
"""

import concurrent.futures
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from jaxort import jax_internals
from jaxort.cuda import graphs
from jaxort.runtime import disk_cache, executables, fingerprints, worker
from jaxort.runtime.devices import Devices, find_device
from jaxort.runtime.program import Program, get_device

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    """A StableHLO module in bytecode, its untuned executable, and how to compile it again."""

    module: bytes
    executable: bytes
    platform: str
    device_id: int
    options: Mapping[str, Any]

    def __call__(self) -> bytes:
        """Returns the tuned executable, serialized."""
        device = find_device(self.platform, self.device_id)
        graphs.register_end_handler(device)
        untuned = executables.deserialize_compiled(self.executable, device)
        tuned = jax_internals.recompile_module(untuned, self.module, self.options)
        return executables.serialize_compiled(tuned)


def submit_search(
    program: Program, devices: Devices, cache: disk_cache.DiskCache, resident_bytes: int
) -> concurrent.futures.Future[None]:
    """Has the worker autotune `program`, and then replaces its executable and its cache entry."""
    pending, device = program.pending_search, get_device(devices, program.cuda_graph)
    assert pending is not None
    options = dict(pending.options)
    name = f"autotuning-{fingerprints.hash_autotuner(device).hex()[:16]}"
    if directory := cache.make_subdirectory(name):
        options["xla_gpu_per_fusion_autotune_cache_dir"] = str(directory.absolute())

    def create_job(program: Program) -> Job:
        image = pending.executable or executables.serialize_compiled(program.executable)
        return Job(pending.module, image, device.platform, device.id, options)

    def install_executable(program: Program, image: bytes) -> None:
        executable = executables.deserialize_compiled(image, device)
        devices.check_program_memory(resident_bytes, executable)
        if program.cuda_graph and not graphs.is_capturable(executable.as_text() or ""):
            raise NotImplementedError("the tuned program cannot be a CUDA graph")
        program.executable, program.pending_search = executable, None
        cache.add_entry(program.spec, lambda: program.to_bytes(image))
        logger.info("Autotuned the program for %s.", program.spec.constraints)

    return worker.submit_job(program, create_job, install_executable)
