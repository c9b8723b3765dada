import sys
from unittest import mock

import numpy as np
import onnx.reference
from absl.testing import parameterized

import jaxort
from tests import models

# For each format, the element count and the byte count of a block.
FORMATS = {
    "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34),
    "q8_1": (32, 36), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144),
    "q5_k": (256, 176), "q6_k": (256, 210), "q8_k": (256, 292), "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74), "iq3_xxs": (256, 98), "iq1_s": (256, 50), "iq4_nl": (32, 18),
    "iq3_s": (256, 110), "iq2_s": (256, 82), "iq4_xs": (256, 136), "iq1_m": (256, 56),
    "tq1_0": (256, 54), "tq2_0": (256, 66), "mxfp4": (32, 17), "nvfp4": (64, 36),
    "q1_0": (128, 18), "q2_0": (64, 18),
}  # fmt: skip


def make_dequantize_model(name, **keywords):
    block_length, block_bytes = FORMATS[name]
    x = (
        np.random.default_rng(0).integers(0, 256, 6 * block_bytes, np.uint8) & 0xB7
    )  # No scale is NaN.
    attributes = {"format": f"gguf:{name}", "shape": [3, 2 * block_length]} | keywords
    return models.make_node_model("DequantizePacked", [x], opset=29, **attributes)


class DecodingTest(parameterized.TestCase):
    @parameterized.parameters(*FORMATS)
    def test_packed_format_matches_reference(self, name):
        model, feeds = make_dequantize_model(name)
        (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
        models.assert_close(jaxort.InferenceSession(model).run(None, feeds)[0], expected, 1e-6)

    def test_constant_weights_are_dequantized_at_load(self):
        session = jaxort.InferenceSession(make_dequantize_model("q4_k", fed=[])[0])
        self.assertEmpty(session._loaded.executor.plan.stages)
        self.assertEqual(session.run(None, {})[0].shape, (3, 512))

    def test_shape_mismatch_raises(self):
        with self.assertRaisesRegex(jaxort.errors.Error, r"'node'.*\[3, 32\]"):
            jaxort.InferenceSession(make_dequantize_model("q4_0", fed=[], shape=[3, 32])[0])

    def test_invalid_image_raises(self):
        with self.assertRaisesRegex(jaxort.errors.Fail, "'node'.*cannot identify image"):
            models.run_node("ImageDecoder", [np.uint8([1, 2, 3])])

    def test_missing_dependency_error_names_extra(self):
        missing_module = mock.patch.dict(sys.modules, {"PIL.Image": None})
        with missing_module, self.assertRaisesRegex(jaxort.errors.NotImplemented, "extra 'images'"):
            models.run_node("ImageDecoder", [np.uint8([1, 2, 3])])
