"""Runs and times benchmark cases."""

import dataclasses
import functools
import math
import os
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from numpy.typing import DTypeLike

import jaxort
from jaxort import errors, tooling
from jaxort.benchmarking import baseline, differences, display, timing
from jaxort.opperf import catalog
from jaxort.opperf.cases import Case, make_case, make_floats, make_weight
from jaxort.opperf.results import Results, Row
from jaxort.typing import Array, PyTree

_MIN_WARMUP_CALLS, _DEFAULT_CALL_COUNT, _ROUND_COUNT = 2, 25, 5
_SLOW_CALL_SECONDS = 0.03  # In seconds. By default, a slower call runs once in each round.
_WARMUP_SECONDS = (
    0.005  # In seconds. Threads and caches need about this long to recover from a pause.
)
_REDUCED_PRECISION_TOLERANCE = 1e-2  # The tolerance when float32 matmuls use reduced precision.
_NO_DISK_CACHE = jaxort.CacheConfig(max_bytes=0)  # `compile_ms` must time a real compilation.


def run_performance_test(
    ops: str | Sequence[str] | None = None,
    inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    *,
    size: str = "large",
    run_backward: bool = False,
    dtype: DTypeLike | None = None,
    warmup: int | None = None,
    runs: int | None = None,
    provider: str | tuple[str, Mapping[str, Any]] | None = None,
    threads: int = 0,
    precision: str | None = None,
    kernels: str = "auto",
) -> Results:
    """Times operators through `InferenceSession.run`, and in onnxruntime if it is installed.

    Args:
        ops: Names of operators or categories, or "sort". By default all.
        inputs: For each custom case, its differences from the operator's first default case.
            "shapes" lists the shapes of the random tensors, in order. Any other key names an
            attribute, or an input to make constant. The value None omits that attribute or input.
        size: The size of the default inputs: "small", "large" or "both".
        run_backward: Whether to also time the gradient of cases with float inputs and outputs.
        dtype: The dtype that replaces float32 in the inputs.
        warmup: The number of untimed calls of each runtime at the start of each round. By default
            at least 2 and enough to take 5 ms, or none if a call takes over 30 ms.
        runs: The number of timed calls of each runtime. By default 25, or 5 for calls over 30 ms.
        provider: The execution provider. By default the first that is available.
        threads: The maximum number of threads of each runtime's kernels, or 0 for its default.
        precision: The option of `InferenceSession`.
        kernels: The option of `InferenceSession`.
    """
    for name, count, minimum in ("warmup", warmup, 0), ("runs", runs, 1), ("threads", threads, 0):
        if count is not None and not (isinstance(count, int) and count >= minimum):
            raise errors.InvalidArgument(f"{name} must be {minimum} or more, but is {count!r}.")
    names = [ops] if isinstance(ops, str) else ops or []
    changes = [inputs] if isinstance(inputs, Mapping) else inputs or []
    if not all(isinstance(item, Mapping) for item in changes):
        raise errors.InvalidArgument('inputs must be like [{"shapes": [(2, 3)], "axis": 0}].')
    cases = catalog.select_cases(names, size, changes, dtype)
    options = {"precision": precision, "kernels": kernels}
    runner = _Runner(_resolve_provider(provider), threads, options, warmup, runs, run_backward)
    # Initialize the compilers, so that the first case's compile time excludes that.
    model, feeds = make_case("MatMul", make_floats(3, 5), make_weight(5, 7)).build_model()
    session = runner.create_session(model)
    session.run(None, feeds)
    rows = [runner.measure_case(item) for item in display.with_progress_bar(cases, "Measuring")]
    return Results(runner.describe_environment(session), rows)


