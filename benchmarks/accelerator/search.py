"""Measures the compilation time and the run time for each `cudnn_conv_algo_search` mode."""

import functools
import os
import time

import jaxort
from benchmarks import timing
from benchmarks.accelerator import cases, interfaces

_CASE = cases.Case("resnet50", "float16", 64)


def report_search_modes() -> None:
    if "CUDAExecutionProvider" not in jaxort.get_available_providers():
        return print("Convolution search needs a GPU.")
    cases.export_models([_CASE])
    modes = ["EXHAUSTIVE", "HEURISTIC", "DEFAULT"]
    with cases.create_process_pool(1) as pool:
        rows = zip(modes, pool.map(_measure_search_mode, modes), strict=True)
        timing.print_table({f"{_CASE}, {mode}": row for mode, row in rows})


def _measure_search_mode(mode: str) -> dict[str, float]:
    """Must run in a new process. It disables the disk cache, and initializes CUDA before timing."""
    os.environ["JAXORT_CACHE_MB"] = "0"
    path, feeds = _CASE.path, interfaces.upload_feeds(jaxort, _CASE.create_feeds())
    start = time.perf_counter()
    providers = [(interfaces.CUDA, {"cudnn_conv_algo_search": mode})]
    session = jaxort.InferenceSession(path, providers=providers)
    run = functools.partial(session.run_with_ort_values, None, feeds)
    run()
    row = {"first result, s": time.perf_counter() - start}
    row["ms at first"] = 1e3 * timing.time_interleaved(
        {mode: run}, rounds=5, burst_seconds=0.05
    ).compute_median_seconds(mode)
    session.warm_up(lambda: feeds)
    row["search done, s"] = time.perf_counter() - start
    row["ms then"] = 1e3 * timing.time_interleaved(
        {mode: run}, rounds=5, burst_seconds=0.05
    ).compute_median_seconds(mode)
    return row
