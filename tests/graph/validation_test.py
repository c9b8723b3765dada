import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort import errors
from tests import models


class ValidationTest(parameterized.TestCase):
    def test_error_lists_all_unknown_operators(self):
        body = "[one] a = Frobnicate(x)  [two] b = Frobnicate(a)  [three] y = custom.Twist(b)"
        with self.assertRaises(errors.NotImplemented) as caught:
            jaxort.InferenceSession(models.parse_model(f"(float[2] x) => (y) {{ {body} }}"))
        self.assertIn(
            "ai.onnx.Frobnicate (opset 21), in node 'one' and 1 more", str(caught.exception)
        )
        self.assertIn("custom.Twist (opset 1), in node 'three'", str(caught.exception))

    @parameterized.parameters(
        ("[n] y = Relu(z)", "Node 'n' .* reads 'z', which nothing produces"),
        ("a = Relu(x)", "outputs reads 'y'"),
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("[n] y = Add(x)", "Node 'n' .*missing a required argument: 'b'"),
        ('[n] y = Add(x, "")', "Node 'n' .*missing a required argument: 'b'"),
        ("[n] y = Concat(x, x)", "Node 'n' .*'axis'"),
        ("[n] y = Relu<alpha = 1.0>(x)", "Node 'n' .*'alpha'"),
        ("[n] y = MatMul<epilogue = 1>(x, x)", "Node 'n' .*'epilogue'"),
        ("a = Cast<to = 7>(x)  [n] y = Add(x, a)", "'n'.*float.*int64.*inconsistent type"),
        ("[n] y = Softmax<axis = 0.5>(x)", "Node 'n' .*'axis' must be INT, but is FLOAT"),
        ("[n] y, z = Relu(x)", "Node 'n' .*1 outputs, not 2"),
        ("[n] y = other.Relu(x)", "does not import"),
    )
    def test_invalid_graph_is_rejected(self, body, message):
        with self.assertRaisesRegex(errors.InvalidGraph, message):
            jaxort.InferenceSession(models.parse_model(f"(float[2] x) => (y) {{ {body} }}"))

    def test_unsorted_nodes_and_stale_shapes_are_accepted(self):
        model = models.parse_model(
            "(float[N] x) => (float[9] y) <float[1, 1] a> { y = Neg(a)  a = Abs(x) }"
        )
        self.assertEqual(
            jaxort.InferenceSession(model).run(None, {"x": np.float32([-1, 2])})[0].tolist(),
            [-1, -2],
        )