@dataclasses.dataclass(frozen=True)
class _Runner:
    provider: baseline.Provider
    threads: int
    options: Mapping[str, Any]
    warmup: int | None
    runs: int | None
    run_backward: bool

    def create_session(self, model: bytes | onnx.ModelProto) -> jaxort.InferenceSession:
        session_options = jaxort.SessionOptions(intra_op_num_threads=self.threads)
        return jaxort.InferenceSession(
            model,
            session_options,
            [self.provider],
            cache=_NO_DISK_CACHE,
            compilation="blocking",
            **self.options,
        )

    def describe_environment(self, session: jaxort.InferenceSession) -> dict[str, Any]:
        environment = {
            "jaxort": jaxort.__version__,
            "jax": jax.__version__,
            "provider": self.provider[0],
            "device": tooling.SessionInspector(session).device.device_kind,
            "machine": platform.machine(),
            "cores": os.cpu_count(),
        }
        if baseline.is_installed():
            environment["onnxruntime"] = baseline.get_version()
            environment["onnxruntime_provider"] = baseline.resolve_provider(self.provider)[0]
        settings = {"threads": self.threads, "warmup": self.warmup, "runs": self.runs}
        environment |= {**self.options, **settings}
        return {key: x for key, x in environment.items() if x is not None}

    def measure_case(self, case: Case) -> Row:
        row = Row(case.operator, case.variant, case.category, case.size)
        try:
            row.inputs, row.attributes = case.describe_inputs(), case.describe_attributes()
            self._fill_row(row, case)
        except Exception as error:
            row.failure = f"{type(error).__name__}: {error}"
        return row

    def _fill_row(self, row: Row, case: Case) -> None:
        proto, feeds = case.build_model()
        session = self.create_session(model := proto.SerializeToString())
        inspector = tooling.SessionInspector(session)
        functions = {"jaxort": functools.partial(session.run, None, feeds)}
        first_call_seconds, outputs = timing.time_call(functions["jaxort"])
        row.peak_memory_bytes = inspector.estimate_program_memory()
        if baseline.is_installed():
            create_baseline = functools.partial(
                baseline.create_runner, model, self.provider, self.threads
            )
            try:
                expected = create_baseline(avoid_saturation=True)(feeds)
                functions["onnxruntime"] = functools.partial(
                    create_baseline(allow_spinning=True), feeds
                )
            except errors.Fail as error:
                row.onnxruntime_failure = str(error)
            else:
                if not case.is_random:
                    row.difference, row.agrees = self._check_outputs(case, outputs, expected)
                del expected
        has_gradient = case.has_gradient and any(map(_is_float, outputs))
        del outputs

        timer = self._time_functions(functions)
        durations = timer.get_durations("jaxort")
        row.p50_ms, row.p90_ms, row.p99_ms = timing.compute_percentiles(durations).values()
        row.runs = len(durations)
        row.compile_ms = max(1000 * first_call_seconds - row.p50_ms, 0.0)
        if "onnxruntime" in functions:
            row.onnxruntime_ms = 1000 * statistics.median(timer.get_durations("onnxruntime"))
            row.speedup = timer.compute_speedup("jaxort", "onnxruntime")
        if self.run_backward and has_gradient:
            row.backward_ms = self._measure_backward_ms(model, feeds, inspector.device)

    def _check_outputs(
        self, case: Case, outputs: Sequence[np.ndarray], expected: Sequence[object]
    ) -> tuple[float | None, bool]:
        """Returns the maximum error, or None if it is not finite, and whether all outputs agree."""
        output_errors = list(map(differences.compute_error, outputs, expected))
        is_reduced_precision = (
            self.provider[0] != baseline.CPU_PROVIDER and self.options["precision"] != "float32"
        )
        float_tolerance = _REDUCED_PRECISION_TOLERANCE * is_reduced_precision
        agrees = all(
            error
            <= max(
                case.tolerance, differences.get_default_tolerance(y), float_tolerance * _is_float(y)
            )
            for error, y in zip(output_errors, outputs, strict=True)
        )
        return max(output_errors) if math.isfinite(max(output_errors)) else None, agrees

    def _time_functions(
        self, functions: Mapping[str, Callable[[], object]]
    ) -> timing.InterleavedTimer[str]:
        timer = timing.InterleavedTimer(functions, timing.wait_until_idle)
        schedules = {name: self._create_schedules(function) for name, function in functions.items()}
        for round_schedules in zip(*schedules.values(), strict=True):
            timer.run_round(dict(zip(functions, round_schedules, strict=True)))
        return timer

    def _create_schedules(self, function: Callable[[], object]) -> list[timing.Schedule]:
        """Returns the schedule of each round, based on the duration of one trial call."""
        seconds = timing.time_call(function)[0]
        default_warmup = max(_MIN_WARMUP_CALLS, math.ceil(_WARMUP_SECONDS / seconds))
        warmup, runs = (
            (0, _ROUND_COUNT)
            if seconds > _SLOW_CALL_SECONDS
            else (default_warmup, _DEFAULT_CALL_COUNT)
        )
        warmup = warmup if self.warmup is None else self.warmup
        counts = timing.split_calls(self.runs or runs, _ROUND_COUNT)
        return [timing.Schedule(count, warmup_calls=warmup) for count in counts if count]

    def _measure_backward_ms(
        self, source: bytes, feeds: Mapping[str, np.ndarray], device: jax.Device
    ) -> float | None:
        """Returns the median time of the gradient with respect to all float feeds and weights."""
        float_feeds = {name: x for name, x in feeds.items() if _is_float(x)}
        other_feeds = {name: x for name, x in feeds.items() if name not in float_feeds}
        with jax.enable_x64(True), jax.default_device(device):
            model = jaxort.load(
                source, cache=_NO_DISK_CACHE, compilation="blocking", **self.options
            )
            if not (float_feeds or model.params):
                return None

            def compute_outputs(
                params: Mapping[str, Array],
                float_feeds: Mapping[str, Array],
                other_feeds: Mapping[str, Array],
            ) -> list[jax.Array]:
                outputs = model.apply(params, **float_feeds, **other_feeds, key=jax.random.key(0))
                return list(filter(_is_float, jax.tree.leaves(outputs)))

            @jax.jit
            def compute_gradients(arguments: PyTree, cotangents: list[jax.Array]) -> PyTree:
                differentiable = functools.partial(compute_outputs, other_feeds=arguments[2])
                return jax.vjp(differentiable, *arguments[:2])[1](cotangents)

            arguments = jax.device_put((model.params, float_feeds, other_feeds), device)
            cotangents = list(map(jnp.ones_like, jax.eval_shape(compute_outputs, *arguments)))
            compiled = compute_gradients.lower(arguments, cotangents).compile()
            timer = self._time_functions(
                {"backward": lambda: jax.block_until_ready(compiled(arguments, cotangents))}
            )
        return 1000 * statistics.median(timer.get_durations("backward"))


def _resolve_provider(request: str | tuple[str, Mapping[str, Any]] | None) -> baseline.Provider:
    """Returns the provider's name and options. Raises instead of falling back to the CPU."""
    available = jaxort.get_available_providers()
    request = request or available[0]
    name, options = (request, {}) if isinstance(request, str) else request
    if name not in available:
        raise errors.InvalidArgument(f"The provider {name!r} is not among {available}.")
    return name, options


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, np.floating)
