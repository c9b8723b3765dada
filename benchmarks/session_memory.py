"""Measures the memory that stays allocated after sessions of distinct models are dropped."""

import argparse

import numpy as np
import onnx
import onnx.parser
import psutil

import jaxort


def create_model(width: int, rng: np.random.Generator) -> bytes:
    """Returns a two-layer perceptron. Each `width` needs its own traces, kernels and program."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        perceptron (float[batch, 256] x) => (float[batch, 256] y) {
            h = MatMul(x, w) r = Relu(h) z = MatMul(r, v) y = Softmax(z)
        }""")
    for name, shape in {"w": (256, width), "v": (width, 256)}.items():
        weight = rng.random(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model.SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compilation", choices=("background", "blocking"), default="background")
    parser.add_argument("--session-count", type=int, default=200)
    arguments = parser.parse_args()
    rng, rss_values = np.random.default_rng(0), []
    options = {"compilation": arguments.compilation, "cache": jaxort.CacheConfig(max_bytes=0)}
    for index in range(arguments.session_count):
        session = jaxort.InferenceSession(create_model(1024 + index, rng), **options)
        session.run(None, {"x": np.ones((4, 256), np.float32)})
        del session
        rss_values.append(psutil.Process().memory_info().rss / 1e6)
        if (index + 1) % 10 == 0:
            print(f"RSS after {index + 1} sessions: {rss_values[-1]:.0f} MB", flush=True)
    second_half = rss_values[len(rss_values) // 2 :]
    slope, _ = np.polyfit(range(len(second_half)), second_half, 1)
    print(f"Growth over the second half: {slope:.2f} MB per session")


if __name__ == "__main__":
    main()
