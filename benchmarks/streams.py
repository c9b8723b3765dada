"""Times streams of changing shapes in a new process, with no disk cache, beside onnxruntime."""

import argparse
import contextlib
import dataclasses
import functools
import os
import pickle
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import cold_start, inputs, models, runtimes, timing, workloads
from benchmarks.inputs import Feeds

_STALL_SECONDS = 0.25  # A call stalls if it takes this much longer than twice onnxruntime's.
_CHECKED_CALL_COUNT = 12  # The results of about this many calls are compared.
_UNSEEN_SHAPE_COUNT = 2
_CHAT_TURNS = (40, 150), (25, 120), (70, 180), (30, 150)  # The tokens of prompts and of replies.

type Calls = Generator[Feeds, Sequence[np.ndarray]]  # It receives each call's outputs.


@dataclasses.dataclass(frozen=True)
class Stream:
    model: str
    generate_calls: Callable[[np.random.Generator], Calls]
    tolerance: float = 1e-4
    distance: Callable[..., float] = timing.compute_relative_error
    summarize: Callable[[Iterator[float]], float] = max  # Of the errors of the checked calls.


class _Measurement(NamedTuple):
    load_seconds: float
    call_seconds: np.ndarray
    outputs: list[np.ndarray]
    megabytes: float
    unseen_ratio: float | None


def _sample_calls(
    create_feeds: Callable[..., Feeds], call_count: int, *ranges: tuple[int, int]
) -> Callable[[np.random.Generator], Calls]:
    """The arguments of `create_feeds` are sampled uniformly from the inclusive `ranges`."""

    def generate_calls(rng: np.random.Generator) -> Calls:
        for _ in range(call_count):
            yield create_feeds(*(int(rng.integers(*bounds, endpoint=True)) for bounds in ranges))

    return generate_calls


def _generate_chat(rng: np.random.Generator) -> Calls:
    """The tokens are fixed in advance, so that both runtimes get the same calls."""
    cache: Sequence[np.ndarray] = [np.zeros((1, 3, 0, 64), np.float32)] * 60
    for prompt_length, reply_length in _CHAT_TURNS:
        for length in prompt_length, *[1] * reply_length:
            feeds = inputs.create_decoder_step_feeds(rng.integers(200, 20000, (1, length)), cache)
            del feeds["position_ids"]
            _, *cache = yield feeds


def _compare_sorted(actual: np.ndarray, expected: np.ndarray) -> float:
    """Detections with nearly equal scores may come in either order."""
    return timing.compute_relative_error(*(np.sort(x, axis=0) for x in (actual, expected)))


_untyped_tokens = functools.partial(inputs.create_token_feeds, with_token_types=False)
_images = inputs.create_random_image_feeds

MAIN = {
    "minilm": Stream("minilm", _sample_calls(inputs.create_token_feeds, 90, (1, 8), (3, 256))),
    "piper": Stream("piper", _sample_calls(inputs.create_phoneme_feeds, 80, (15, 120)), 2e-3),
    # Only the first prompt is checked: onnxruntime's 8-bit activations diverge on random tokens.
    "smollm2-chat": Stream("smollm2_builder_int4", _generate_chat, 0.1, summarize=next),
    "resnet50": Stream("resnet50_any_image", _sample_calls(_images, 70, (130, 500), (130, 500))),
    "faster-rcnn": Stream(
        "faster_rcnn",
        _sample_calls(inputs.create_image_feeds, 80, (200, 640), (200, 640)),
        0.05,
        _compare_sorted,
    ),
    "distilbert": Stream("distilbert", _sample_calls(_untyped_tokens, 60, (1, 4), (3, 200))),
    "speech": Stream(
        "speech_dynamo", _sample_calls(inputs.create_waveform_feeds, 50, (8000, 80000))
    ),
}
OTHERS = {
    "kokoro": Stream(
        "kokoro",
        _sample_calls(workloads.create_kokoro_feeds, 8, (10, 70)),
        0.1,
        timing.compute_spectral_distance,
    ),
    "minilm-int8": Stream(
        "minilm_int8", _sample_calls(inputs.create_token_feeds, 100, (1, 8), (3, 256)), 0.2
    ),
    "mobilenetv2": Stream(
        "mobilenetv2_any_image", _sample_calls(_images, 600, (96, 480), (96, 480))
    ),
}
STREAMS = MAIN | OTHERS


