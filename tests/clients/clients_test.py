"""Unmodified libraries give the same results on jaxort. `make test-clients` runs these tests."""

import os
import pathlib
import subprocess
import sys
import time

import numpy as np
from absl.testing import parameterized

from tests import models

PROGRAMS = pathlib.Path(__file__).with_name("programs.py")


class ClientsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (name, name, tolerance)
        for name, tolerance in {
            "fastembed": 1e-4,
            "generation_converter": 1e-4,
            "optimum": 0,
            "piper": 2e-3,
            "silero": 1e-4,
        }.items()
    )
    def test_same_results(self, name, tolerance):
        directory, results, seconds = self.create_tempdir().full_path, {}, {}
        environment = os.environ | {"JAXORT_COMPILATION": "background"}
        for runtime, prefix in {"onnxruntime": [], "jaxort": ["-m", "jaxort.patch"]}.items():
            result = pathlib.Path(directory, f"{runtime}.npz")
            command = [sys.executable, *prefix, PROGRAMS, name, directory, result]
            # onnxruntime's first run downloads the model, so its second one is timed.
            for _ in range(1 if prefix else 2):
                start_time = time.perf_counter()
                subprocess.run(command, check=True, env=environment)
                seconds[runtime] = time.perf_counter() - start_time
            with np.load(result) as arrays:
                results[runtime] = dict(arrays)
            self.assertStartsWith(str(results[runtime].pop("runtime")), runtime)
        print(f"{name}: " + ", ".join(f"{runtime} {s:.1f} s" for runtime, s in seconds.items()))
        self.assertEqual(results["jaxort"].keys(), results["onnxruntime"].keys())
        for key, expected in results["onnxruntime"].items():
            models.assert_close(results["jaxort"][key], expected, tolerance)
