"""All of ONNX's own node tests."""

import re
import warnings

import jax
import numpy as np
import onnx
from absl.testing import parameterized
from onnx.backend.test.case import node as onnx_cases

from tests import models

# The cases that are expected to fail, each with the reason.
EXPECTED_FAILURES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the elements that ceil_mode adds as padding. onnxruntime does not."
    ),
    "test_attention_4d_causal_fp16_expanded": "It rounds each step of Softmax to float16.",
}
if jax.__version_info__ >= (0, 12):
    EXPECTED_FAILURES |= dict.fromkeys(
        ["test_dft_inverse", "test_dft_inverse_opset19"],
        "It expects NumPy's rounding noise where this JAX gives the true 0.",
    )
# These cases are skipped. Their graphs underflow on small probabilities that their expected values
# keep, or they expect NumPy's random numbers.
SKIPPED_CASES = re.compile(
    r"test_logsoftmax_small_log_probability.*_expanded(_ver18)?$|test_bernoulli"
    r"|test_training_dropout(?!_zero_ratio)"
)


with warnings.catch_warnings(action="ignore"):
    CASES = onnx_cases.collect_testcases(None)


def _to_array(x):
    if x is None or isinstance(x, list):
        return x and list(map(_to_array, x))
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


class OnnxSuiteTest(parameterized.TestCase):
    @parameterized.named_parameters((c.name, c) for c in CASES if not SKIPPED_CASES.match(c.name))
    def test_case(self, case):
        if case.name in EXPECTED_FAILURES:
            self.assertRaisesRegex(
                AssertionError, "Not equal to tolerance", self.assert_expected_outputs, case
            )
        else:
            self.assert_expected_outputs(case)

    def test_only_28_cases_are_skipped(self):
        self.assertEqual(sum(bool(SKIPPED_CASES.match(case.name)) for case in CASES), 28)

    def assert_expected_outputs(self, case):
        session = models.create_session(case.model)
        for inputs, outputs in case.data_sets:
            feeds = {
                input_info.name: _to_array(x)
                for input_info, x in zip(session.get_inputs(), inputs, strict=True)
            }
            results, outputs = session.run(None, feeds), list(map(_to_array, outputs))
            self.assertEqual(jax.tree.structure(results), jax.tree.structure(outputs))
            for actual, expected in zip(*map(jax.tree.leaves, (results, outputs)), strict=True):
                self.assertEqual((actual.dtype, actual.shape), (expected.dtype, expected.shape))
                if expected.dtype.kind in "biuO":
                    np.testing.assert_array_equal(actual, expected)
                else:
                    rtol = 2**-6 if expected.dtype.name == "bfloat16" else case.rtol
                    np.testing.assert_allclose(
                        actual.astype(float), expected.astype(float), rtol, case.atol
                    )
