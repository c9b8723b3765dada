"""The operators' own suites, with every primitive run by its NumPy rule."""

from unittest import mock

from tests.interpreter import harness
from tests.ops import differential_test, known_bugs_test, onnx_suite_test


class OnnxSuiteTest(harness.InterpreterTestCase, onnx_suite_test.OnnxSuiteTest):
    def setUp(self):
        super().setUp()
        failures = self.enter_context(mock.patch.dict(onnx_suite_test.EXPECTED_FAILURES))
        for name in "test_dft_inverse", "test_dft_inverse_opset19":  # They expect NumPy's rounding.
            failures.pop(name, None)


class DifferentialTest(harness.InterpreterTestCase, differential_test.DifferentialTest):
    def test_matches_oracles_Det(self):
        """NumPy has no rule for an LU decomposition, so the stage is compiled instead."""
        super().test_matches_oracles_Det()
        self.compile_stage.assert_called()
        self.compile_stage.reset_mock()


class KnownBugsTest(harness.InterpreterTestCase, known_bugs_test.KnownBugsTest):
    pass
