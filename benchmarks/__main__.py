"""Validates jaxort's outputs, and times it against the baselines in one interleaved run."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from benchmarks import cold_start, models, peak, runtimes, timing, workloads
from jaxort import pallas_cpu
from jaxort.opperf import documents

_BURST_SECONDS = 0.3  # The duration of consecutive calls to one runtime.
_PAUSE_SECONDS = 0.15  # The time that its threads need to stop spinning.
_BFLOAT16_TOLERANCE = 5e-2


def _measure_cold_start(workload: workloads.Workload) -> dict[str, float]:
    path = models.get_model_path(workload.model)
    feeds = workload.create_feeds()
    thread_count = pallas_cpu.get_host_thread_count()
    jaxort_cold, baseline = (
        cold_start.measure_cold_start(name, path, thread_count, feeds)
        for name in ("jaxort", "onnxruntime")
    )
    jaxort_cached = cold_start.measure_cold_start("jaxort", path, thread_count, feeds, cached=True)
    return {
        "first result, s": jaxort_cold["seconds"],
        "from the disk cache, s": jaxort_cached["seconds"],
        "onnxruntime's, s": baseline["seconds"],
        "peak memory, MB": jaxort_cold["megabytes"],
        "onnxruntime's, MB": baseline["megabytes"],
        "file, MB": path.stat().st_size / 1e6,
    }


def _measure_workload(
    workload: workloads.Workload,
    loaders: Mapping[str, Callable[[], runtimes.Loader]],
    rounds: int,
    peak_rates: Mapping[str, float],
) -> dict[str, float | None]:
    path = models.get_model_path(workload.model)
    feeds = workload.create_feeds()
    thread_count = pallas_cpu.get_host_thread_count()
    expected = workload.driver(runtimes.create_reference_loader()(path, thread_count), feeds)
    calls = {
        name: functools.partial(workload.driver, loader()(path, thread_count), feeds)
        for name, loader in loaders.items()
        if name not in workload.skipped_runtimes
    }
    errors = {name: workload.distance(call(), expected) for name, call in calls.items()}
    timer = timing.time_interleaved(
        calls, rounds=rounds, burst_seconds=_BURST_SECONDS, pause_seconds=_PAUSE_SECONDS
    )
    seconds, min_seconds = timer.compute_median_seconds("jaxort"), None
    if workload.driver is workloads.compute_first_output:
        min_seconds = sum(
            count / peak_rates[dtype]
            for dtype, count in peak.count_multiplications(path, feeds).items()
        )

    def compute_speedup(name: str, baseline: str) -> float | None:
        return timer.compute_speedup(name, baseline) if {name, baseline} <= calls.keys() else None

    return {
        "ms": 1e3 * seconds,
        "x onnxruntime": compute_speedup("jaxort", "onnxruntime"),
        "x OpenVINO": compute_speedup("jaxort", "openvino"),
        "under jit, x onnxruntime": compute_speedup("jaxort.load", "onnxruntime"),
        "% of peak": round(100 * min_seconds / seconds) if min_seconds else None,
        "error": np.max([error for name, error in errors.items() if name.startswith("jaxort")]),
        "onnxruntime's error": errors["onnxruntime"],
        "OpenVINO's error": errors.get("openvino"),
    }


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = ", ".join(workloads.ALL)
    parser.add_argument("names", nargs="*", metavar="workload", help=f"any of {choices}")
    for flag, group in ("--others", workloads.OTHERS), ("--new", workloads.NEW):
        parser.add_argument(
            flag,
            dest="group",
            action="store_const",
            const=group,
            help="run that group of workloads",
        )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path, help="an .svg or .png of the ratios to onnxruntime")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--bfloat16", action="store_true", help="for jaxort and OpenVINO")
    mode.add_argument(
        "--first-results", action="store_true", help="time cold starts, not warm calls"
    )
    return parser


def main() -> None:
    arguments, all_workloads = (parser := _create_parser()).parse_args(), workloads.ALL
    names = arguments.names or arguments.group or workloads.MAIN
    if unknown := set(names) - all_workloads.keys():
        parser.error(f"unknown workloads: {sorted(unknown)}")
    if arguments.first_results:
        return timing.print_table(
            {name: _measure_cold_start(all_workloads[name]) for name in names}
        )

    loaders = (
        runtimes.BFLOAT16_LOADER_FACTORIES if arguments.bfloat16 else runtimes.LOADER_FACTORIES
    )
    peak_rates = {dtype: peak.measure_peak_rate(dtype) for dtype in ("float32", "int8")}
    peaks = ", ".join(f"{2e-9 * rate:.0f} GOP/s in {dtype}" for dtype, rate in peak_rates.items())
    thread_count, target = pallas_cpu.get_host_thread_count(), pallas_cpu.get_host_target()
    print(f"{thread_count} threads, {target.name}. Peak: {peaks}.")
    rows = {}
    for name in names:
        print(f"Measuring {name}", file=sys.stderr)
        rows[name] = _measure_workload(all_workloads[name], loaders, arguments.rounds, peak_rates)

    columns = list(rows[name])
    for group in (columns[:5], columns[5:]):
        timing.print_table(rows, group)
    print()
    for column in columns[1:4]:
        if ratios := [row[column] for row in rows.values() if row[column]]:
            print(f"Geometric mean, {column}: {statistics.geometric_mean(ratios):.2f}")
    if arguments.plot:
        bars = [documents.Bar(name, row["x onnxruntime"]) for name, row in rows.items()]
        arguments.plot.write_bytes(
            documents.plot_bars("x onnxruntime", bars, arguments.plot.suffix)
        )
    min_tolerance = _BFLOAT16_TOLERANCE * arguments.bfloat16
    if failed := [
        n
        for n, row in rows.items()
        if not row["error"] <= max(min_tolerance, all_workloads[n].tolerance)
    ]:
        sys.exit(f"Out of tolerance: {', '.join(failed)}")


if __name__ == "__main__":
    main()
