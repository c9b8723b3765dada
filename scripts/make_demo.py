"""Trains the classifier that `jaxort demo` runs, and writes it into the package.

Needs scikit-learn, for its copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

from pathlib import Path

import jax
import numpy as np
import onnx
from jax.example_libraries import optimizers
from sklearn.datasets import load_digits

import jaxort

DESTINATION = Path(__file__).parent.parent / "jaxort" / "cli"
HELD_OUT_COUNT = 300
CEILING = 6  # The maximum of the first layer's activations, which fixes their scale.

GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
digits (float[batch, 64] pixels) => (float[batch, 10] probabilities) {{
    [shape] shape = Shape(pixels)
    [first] first = Constant<value_ints = [0]>()
    [batch_size] size = Gather(shape, first)
    [side] side = Constant<value_ints = [1, 8, 8]>()
    [image_shape] image_shape = Concat<axis = 0>(size, side)
    [image] image = Reshape(pixels, image_shape)
    [stem] stem = Conv<pads = [1, 1, 1, 1]>(image, stem_weight, stem_bias)
    [floor] floor = Constant<value_float = 0.0>()
    [ceiling] ceiling = Constant<value_float = {ceiling}.0>()
    [clip] features = Clip(stem, floor, ceiling)
    {wide}
    [narrow] narrow = Conv(features, narrow_weight)
    [merge] merged = Sum(features, narrow, wide)
    [relu] active = Relu(merged)
    [pool] pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    [flatten] flat = Flatten(pooled)
    [classify] logits = Gemm(flat, class_weight, class_bias)
    [softmax] probabilities = Softmax(logits)
}}
"""
FLOAT_BRANCH = "[wide] wide = Conv<pads = [1, 1, 1, 1]>(features, wide_weight)"
INT8_BRANCH = """
    [quantize] bytes = QuantizeLinear(features, feature_scale)
    [dequantize] rounded = DequantizeLinear(bytes, feature_scale)
    [dequantize_weight] weight = DequantizeLinear<axis = 0>(wide_weight, wide_scale)
    [wide_int8] wide = Conv<pads = [1, 1, 1, 1]>(rounded, weight)
"""
SHAPES = {
    "stem_weight": (32, 1, 3, 3),
    "stem_bias": (32,),
    "wide_weight": (32, 32, 3, 3),
    "narrow_weight": (32, 32, 1, 1),
    "class_weight": (512, 10),
    "class_bias": (10,),
}


def make_model(branch: str, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH.format(wide=branch, ceiling=CEILING))
    tensors = (onnx.numpy_helper.from_array(np.array(x), name) for name, x in weights.items())
    model.graph.initializer.extend(tensors)
    return model


def train_classifier(pixels: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    initial_weights = {
        name: 0.05 * rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()
    }
    model = jaxort.load(make_model(FLOAT_BRANCH, initial_weights))
    initialize, update, get_params = optimizers.adam(3e-3)

    def compute_loss(params: dict[str, jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
        return -jax.numpy.log(model.apply(params, x)[np.arange(len(y)), y]).mean()

    compute_gradient, state = jax.jit(jax.grad(compute_loss)), initialize(model.params)
    for step in range(600):
        batch = rng.integers(len(pixels), size=64)
        state = update(
            step, compute_gradient(get_params(state), pixels[batch], labels[batch]), state
        )
    return jax.device_get(get_params(state))


def main() -> None:
    digits = load_digits()
    pixels, labels = (digits.data / 16).astype(np.float32), digits.target
    weights = train_classifier(pixels[:-HELD_OUT_COUNT], labels[:-HELD_OUT_COUNT])
    scale = np.abs(weights["wide_weight"]).max(axis=(1, 2, 3)) / 127
    weights["wide_weight"] = np.rint(weights["wide_weight"] / scale[:, None, None, None]).astype(
        np.int8
    )
    weights |= {"wide_scale": scale, "feature_scale": np.array(CEILING / 255, np.float32)}
    model = make_model(INT8_BRANCH, weights)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, DESTINATION / "digits.onnx")
    held_out = {"pixels": digits.data[-HELD_OUT_COUNT:], "labels": labels[-HELD_OUT_COUNT:]}
    np.savez_compressed(
        DESTINATION / "digits.npz", **{k: v.astype(np.uint8) for k, v in held_out.items()}
    )


if __name__ == "__main__":
    main()
