"""Serves a stage's calls on a CPU, through the interpreter, while no compiled program does."""

import collections
import dataclasses
import logging
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxort import errors, garbage_collection, interpreter, pallas_cpu
from jaxort.interpreter import BufferPool
from jaxort.ops import checks
from jaxort.runtime.compiler import Compiler
from jaxort.runtime.program import StaticResult, make_static_result
from jaxort.runtime.signatures import Signature
from jaxort.runtime.stage_tracing import raise_if_data_dependent
from jaxort.shapes import buckets, unbounded
from jaxort.shapes.constraints import ShapeConstraints
from jaxort.shapes.sizes import ShapeEnv, Symbol, UnprovableError

logger = logging.getLogger(__name__)

_MAX_TRACES = 64  # For each `Signature.structure`. Beyond this, the oldest is dropped.
_MAX_BUCKETS = 4096  # Whose savings are tracked.
# The cost model that decides when compiling with XLA pays.
_WORKER_START_SECONDS = 1.5
_COMPILE_TO_TRACE_RATIO = 8
_KERNEL_SAVING = 0.1  # The share of a kernel's time that a tight tiling saves.
_REPEATED_SHAPE_DISCOUNT = 0.1  # The only shape in its bucket is likely to go on repeating.


class _Trace(NamedTuple):
    constraints: ShapeConstraints
    program: "interpreter.InterpretedProgram"
    static_results: Sequence[StaticResult]
    messages: Sequence[checks.Message]
    sample_sizes: tuple[int, ...]
    compile_seconds: float  # An estimate for one of XLA's programs.


@dataclasses.dataclass(eq=False)
class Bucket:
    """The interpreted calls that one compiled program could serve.

    Attributes:
        compile_seconds: The estimated cost of that program.
        only_sizes: The sizes of its calls, if they have all been the same.
        saved_seconds: The estimated time that it would have saved so far.
    """

    compile_seconds: float
    only_sizes: tuple[int, ...] | None
    saved_seconds: float = 0.0
    is_submitted: bool = False


class InterpretedCall(NamedTuple):
    """A trace that is bound to the sizes of one call. It has the interface of `BoundProgram`."""

    trace: _Trace
    symbol_values: Sequence[int | None]
    static_results: Sequence[np.ndarray]
    weights: Sequence[np.ndarray]
    signature: Signature
    bucket: Bucket

    def run(self, arguments: Sequence[Any], *_: object) -> list[np.ndarray]:
        start_time = time.perf_counter()
        try:
            results, kernel_seconds = self.trace.program.run(
                self.symbol_values, [*map(np.asarray, arguments), *self.weights]
            )
        except (ValueError, MemoryError) as error:  # A trace cannot reject an empty or huge size.
            shapes = [list(shape) for shape, _ in self.signature.arguments]
            raise errors.Fail(
                f"The model failed on arrays of the shapes {shapes}: {error}"
            ) from error
        seconds = time.perf_counter() - start_time
        self.bucket.saved_seconds += seconds - (1 - _KERNEL_SAVING) * kernel_seconds
        if self.trace.messages:
            checks.raise_for_status(results.pop(), self.trace.messages)
        return results


