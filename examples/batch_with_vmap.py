"""Runs a batch through a model that was exported for one row only."""

import jax
import numpy as np
import onnx.parser

import jaxort

one_row = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    one_row (float[1, 2, 2] x) => (float[1, 4] y) <int64[2] shape = {1, 4}> {
        flat = Reshape(x, shape)
        y = Softmax(flat)
    }""")
model = jaxort.load(one_row)

batch = np.arange(12, dtype=np.float32).reshape(3, 2, 2) ** 0.5
print(jax.jit(jax.vmap(model))(batch[:, None])[:, 0])