def _run_stream(name: str, runtime: str, thread_count: int, times_unseen: bool) -> _Measurement:
    stream = STREAMS[name]
    path, load = models.get_model_path(stream.model), runtimes.LOADER_FACTORIES[runtime]()
    if runtime == "jaxort":
        load = runtimes.create_jaxort_session_loader(compilation="background")
    start_time = time.perf_counter()
    run = load(path, thread_count)
    load_seconds, call_seconds, outputs = time.perf_counter() - start_time, [], []
    calls = stream.generate_calls(np.random.default_rng(0))
    feeds = next(calls)
    with contextlib.suppress(StopIteration):
        while True:
            start_time = time.perf_counter()
            results = run(feeds)
            call_seconds.append(time.perf_counter() - start_time)
            outputs.append(results[0])
            feeds = calls.send(results)
    megabytes = cold_start.read_memory_megabytes("VmHWM")
    unseen_ratio = _compare_with_exact(stream, run, thread_count) if times_unseen else None
    checked = outputs[:: max(len(outputs) // _CHECKED_CALL_COUNT, 1)]
    return _Measurement(load_seconds, np.array(call_seconds), checked, megabytes, unseen_ratio)


def _compare_with_exact(stream: Stream, run: runtimes.Run, thread_count: int) -> float:
    """Returns the speed of `run` on new shapes, relative to a program for exactly each shape."""
    calls, ratios, outputs = stream.generate_calls(np.random.default_rng(1)), [], None
    for _ in range(_UNSEEN_SHAPE_COUNT):
        feeds = calls.send(outputs) if outputs else next(calls)
        load = runtimes.create_jaxort_session_loader(compilation="blocking")
        run_exact = load(models.get_model_path(stream.model), thread_count)
        outputs = run_exact(feeds)
        for _ in range(3):
            exact_seconds, seconds = (
                timeit.timeit(functools.partial(f, feeds), number=1) for f in (run_exact, run)
            )
            ratios.append(exact_seconds / seconds)
    return statistics.median(ratios)


def _measure_in_subprocess(*arguments: object) -> _Measurement:
    command = [sys.executable, "-m", __spec__.name, "--worker"]
    return _Measurement(
        *pickle.loads(subprocess.check_output(command, input=pickle.dumps(arguments)))
    )


def _compare_runtimes(name: str, thread_count: int, times_unseen: bool) -> dict[str, float]:
    models.get_model_path(STREAMS[name].model)
    expected = _measure_in_subprocess(name, "onnxruntime", thread_count, False)
    actual = _measure_in_subprocess(name, "jaxort", thread_count, times_unseen)
    seconds, baseline_seconds = (m.load_seconds + m.call_seconds.sum() for m in (actual, expected))
    first, baseline_first = (m.load_seconds + m.call_seconds[0] for m in (actual, expected))
    excess = (actual.call_seconds - 2 * expected.call_seconds)[1:]
    row = {
        "stream, s": seconds,
        "time / onnxruntime's": seconds / baseline_seconds,
        "first result, s": first,
        "first / onnxruntime's": first / baseline_first,
        "stalls": int((excess > _STALL_SECONDS).sum()),
        "worst excess, s": max(excess.max(), 0),
        "peak MB": actual.megabytes,
        "error": STREAMS[name].summarize(
            map(STREAMS[name].distance, actual.outputs, expected.outputs)
        ),
    }
    return row | ({"new shape, x exact": actual.unseen_ratio} if actual.unseen_ratio else {})


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="stream", help=f"any of {', '.join(STREAMS)}")
    parser.add_argument("--unseen", action="store_true", help="also time new shapes afterwards")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return pickle.dump(tuple(_run_stream(*pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
    if unknown := set(arguments.names) - STREAMS.keys():
        parser.error(f"unknown streams: {sorted(unknown)}")
    thread_count = len(os.sched_getaffinity(0))
    rows = {
        name: _compare_runtimes(name, thread_count, arguments.unseen)
        for name in arguments.names or MAIN
    }
    timing.print_table(rows)
    for column in "time / onnxruntime's", "first / onnxruntime's":
        mean = statistics.geometric_mean(row[column] for row in rows.values())
        print(f"Geometric mean of {column}: {mean:.2f}")
    if failed := [
        name for name, row in rows.items() if not row["error"] <= STREAMS[name].tolerance
    ]:
        sys.exit(f"Out of tolerance: {', '.join(failed)}")


if __name__ == "__main__":
    main()