class InterpretedStage:
    """The traces of one stage. Most stages need only one for all shapes."""

    def __init__(self, compiler: Compiler, pool: BufferPool) -> None:
        self._compiler, self._pool = compiler, pool
        self._weights = list(map(np.asarray, compiler.large_weights))
        self._traces: dict[Hashable, list[_Trace]] = {}
        self._buckets: dict[Hashable, Bucket] = {}
        # By structure, the sizes of the first call and of those that first varied another size.
        self.samples: dict[Hashable, list[tuple[int, ...]]] = collections.defaultdict(list)

    def find_call(self, signature: Signature) -> InterpretedCall | None:
        """Returns None if no trace supports `signature`."""
        structure, input_sizes = signature.structure, signature.sizes
        for trace in self._traces.get(structure, ()):
            if (values := trace.constraints.match_sizes(input_sizes)) is not None:
                self._record_sample(self.samples[structure], input_sizes)
                key = structure, buckets.get_bucket_key(input_sizes)
                if len(self._buckets) >= _MAX_BUCKETS:
                    self._buckets = {}
                bucket = self._buckets.setdefault(key, Bucket(trace.compile_seconds, input_sizes))
                if bucket.only_sizes != input_sizes:
                    bucket.only_sizes = None
                static_results = [x.evaluate(values) for x in trace.static_results]
                return InterpretedCall(
                    trace, values, static_results, self._weights, signature, bucket
                )
        return None

    def should_compile(self, call: InterpretedCall) -> bool:
        """Whether a program for `call` would have saved more time by now than compiling takes."""
        bucket = call.bucket
        if bucket.is_submitted:
            return False
        is_repeated = bucket.only_sizes is not None
        cost = bucket.compile_seconds * (_REPEATED_SHAPE_DISCOUNT if is_repeated else 1)
        # With more cores, compiling takes a smaller share of the machine from the calls.
        return bucket.saved_seconds > cost / max(pallas_cpu.get_host_thread_count() // 2, 1)

    def reset_buckets(self) -> None:
        """Forgets which compilations were submitted, since a forked child never receives them."""
        self._buckets = {}

    def add_trace(self, signature: Signature) -> None:
        """Raises `NotImplementedError` if the stage has a primitive that NumPy does not run."""
        traces = self._traces.get(signature.structure, [])
        previous_calls = [trace.sample_sizes for trace in traces]
        violations = (trace.constraints.find_violation(signature.sizes) for trace in traces)
        reason = next(
            filter(None, violations), "Its sizes are new" if traces else "It is the first"
        )
        start_time = time.perf_counter()
        with garbage_collection.free_new_cycles():
            trace = self._trace_with_fewest_specializations(signature, previous_calls)
        self._traces[signature.structure] = [*traces[1 - _MAX_TRACES :], trace]
        logger.info(
            "Traced in %.1f s for the interpreter. %s.%s",
            time.perf_counter() - start_time,
            reason,
            trace.constraints.describe_specializations(),
        )

    def _trace_with_fewest_specializations(
        self, signature: Signature, previous_calls: Sequence[Sequence[int]]
    ) -> _Trace:
        infos, specialized = self._compiler.describe_sizes(signature), set[int]()
        while True:
            with ShapeEnv(is_size_oblivious=True) as shape_env:
                input_sizes = unbounded.create_unbounded_sizes(
                    shape_env, signature.sizes, previous_calls, infos, specialized
                )
                try:
                    return self._trace_stage(shape_env, signature, input_sizes)
                except UnprovableError as error:
                    raise_if_data_dependent(shape_env, error)
                    symbols = _select_likely_causes(
                        signature, shape_env.get_free_symbols(error.sizes)
                    )
                    specialized.update(
                        position
                        for position, size in enumerate(input_sizes)
                        if any(s in symbols for s in shape_env.get_free_symbols([size]))
                    )
                    logger.info("Specializing %s. %s", ", ".join(s.name for s in symbols), error)

    def _trace_stage(
        self, shape_env: ShapeEnv, signature: Signature, input_sizes: Sequence[Any]
    ) -> _Trace:
        start_time, collector = time.thread_time(), checks.CheckCollector()
        feed_types, static_arguments = signature.substitute_sizes(input_sizes)
        jaxpr, static_results = self._compiler.trace_stage(
            shape_env, collector, feed_types, static_arguments
        )
        program = interpreter.InterpretedProgram(jaxpr, shape_env, self._pool)
        return _Trace(
            ShapeConstraints.from_shape_env(shape_env, input_sizes),
            program,
            list(map(make_static_result, static_results)),
            collector.messages,
            signature.sizes,
            _WORKER_START_SECONDS + _COMPILE_TO_TRACE_RATIO * (time.thread_time() - start_time),
        )

    @staticmethod
    def _record_sample(samples: list[tuple[int, ...]], input_sizes: tuple[int, ...]) -> None:
        """Keeps `input_sizes` if they show that a size varies, or that two are not always equal."""

        def count_distinctions(calls: Sequence[tuple[int, ...]]) -> tuple[int, int]:
            histories = set(zip(*calls, strict=True))
            return len(histories), sum(len(set(history)) > 1 for history in histories)

        if not samples or count_distinctions([*samples, input_sizes]) != count_distinctions(
            samples
        ):
            samples.append(input_sizes)


def _select_likely_causes(signature: Signature, symbols: list[Symbol]) -> list[Symbol]:
    """Returns the symbols to specialize first, so that the others may stay symbolic.

    JAX was told that no size is 0 or 1, and a static argument seldom varies in the first place.
    """
    dimension_count = sum(len(shape) for shape, _ in signature.arguments)
    small = [s for s in symbols if signature.sizes[s.position or 0] <= 1]
    return small or [s for s in symbols if (s.position or 0) >= dimension_count] or symbols
