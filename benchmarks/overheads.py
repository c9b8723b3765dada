"""Measures two overheads: the cold start of a long graph, and run-time value checks."""

import contextlib
import functools
import os
import time
from collections.abc import Sequence
from unittest import mock

import numpy as np
import onnx

import jaxort
from benchmarks import timing, workloads
from benchmarks.models import get_model_path
from jaxort.ops.context import LoweringContext

# The nodes that each chain repeats, with their other inputs.
_CHAINS = {
    "Add": ["Add half"],
    "Relu, Neg, Abs, Tanh": ["Relu", "Neg", "Abs", "Tanh"],
    "MatMul, Add, Relu, Transpose, Softmax": [
        "MatMul w",
        "Add half",
        "Relu",
        "Transpose",
        "Softmax",
    ],
}


def _time_first_result(node_specs: Sequence[str], node_count: int) -> float:
    nodes = (node_specs[i % len(node_specs)].split() for i in range(node_count))
    body = " ".join(
        f"v{i + 1} = {op_type}({', '.join([f'v{i}', *other_inputs])})"
        for i, (op_type, *other_inputs) in enumerate(nodes)
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> chain (float[2, 2] v0) => (v{node_count}) '
        f"<float half = {{0.5}}, float[2, 2] w = {{1, 2, 3, 4}}> {{ {body} }}"
    )
    start = time.perf_counter()
    jaxort.InferenceSession(model).run(None, {"v0": np.ones((2, 2), np.float32)})
    return time.perf_counter() - start


def _measure_check_overhead(workload: workloads.Workload) -> dict[str, float]:
    feeds, runs = workload.create_feeds(), {}
    disable_checks = mock.patch.object(LoweringContext, "require", lambda *_: None)
    sessions = [jaxort.InferenceSession(get_model_path(workload.model)) for _ in range(2)]
    # The sessions share weights, whose addresses affect the time more than the checks do.
    sessions[1]._loaded.executor.weights = sessions[0]._loaded.executor.weights
    for name, session, context in zip(
        ("on", "off"), sessions, (contextlib.nullcontext(), disable_checks), strict=True
    ):
        runs[name] = functools.partial(session.run, None, feeds)
        with context:
            runs[name]()
    timer = timing.time_interleaved(runs, rounds=100, burst_seconds=0.02)
    return {
        "ms": 1000 * timer.compute_median_seconds("on"),
        "% for the checks": 100 * (timer.compute_speedup("off", "on") - 1),
    }


def main() -> None:
    os.environ["JAXORT_CACHE_MB"] = "0"
    rows = {}
    for name, node_specs in _CHAINS.items():
        _, small_seconds, large_seconds = (
            _time_first_result(node_specs, n) for n in (20, 2000, 20_000)
        )
        rows[name] = {
            "2,000 nodes, s": small_seconds,
            "20,000 nodes, s": large_seconds,
            "ratio": large_seconds / small_seconds,
        }
    timing.print_table(rows)
    all_workloads = workloads.MAIN | workloads.OTHERS
    names = "minilm-1x5", "minilm-1x16", "distilbert-2x77", "smollm2-step-270", "piper-40"
    timing.print_table({name: _measure_check_overhead(all_workloads[name]) for name in names})


if __name__ == "__main__":
    main()
