"""Runs a test on the GPU, or on the simulated driver where there is none."""

import numpy as np
from absl.testing import parameterized

import jaxort
from benchmarks.accelerator import simulated_gpu
from jaxort.ort.providers import CUDA

HAS_GPU = CUDA in jaxort.get_available_providers()


class GpuTestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.simulator = None if HAS_GPU else self.enter_context(simulated_gpu.simulate_gpu())


def create_session(model, session_options=None, **cuda_options):
    options = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0} | cuda_options
    return jaxort.InferenceSession(model, session_options, [(CUDA, options)])


def upload_array(x):
    return jaxort.OrtValue.ortvalue_from_numpy(np.asarray(x), "cuda")
