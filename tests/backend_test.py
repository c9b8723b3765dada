import unittest
import warnings

import numpy as np
import onnx
import onnx.backend.test
from absl.testing import absltest

import jaxort
from tests import models


class BackendTest(absltest.TestCase):
    def test_onnx_backend_runner_passes(self):
        with warnings.catch_warnings(action="ignore"):
            runner = onnx.backend.test.BackendTest(jaxort.backend, __name__)
        names = ["test_add_cpu", "test_sequence_map_identity_2_sequences_cpu", "test_if_opt_cpu"]
        result = unittest.TestResult()
        unittest.TestSuite(map(runner.test_cases["OnnxBackendNodeModelTest"], names)).run(result)
        self.assertEqual(
            (result.testsRun, result.failures + result.errors + result.skipped), (3, [])
        )

    def test_inputs_and_outputs_by_index_and_by_name(self):
        model = models.parse_model("(float[1] a, float[1] b) => (y) { y = Sub(a, b) }")
        prepared, a, b = jaxort.backend.prepare(model), np.float32([5]), np.float32([2])
        self.assertEqual(prepared.run([a, b])["y"], 3)
        self.assertEqual(prepared.run({"b": a, "a": b})[0], -3)
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "but got 1"):
            prepared.run(a)

    def test_run_node_uses_opset_version(self):
        node, x = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0), np.zeros((2, 2), "f")
        self.assertEqual(jaxort.backend.run_node(node, [x])[0][0, 0], 0.5)
        self.assertEqual(jaxort.backend.run_node(node, [x], opset_version=11)[0][0, 0], 0.25)

    def test_supports_device(self):
        self.assertTrue(jaxort.backend.supports_device("CPU"))
        self.assertFalse(jaxort.backend.supports_device("ABACUS"))
