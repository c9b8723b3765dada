"""Measures the time from a model file to its first result, and peak memory, in a subprocess."""

import functools
import json
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import runtimes
from benchmarks.inputs import Feeds


def measure_cold_start(
    runtime: str, path: Path, threads: int, feeds: Feeds, *, cached: bool = False
) -> dict[str, float]:
    """Returns the medians of three runs.

    If `cached`, two extra runs come first: one fills the disk cache, and one verifies its weights.
    """
    request = pickle.dumps((runtime, path, threads, feeds))
    with tempfile.TemporaryDirectory() as directory:
        environment = {"JAXORT_CACHE_DIR": directory, "JAXORT_CACHE_MB": "" if cached else "0"}
        run_subprocess = functools.partial(
            subprocess.check_output, [sys.executable, "-m", __name__], env=os.environ | environment
        )
        runs = [json.loads(run_subprocess(input=request)) for _ in range(3 + 2 * cached)][-3:]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def read_memory_megabytes(field: str) -> float:
    """Returns a memory `field` of /proc/self/status, such as "VmRSS", in megabytes."""
    kilobytes = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return int(kilobytes) * 1024 / 1e6


def _run_worker() -> None:
    runtime, path, threads, feeds = pickle.load(sys.stdin.buffer)
    load = runtimes.LOADER_FACTORIES[runtime]()
    start = time.perf_counter()
    run = load(path, threads)
    run(feeds)
    seconds = time.perf_counter() - start
    for _ in range(3):
        run(feeds)
    # getrusage is unsuitable, because its peak starts at the parent process's peak.
    print(json.dumps({"seconds": seconds, "megabytes": read_memory_megabytes("VmHWM")}))


if __name__ == "__main__":
    _run_worker()
