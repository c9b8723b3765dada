"""Runs a com.microsoft node at several shapes, in jaxort and in onnxruntime."""

import numpy as np

from tests import models

RNG = np.random.default_rng(0)


def sample_normal(*shape):
    return models.sample_array(RNG, shape)


def make_node_model(op_type, inputs, **keywords):
    return models.make_node_model(op_type, inputs, domain="com.microsoft", **keywords)


def run_baseline(op_type, inputs, **keywords):
    """Returns onnxruntime's outputs."""
    model, feeds = make_node_model(op_type, inputs, **keywords)
    for scores in model.graph.output[3:]:  # onnxruntime cannot infer the type of this output.
        scores.type.tensor_type.elem_type = model.graph.input[0].type.tensor_type.elem_type
    return models.run_onnxruntime(model, feeds)


class NodeRunner:
    """One session for all calls. The first call supplies the inputs that are not fed."""

    def __init__(self, op_type, **keywords):
        self.op_type, self.keywords, self.session = op_type, keywords, None

    def run_actual(self, inputs):
        model, feeds = make_node_model(self.op_type, inputs, **self.keywords)
        self.session = self.session or models.create_session(models.clear_input_sizes(model))
        with models.use_poisoned_padding():
            return self.session.run(None, feeds)

    def run_baseline(self, inputs):
        return run_baseline(self.op_type, inputs, **self.keywords)

    def assert_agrees(self, inputs, tolerance=1e-4):
        for actual, expected in zip(
            self.run_actual(inputs), self.run_baseline(inputs), strict=True
        ):
            models.assert_close(actual, expected, tolerance)
