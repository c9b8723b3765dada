"""Helpers that the tests of the passes share."""

import numpy as np

from tests import models


def run_and_count_steps(graph, opset=21, tolerance=1e-5, **values):
    """Asserts that `graph` agrees with onnxruntime, and counts its device steps by operator type.

    `values` are the feeds and the initializers. A tuple is the shape of a random float array.
    """
    rng = np.random.default_rng(0)
    values = {
        name: models.sample_array(rng, x) if isinstance(x, tuple) else x
        for name, x in values.items()
    }
    feeds = {port.name: values.pop(port.name) for port in models.parse_model(graph).graph.input}
    return models.count_device_steps(
        models.assert_agrees(models.parse_model(graph, opset, **values), feeds, tolerance)
    )
