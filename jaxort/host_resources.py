"""The memory and the cores that this process may use."""

import functools
import math
import os
from pathlib import Path

import jax

THREADS_VARIABLE = "JAXORT_CPU_THREADS"  # It replaces the detected number of cores.


@functools.cache
def get_host_memory_bytes() -> int:
    """Returns the physical memory in bytes, or the cgroup's limit if that is lower."""
    import psutil  # It is slow to import, and running a cached program does not need it.

    cgroup_path = Path("/sys/fs/cgroup/memory.max")
    cgroup_limit = cgroup_path.read_text("ascii").strip() if cgroup_path.exists() else "max"
    physical_bytes = psutil.virtual_memory().total
    return physical_bytes if cgroup_limit == "max" else min(physical_bytes, int(cgroup_limit))


def get_resident_bytes(process_id: int) -> int:
    import psutil

    return psutil.Process(process_id).memory_info().rss


def get_host_cpu_count() -> int:
    """Returns the number of cores in the affinity mask, or the cgroup's quota if that is lower."""
    if (override := os.environ.get(THREADS_VARIABLE, "")).isdecimal() and int(override):
        return int(override)
    return min([get_affinity_cpu_count(), *_read_cpu_quotas()])


def get_affinity_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _read_cpu_quotas(root: Path = Path("/")) -> list[int]:
    """Returns the quotas of this process's cgroup and its ancestors, rounded up to whole cores."""
    quotas = []
    for line in _read_optional_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2.
            mount, file_names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, file_names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for group in (path := Path(name.lstrip("/")), *path.parents):
            texts = [_read_optional_file(root / mount / group / each) for each in file_names]
            match " ".join(texts).split():
                case [quota, period] if quota.isdecimal():
                    quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def _read_optional_file(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def get_device_memory_bytes(device: jax.Device) -> int:
    return (device.memory_stats() or {}).get("bytes_limit") or get_host_memory_bytes()
