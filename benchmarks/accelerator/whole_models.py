"""Validates the models' outputs on the device, and times them against the baselines.

Each case runs in its own process, since `torch.compile` takes a minute. The processes compile
concurrently, and then hold a lock on the device while they measure.
"""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import jax
import numpy as np

import jaxort
from benchmarks import runtimes, timing
from benchmarks.accelerator import cases, interfaces
from benchmarks.accelerator.cases import Case

_CHECKED_ROWS = 2  # Only the last rows of the batch are validated.
_CONCURRENT_SEARCHES = 4  # Concurrent autotuning searches distort each other's timings.
_ORT_VALUES, _POINTERS = "OrtValues", "pointers"


def report_models(selected_cases: Sequence[Case]) -> None:
    cases.export_models(selected_cases)
    with (
        multiprocessing.get_context("spawn").Manager() as manager,
        cases.create_process_pool(len(selected_cases)) as pool,
    ):
        locks = (
            manager.Semaphore(_CONCURRENT_SEARCHES),
            manager.Lock(),
            manager.Barrier(len(selected_cases)),
        )
        measure = functools.partial(_measure_case, *locks)
        outcomes = zip(selected_cases, pool.map(measure, selected_cases), strict=True)
        results = {case: tables for case, tables in outcomes if tables}
    for title in next(iter(results.values()), ()):
        print(f"\n{title}")
        timing.print_table({str(case): tables[title] for case, tables in results.items()})
    errors = {case: tables["Accuracy"]["error"] for case, tables in results.items()}
    if failed := [
        str(case) for case in selected_cases if not errors.get(case, np.inf) <= case.tolerance
    ]:
        sys.exit(f"Failed, or out of tolerance: {', '.join(failed)}")


def _measure_case(
    search_semaphore: threading.Semaphore,
    device_lock: AbstractContextManager[bool],
    ready_barrier: threading.Barrier,
    case: Case,
) -> dict[str, dict[str, float]]:
    """Returns a row for each table, or an empty dict if `case` fails, so other cases continue."""
    try:
        from benchmarks.accelerator import baselines

        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            session_future = executor.submit(_create_session, search_semaphore, case)
            runs = baselines.prepare_pytorch(case)
            session = session_future.result()
        # CUDA graphs are captured on later calls, when no other thread may use the GPU.
        runs |= baselines.prepare_onnxruntime(case) | _bind_interfaces(session, case)
        for run in [*runs.values()] * 8:
            run()
        expected = _compute_expected_output(case)
    except Exception:
        print(f"{case} failed:\n{traceback.format_exc()}", file=sys.stderr)
        return {}
    finally:
        ready_barrier.wait()
    with device_lock:
        outputs = {name: run() for (location, name), run in runs.items() if location == "host"}
        timer = timing.time_interleaved(runs, rounds=5, burst_seconds=0.02)
        kernel_seconds = _measure_kernel_time(runs["device", _ORT_VALUES])

    def summarize_times(location: str, interface_names: Sequence[str]) -> dict[str, float]:
        baseline_names = [
            name
            for run_location, name in runs
            if run_location == location and name not in interface_names
        ]
        slowest = max(
            ((location, name) for name in interface_names), key=timer.compute_median_seconds
        )
        times = {
            f"{name}, ms": 1e3 * timer.compute_median_seconds((location, name))
            for name in interface_names
        }
        return times | {
            f"x {name}": timer.compute_speedup(slowest, (location, name)) for name in baseline_names
        }

    errors = {
        "error" if name == "jaxort" else f"{name}'s error": timing.compute_relative_error(
            output.reshape(case.batch_size, -1)[-_CHECKED_ROWS:], expected
        )
        for name, output in outputs.items()
    }
    return {
        "Arrays on the device": {"kernels, ms": 1e3 * kernel_seconds}
        | summarize_times("device", [_ORT_VALUES, _POINTERS]),
        "NumPy in and out": summarize_times("host", ["jaxort"]),
        "Accuracy": errors,
    }


def _create_session(search_semaphore: threading.Semaphore, case: Case) -> jaxort.InferenceSession:
    session = jaxort.InferenceSession(case.path, **case.options)
    with search_semaphore:
        session.warm_up(case.create_feeds)
    return session


def _bind_interfaces(
    session: jaxort.InferenceSession, case: Case
) -> dict[tuple[str, str], Callable[[], object]]:
    feeds = case.create_feeds()
    values = interfaces.upload_feeds(jaxort, feeds)
    return {
        ("device", _ORT_VALUES): functools.partial(session.run_with_ort_values, None, values),
        ("device", _POINTERS): interfaces.bind_pointers(jaxort, session, feeds),
        ("host", "jaxort"): lambda: session.run(None, feeds)[0],
    }


def _measure_kernel_time(run: Callable[[], object], call_count: int = 5) -> float:
    """Returns the summed durations of one call's kernels and copies on the GPU, in seconds."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(call_count):
                run()
        (path,) = Path(directory).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    lines = [line for plane in planes if "GPU" in plane.name for line in plane.lines]
    events = [event for line in lines if "Stream" in line.name for event in line.events]
    return sum(event.duration_ns for event in events) / call_count / 1e9


def _compute_expected_output(case: Case) -> np.ndarray:
    reference_case = (
        case if case.precision == "int8" else dataclasses.replace(case, precision="tensorfloat32")
    )
    feeds = {name: x[-_CHECKED_ROWS:] for name, x in reference_case.create_feeds().items()}
    output = runtimes.create_reference_loader()(reference_case.path, 1)(feeds)[0]
    return output.reshape(len(output), -1)
