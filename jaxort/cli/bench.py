"""Measures a model's load time, first-call time, latency and memory usage."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import psutil

from jaxort import tooling
from jaxort.benchmarking import differences, display, timing
from jaxort.cli import arguments, reports

_ROUND_COUNT = 10


class _WarmRuntime(NamedTuple):
    run: Callable[[], object]
    outputs: object
    startup_metrics: dict[str, float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_feed_arguments(parser)
    add = parser.add_argument
    add("--seconds", type=float, default=3.0, help="the duration of each runtime's timed calls")
    add(
        "--runs",
        type=arguments.parse_positive_int,
        help="the number of timed calls, instead of --seconds",
    )
    add("--compare", choices=["onnxruntime"])


def run_command(args: argparse.Namespace) -> reports.Report:
    initial_rss = _measure_rss()
    load_seconds, session = timing.time_call(lambda: arguments.create_session(args))
    feeds = arguments.create_feeds(args, session)
    run = functools.partial(session.run, None, feeds)
    runtimes = {"jaxort": _warm_up(run, load_seconds, initial_rss)}
    if args.compare:
        initial_rss = _measure_rss()
        load_seconds, baseline = timing.time_call(
            lambda: arguments.create_baseline_runner(args, args.model)
        )
        run = functools.partial(baseline, feeds)
        runtimes[args.compare] = _warm_up(run, load_seconds, initial_rss)
    timer = timing.InterleavedTimer({name: runtime.run for name, runtime in runtimes.items()})
    for schedule in display.with_progress_bar(_create_schedules(args.runs, args.seconds), "Timing"):
        timer.run_round(schedule)

    rows = {
        name: _summarize_durations(timer.get_durations(name)) | runtime.startup_metrics
        for name, runtime in runtimes.items()
    }
    data: dict[str, object] = {"provider": session.get_providers()[0], **rows}
    text = display.format_table([{"runtime": name, **row} for name, row in rows.items()])
    if args.compare:
        speedup = rows[args.compare]["p50_ms"] / rows["jaxort"]["p50_ms"]
        error = differences.compute_error(
            runtimes["jaxort"].outputs, runtimes[args.compare].outputs
        )
        data |= {"speedup": speedup, "error": reports.to_json_number(error)}
        text += f"\n\njaxort has {speedup:.2f} times the speed. The outputs differ by {error:.0e}."
    if peak_bytes := tooling.SessionInspector(session).measure_device_memory():
        data["device_memory_mb"] = peak_bytes / 1e6
        text += f"\n\nOn the device, jaxort used at most {peak_bytes / 1e6:,.0f} MB."
    return reports.Report(data, text)


def _measure_rss() -> int:
    return psutil.Process().memory_info().rss


def _warm_up(run: Callable[[], object], load_seconds: float, initial_rss: int) -> _WarmRuntime:
    """Calls `run` twice. The memory usage is the growth of the resident set until then."""
    first_call_seconds, outputs = timing.time_call(run)
    run()
    metrics = {
        "load_s": load_seconds,
        "first_call_s": first_call_seconds,
        "memory_mb": (_measure_rss() - initial_rss) / 1e6,
    }
    return _WarmRuntime(run, outputs, metrics)


def _create_schedules(call_count: int | None, seconds: float) -> list[timing.Schedule]:
    """Returns each round's schedule. Its warm-up call refills the caches after another runtime."""
    if call_count is None:
        return [timing.Schedule(1, seconds / _ROUND_COUNT, warmup_calls=1)] * _ROUND_COUNT
    counts = timing.split_calls(call_count, _ROUND_COUNT)
    return [timing.Schedule(count, warmup_calls=1) for count in counts if count]


def _summarize_durations(durations: list[float]) -> dict[str, float]:
    throughput = {"calls_per_s": len(durations) / sum(durations), "calls": len(durations)}
    return timing.compute_percentiles(durations) | throughput
