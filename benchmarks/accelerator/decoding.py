"""Times a decoder whose cache stays on the GPU, against onnxruntime with the same calling code."""

import functools
import sys
from types import ModuleType

import numpy as np

import jaxort
from benchmarks import inputs, models, timing
from benchmarks.accelerator import interfaces

_PROMPT_LENGTH, _STEP_COUNT = 70, 64  # The cache crosses one bucket boundary.
_TOLERANCE = 2e-2  # The maximum relative L2 error of the last logits against onnxruntime.


def report_decoding() -> None:
    from benchmarks.accelerator import baselines

    path, runs = models.get_model_path("seeded_decoder_float16"), {}
    for name, runtime in {"jaxort": jaxort, "onnxruntime": baselines.import_onnxruntime()}.items():
        if runtime:
            session = runtime.InferenceSession(path, providers=[interfaces.CUDA])
            runs[name] = functools.partial(_decode_tokens, runtime, session)
            runs[name]()
            if runtime is jaxort:
                session.warm_up(
                    lambda: inputs.create_decoder_prompt_feeds(range(_PROMPT_LENGTH), "float16")
                )
    timer = timing.time_interleaved(runs, rounds=2, burst_seconds=0)
    row = {"ms": 1e3 * timer.compute_median_seconds("jaxort")}
    if "onnxruntime" in runs:
        row["x onnxruntime"] = timer.compute_speedup("jaxort", "onnxruntime")
        row["error"] = timing.compute_relative_error(
            runs["jaxort"](), np.float64(runs["onnxruntime"]())
        )
    timing.print_table({f"a prompt of {_PROMPT_LENGTH} tokens and {_STEP_COUNT} steps": row})
    if not row.get("error", 0) <= _TOLERANCE:
        sys.exit("The decoder's logits are out of tolerance.")


def _decode_tokens(runtime: ModuleType, session: jaxort.InferenceSession) -> np.ndarray:
    """Returns the last logits. The tokens are fixed, so both runtimes get equal inputs."""
    prompt = inputs.create_decoder_prompt_feeds(range(_PROMPT_LENGTH), "float16")
    cache = interfaces.upload_feeds(runtime, {k: x for k, x in prompt.items() if "past" in k})
    feeds = {name: x for name, x in prompt.items() if name not in cache}
    for position in range(_PROMPT_LENGTH, _PROMPT_LENGTH + _STEP_COUNT + 1):
        logits, cache = interfaces.run_step(session, feeds, cache)
        feeds = dict.fromkeys(["input_ids", "position_ids"], np.array([[position]]))
        feeds["attention_mask"] = np.ones((1, position + 1), np.int64)
    return logits
