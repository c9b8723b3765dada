"""`jaxort demo`: runs a small classifier on held-out handwritten digits.

The digits are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository, CC BY 4.0). scripts/make_demo.py creates the model.
"""

import importlib.resources
import time

import numpy as np

import jaxort
from jaxort import tooling
from jaxort.benchmarking import timing

_DISPLAYED_DIGIT_COUNT = 7
_SHADES = np.array(list(" .:+#"))


def run_demo() -> None:
    files = importlib.resources.files(__package__)
    with files.joinpath("digits.npz").open("rb") as file, np.load(file) as digits:
        pixels, labels = digits["pixels"], digits["labels"]
    feeds = {"pixels": pixels.astype(np.float32) / 16}

    start = time.perf_counter()
    session = jaxort.InferenceSession(
        files.joinpath("digits.onnx").read_bytes(), compilation="blocking"
    )
    (probabilities,) = session.run(None, feeds)
    first_call_seconds = time.perf_counter() - start
    timer = timing.InterleavedTimer({"jaxort": lambda: session.run(None, feeds)})
    timer.run_round(timing.Schedule(min_calls=50))
    warm_call_seconds = timer.compute_median_seconds("jaxort")

    predictions = probabilities.argmax(axis=1)
    for rows in _SHADES[pixels[:_DISPLAYED_DIGIT_COUNT] // 4].reshape(-1, 8, 8).swapaxes(0, 1):
        print("   ".join(map("".join, rows)))
    print(
        "".join(
            f"{f'{predictions[i]} ({probabilities[i].max():.0%})':11}"
            for i in range(_DISPLAYED_DIGIT_COUNT)
        )
    )
    print(f"\n{(predictions == labels).sum()} of {len(labels)} held-out digits are right.\n")

    for name, (where, reason) in session.placement().items():
        print(f"{name:18} {where:7} {reason}")

    provider, target = session.get_providers()[0], tooling.get_cpu_target()
    kernels = (
        f"Pallas kernels for {target}"
        if target and jaxort.get_device() == "CPU"
        else "XLA's kernels"
    )
    print(f"\n{provider}, with {kernels}.")
    print(
        f"Loading and compiling took {first_call_seconds:.2f} s. "
        f"A call now takes {warm_call_seconds * 1e3:.2f} ms."
    )
