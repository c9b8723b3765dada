"""Times loading a graph, and hashing it for the disk cache, at one size and at ten times that."""

import argparse
import time
from collections.abc import Callable

import numpy as np
import onnx

import jaxort
from benchmarks import timing
from jaxort.runtime import fingerprints

# Maps a benchmark's name to the nodes that compute the image {y} from the previous image {x}.
_LAYERS = {
    "elementwise chain": "{y} = Neg({x})",
    "one input read by all": "{y} = Sub(v0, {x})",
    "one weight read by all": "{y} = Conv({x}, w)",
    "one constant read by all": "{y} = Mul({x}, scale)",
    "residual convolutions": "{y}a = Conv({x}, w)  {y}b = Relu({y}a)  {y} = Add({y}b, {x})",
    "identities": "{y} = Identity({x})",
    "shape arithmetic": "{y}s = Shape({x})  {y} = Reshape({x}, {y}s)",
    "attention": "{y}a = MatMul({x}, {x})  {y}b = Softmax({y}a)  {y} = MatMul({y}b, {x})",
    "quantized convolutions": """{y}q = QuantizeLinear({x}, scale)
        {y}w = DequantizeLinear(q, scale)  {y}x = DequantizeLinear({y}q, scale)
        {y} = Conv({y}x, {y}w)""",
    "branches": """{y} = If(flag) <
        then_branch = t () => (t) <float c = {{2}}> {{ t = Mul({x}, c) }},
        else_branch = e () => (e) {{ e = Abs({x}) }}>""",
}


def create_model(layer: str, layer_count: int) -> onnx.ModelProto:
    body = " ".join(layer.format(x=f"v{i}", y=f"v{i + 1}") for i in range(layer_count))
    graph = f"(float[N, 4, 4, 4] v0, bool flag) => (v{layer_count}) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> graph {graph}')
    weights = {
        "w": np.ones((4, 4, 1, 1), "f"),
        "q": np.ones((4, 4, 1, 1), "i1"),
        "scale": np.float32(2),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def _measure_seconds[T](function: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return function(), time.process_time() - start


def _measure_model(model: onnx.ModelProto) -> np.ndarray:
    session, load_seconds = _measure_seconds(lambda: jaxort.InferenceSession(model))
    stages = session._loaded.executor.plan.stages
    _, hash_seconds = _measure_seconds(lambda: list(map(fingerprints.hash_value, stages)))
    return np.array([load_seconds, hash_seconds + 1e-3])


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--layers", type=int, default=500, help="in the smaller graph")
    layer_count, rows = parser.parse_args().layers, {}
    for name, layer in _LAYERS.items():
        _, small, large = (
            _measure_model(create_model(layer, n)) for n in (2, layer_count, 10 * layer_count)
        )
        columns = "load, s", "hash, s", "load, x the smaller", "hash, x the smaller"
        rows[name] = dict(zip(columns, [*large, *large / small], strict=True))
    timing.print_table(rows)


if __name__ == "__main__":
    main()
