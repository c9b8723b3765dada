"""Counts the driver calls of a warm run. Without a GPU it uses the simulated driver."""

import collections
import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import jax
import numpy as np
import onnx

import jaxort
from benchmarks import timing
from benchmarks.accelerator import interfaces, simulated_gpu
from jaxort.cuda import driver, graphs

_WIDTH, _WEIGHT_COUNT, _CACHE_COUNT = 128, 100, 60


@dataclasses.dataclass
class DriverCallRecord:
    """The driver's calls by function, their total time, and the arguments passed to XLA."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    seconds: float = 0
    xla_argument_count: int = 0

    def count_calls(self) -> tuple[int, ...]:
        """Returns the numbers of graph launches, transfers and synchronizations."""
        return tuple(
            sum(count for name, count in self.counts.items() if kind in name)
            for kind in ("GraphLaunch", "Memcpy", "Synchronize")
        )


@contextlib.contextmanager
def record_driver_calls() -> Iterator[DriverCallRecord]:
    record, functions, bind_buffers = (
        DriverCallRecord(),
        driver.load_functions(),
        graphs.bind_buffers,
    )

    def record_call(name: str, function: Callable[..., int], *arguments: object) -> int:
        start = time.perf_counter()
        status = function(*arguments)
        record.counts[name] += 1
        record.seconds += time.perf_counter() - start
        return status

    def record_binding(
        executable: jax.stages.Compiled, *groups: Sequence[object]
    ) -> Callable[[], object]:
        record.xla_argument_count += sum(map(len, groups))
        return bind_buffers(executable, *groups)

    wrappers = {name: functools.partial(record_call, name, f) for name, f in functions.items()}
    with (
        mock.patch.dict(functions, wrappers),
        mock.patch.object(graphs, "bind_buffers", record_binding),
    ):
        yield record


def report_driver_calls() -> None:
    has_gpu = interfaces.CUDA in jaxort.get_available_providers()
    with contextlib.nullcontext() if has_gpu else simulated_gpu.simulate_gpu():
        timing.print_table({name: _measure_call(run) for name, run in _create_calls().items()})


def _measure_call(run: Callable[[], object]) -> dict[str, float]:
    python_seconds = []
    for _ in range(40):
        with record_driver_calls() as record:
            start = time.perf_counter()
            run()
            python_seconds.append(time.perf_counter() - start - record.seconds)
    counts = dict(zip(("launches", "transfers", "waits"), record.count_calls(), strict=True))
    microseconds = round(1e6 * statistics.median(python_seconds))
    return {"XLA arguments": record.xla_argument_count, **counts, "Python, µs": microseconds}


def _create_session(graph: str, **initializers: np.ndarray) -> jaxort.InferenceSession:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> model {graph}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in initializers.items()
    )
    options = {"cudnn_conv_algo_search": "HEURISTIC"}
    return jaxort.InferenceSession(model, providers=[(interfaces.CUDA, options)])


def _create_calls() -> dict[str, Callable[[], object]]:
    layers = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(_WEIGHT_COUNT))
    network = _create_session(
        f"(float[16, {_WIDTH}] x0) => (x{_WEIGHT_COUNT}) {{ {layers} }}",
        **{f"w{i}": np.eye(_WIDTH, dtype=np.float32) for i in range(_WEIGHT_COUNT)},
    )
    feeds = {"x0": np.ones((16, _WIDTH), np.float32)}
    values = interfaces.upload_feeds(jaxort, feeds)

    indices = range(_CACHE_COUNT)
    pasts = ", ".join(f"float[1, 3, N, 64] past{i}" for i in indices)
    presents = ", ".join(f"present{i}" for i in indices)
    nodes = " ".join(f"present{i} = Concat<axis = 2>(past{i}, new)" for i in indices)
    decoder = _create_session(
        f"(float[1, 3, 1, 64] new, {pasts}) => (y, {presents}) {{ y = Neg(new) {nodes} }}"
    )
    past, new = (np.ones((1, 3, length, 64), np.float32) for length in (65, 1))
    cache = interfaces.upload_feeds(jaxort, {f"past{i}": past for i in indices})

    def run_step() -> None:
        cache.update(interfaces.run_step(decoder, {"new": new}, cache)[1])

    name = f"{_WEIGHT_COUNT} weights"
    return {
        f"{name}, NumPy": functools.partial(network.run, None, feeds),
        f"{name}, OrtValues": functools.partial(network.run_with_ort_values, None, values),
        f"{name}, pointers": interfaces.bind_pointers(jaxort, network, feeds),
        f"a step on {_CACHE_COUNT} caches, with its binding": run_step,
    }


if __name__ == "__main__":
    report_driver_calls()
