import numpy as np
import onnx
from absl.testing import parameterized

import jaxort
from tests import models


class InliningTest(parameterized.TestCase):
    MODEL = """
        <ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        test (float[2] x) => (float[2] y) {{ a = local.f(x)  y = local.f(a) }}
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        f (a) => (b) {{ two = Constant<value_float = 2.0>()  b = {body} }}
    """

    def test_local_functions_match_onnxruntime(self):
        models.assert_agrees(
            onnx.parser.parse_model(self.MODEL.format(body="Mul(a, two)")),
            {"x": np.float32([1, 2])},
        )

    def test_recursive_function_is_rejected(self):
        with self.assertRaisesRegex(jaxort.errors.InvalidGraph, "function '.+' is recursive"):
            jaxort.InferenceSession(onnx.parser.parse_model(self.MODEL.format(body="local.f(a)")))
