"""Times a decoder's steps and a long prompt beside onnxruntime, with the same calling code.

Run `python -m benchmarks.decoding [MODEL ...]`. A model is a name in `benchmarks/models.py`, or the
path of a model that onnxruntime-genai's builder wrote.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import onnx
import onnxruntime

import jaxort
from benchmarks import models, peak, timing
from jaxort.lowering.plan import iter_steps

_DEFAULT_MODELS = ("smollm2_builder_int4", "smollm2_builder_float32")
_LENGTHS = (70, 1000)
_PROMPT_LENGTH = 700
_CAPACITY = 4096  # Of a shared buffer.
_STEPS_PER_SEQUENCE = 16  # A growing cache then starts again from its initial length.

type Session = jaxort.InferenceSession | onnxruntime.InferenceSession
type Step = Callable[[], np.ndarray]  # Returns the logits.


def read_head_size(path: Path) -> int:
    """The builder leaves the head size of the cache open, but not the attention's width."""
    graph = onnx.load(path, load_external_data=False).graph
    node = next(node for node in graph.node if node.op_type == "GroupQueryAttention")
    output = next(value for value in graph.value_info if value.name == node.output[0])
    head_count = onnx.helper.get_node_attr_value(node, "num_heads")
    return output.type.tensor_type.shape.dim[2].dim_value // head_count


def create_cache(session: Session, length: int, head_size: int) -> dict[str, np.ndarray]:
    rng, pasts = np.random.default_rng(0), session.get_inputs()[2:]
    shape = 1, pasts[0].shape[1], length, head_size
    return {x.name: rng.standard_normal(shape, np.float32) for x in pasts}


def create_token_feeds(token_count: int, total_length: int) -> dict[str, np.ndarray]:
    return {
        "input_ids": np.arange(1000, 1000 + token_count)[None],
        "attention_mask": np.ones((1, total_length), np.int64),
    }


def make_growing_step(
    run: Callable[..., list], wrap: Callable, cache: dict[str, np.ndarray], length: int
) -> Step:
    """Each step feeds the cache that the previous one returned. `wrap` converts an array."""
    offsets, initial = itertools.cycle(range(_STEPS_PER_SEQUENCE)), [*map(wrap, cache.values())]
    presents = initial

    def run_step() -> np.ndarray:
        nonlocal presents
        offset = next(offsets)
        feeds = {name: wrap(x) for name, x in create_token_feeds(1, length + offset + 1).items()}
        pasts = presents if offset else initial
        logits, *presents = run(None, feeds | dict(zip(cache, pasts, strict=True)))
        return logits if isinstance(logits, np.ndarray) else logits.numpy()

    return run_step


def make_shared_buffer_step(
    runtime: ModuleType, session: Session, cache: dict[str, np.ndarray], length: int
) -> Step:
    binding, (logits, *presents) = session.io_binding(), session.get_outputs()
    binding.bind_output(logits.name)
    buffers = [runtime.OrtValue.ortvalue_from_numpy(x) for x in cache.values()]
    for name, present, buffer in zip(cache, presents, buffers, strict=True):
        binding.bind_ortvalue_input(name, buffer)
        binding.bind_ortvalue_output(present.name, buffer)

    def run_step(_: object = buffers) -> np.ndarray:  # onnxruntime's binding does not own them.
        for name, x in create_token_feeds(1, length + 1).items():
            binding.bind_cpu_input(name, x)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run_step


def create_cases(runtime: ModuleType, session: Session, head_size: int) -> dict[str, Callable]:
    """Returns, for each case, a function that creates its `Step`."""
    get_cache, cases = functools.partial(create_cache, session, head_size=head_size), {}
    for n in _LENGTHS:
        cases[f"run, {n}"] = lambda n=n: make_growing_step(session.run, np.asarray, get_cache(n), n)
        cases[f"OrtValues, {n}"] = lambda n=n: make_growing_step(
            session.run_with_ort_values, runtime.OrtValue.ortvalue_from_numpy, get_cache(n), n
        )
        cases[f"shared buffer, {n}"] = lambda n=n: make_shared_buffer_step(
            runtime, session, get_cache(_CAPACITY), n
        )
    feeds = create_token_feeds(_PROMPT_LENGTH, _PROMPT_LENGTH) | get_cache(0)
    return cases | {f"prompt, {_PROMPT_LENGTH}": lambda: lambda: session.run(None, feeds)[0]}


def count_matrix_bytes(session: jaxort.InferenceSession) -> int:
    """Returns the size of the matmuls' weights as jaxort stores them. A step reads all of them."""
    executor = session._loaded.executor
    steps = [
        step
        for step in iter_steps(executor.plan.stages)
        if step.op_type in ("MatMul", "BlockProduct")
    ]
    weights = [executor.weights.get(slot) for step in steps for slot in step.inputs]
    return sum(x.nbytes for x in jax.tree.leaves(weights))


def benchmark_model(path: Path, selected: str, bandwidth: float) -> dict[str, dict[str, float]]:
    sessions = {runtime: runtime.InferenceSession(path) for runtime in (onnxruntime, jaxort)}
    head_size = read_head_size(path)
    cases = {runtime: create_cases(runtime, x, head_size) for runtime, x in sessions.items()}
    row_bytes = sum(x.nbytes for x in create_cache(sessions[jaxort], 1, head_size).values())
    rows = {}
    for name in filter(lambda name: selected in name, cases[jaxort]):
        steps = {runtime: cases[runtime][name]() for runtime in sessions}
        error = timing.compute_relative_error(steps[jaxort](), steps[onnxruntime]())
        is_prompt = name.startswith("prompt")
        timer = timing.time_interleaved(
            steps, rounds=2 if is_prompt else 5, burst_seconds=0.25, pause_seconds=0.15
        )
        seconds = timer.compute_median_seconds(jaxort)
        rows[name] = {
            "onnxruntime, ms": 1000 * timer.compute_median_seconds(onnxruntime),
            "jaxort, ms": 1000 * seconds,
            "speedup": timer.compute_speedup(jaxort, onnxruntime),
            "error": error,
        }
        if not is_prompt:
            byte_count = count_matrix_bytes(sessions[jaxort]) + row_bytes * int(name.split()[-1])
            rows[name]["share of bandwidth"] = byte_count / seconds / bandwidth
    mean = statistics.geometric_mean(row["speedup"] for row in rows.values())
    return rows | {"geometric mean": {"speedup": mean}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_DEFAULT_MODELS)
    parser.add_argument("--cases", default="", help="a substring of the names of the cases to run")
    arguments, bandwidth = parser.parse_args(), peak.measure_read_bandwidth()
    print(f"All cores read memory at {bandwidth / 1e9:.0f} GB/s.")
    for name in arguments.models:
        path = Path(name) if name.endswith(".onnx") else models.get_model_path(name)
        print(f"\n{name}")
        timing.print_table(benchmark_model(path, arguments.cases, bandwidth))


if __name__ == "__main__":
    main()
