import importlib.resources
import re

import numpy as np
import onnx
from absl.testing import absltest

from tests import models


class DemoTest(absltest.TestCase):
    def test_runs_without_onnxruntime_and_preserves_jax_config(self):
        stdout = models.run_python("""
            import sys
            sys.modules["onnxruntime"] = sys.modules["onnx.reference"] = None
            import jax
            before = dict(jax.config.values)
            from jaxort import cli
            cli.main(["demo"])
            assert before.items() <= jax.config.values.items()
        """)
        self.assertGreater(int(re.search(r"(\d+) of 300", stdout)[1]), 270)
        self.assertRegex(stdout, r"image_shape +host")
        self.assertRegex(stdout, r"wide_int8 +device")

    def test_model_matches_onnxruntime(self):
        files = importlib.resources.files("jaxort.cli")
        with np.load(files / "digits.npz") as digits:
            feeds = {"pixels": digits["pixels"].astype(np.float32) / 16}
        session = models.assert_agrees(onnx.load(files / "digits.onnx"), feeds, tolerance=5e-3)
        self.assertEqual(models.count_device_steps(session)["QLinearConv"], 1)
