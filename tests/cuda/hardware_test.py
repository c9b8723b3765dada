"""Tests that require a real GPU."""

import importlib.util
import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import jaxort
from jaxort import OrtValue
from jaxort.ort.providers import CUDA
from tests import models
from tests.cuda import gpu
from tests.ort.values_test import ONES, create_step_session


@absltest.skipUnless(
    gpu.HAS_GPU and importlib.util.find_spec("torch"), "It needs a GPU and PyTorch."
)
class TorchMemoryTest(absltest.TestCase):
    def setUp(self):
        self.torch = importlib.import_module("torch")
        if not self.torch.cuda.is_available():
            self.skipTest("This PyTorch has no CUDA.")

    def test_pointers_are_read_and_written_in_each_run(self):
        session = create_step_session(CUDA)
        binding = session.io_binding()
        memory, total = self.torch.ones(9, 2).cuda(), self.torch.zeros(()).cuda()
        binding.bind_cpu_input("new", ONES * 3)
        binding.bind_output("total", "cuda", 0, np.float32, [], total.data_ptr())
        for row_count in range(1, 8):  # `present` overwrites `past`.
            binding.bind_input("past", "cuda", 0, 1, [row_count, 2], memory.data_ptr())
            binding.bind_output("present", "cuda", 0, 1, [row_count + 1, 2], memory.data_ptr())
            session.run_with_iobinding(binding)
            self.assertEqual(total.item(), 2 + 6 * row_count)
        self.assertEqual(memory[:, 0].tolist(), [1, *[3] * 7, 1])

    def test_dlpack_shares_memory_both_ways(self):
        session, past = create_step_session(CUDA), self.torch.ones(3, 2).cuda()
        value = OrtValue.from_dlpack(past)
        past += 1
        (present,) = session.run_with_ort_values(["present"], {"past": value, "new": ONES})
        self.assertEqual(present.numpy()[:, 0].tolist(), [2, 2, 2, 1])
        value = OrtValue.ortvalue_from_numpy(ONES, "cuda")
        self.torch.from_dlpack(value).add_(4)
        self.assertEqual(value.numpy().tolist(), [[5, 5]])

    def test_run_is_ordered_after_default_or_user_stream(self):
        model = models.parse_model("(float[4096] x) => (y) { y = ReduceSum(x) }")
        for stream in self.torch.cuda.default_stream(), self.torch.cuda.Stream():
            session = gpu.create_session(model, user_compute_stream=stream.cuda_stream)
            x = self.torch.zeros(4096).cuda()
            feeds = {"x": OrtValue.from_dlpack(x)}
            for count in range(1, 8):
                with self.torch.cuda.stream(stream):
                    self.torch.cuda._sleep(10**7)
                    x += 1
                self.assertEqual(session.run(None, feeds)[0], 4096 * count)


@absltest.skipUnless(gpu.HAS_GPU, "It needs a GPU.")
class MemoryTest(absltest.TestCase):
    def test_peak_usage_includes_values(self):
        devices = create_step_session(CUDA)._selection.devices
        gpu.upload_array(np.zeros(2**29, np.uint8))
        self.assertBetween(devices.measure_peak_bytes(), 2**29, 2**34)

    def test_session_does_not_preallocate_gpu_memory(self):
        source = """
            import os, jax
            os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
            from tests.ort.values_test import ONES, stepper
            create_step_session("CUDAExecutionProvider").run(None, {"past": ONES, "new": ONES})
            print(jax.numpy.ones(9).device.memory_stats()["pool_bytes"])
        """
        self.assertLess(int(models.run_python(source)), 2**28)


@absltest.skipUnless(gpu.HAS_GPU, "It needs a GPU.")
class ProfileTest(absltest.TestCase):
    def test_profile_times_each_node_of_capturable_program(self):
        nodes = " ".join(f"[n{i}] x{i + 1} = MatMul(x{i}, w)" for i in range(8))
        w = np.eye(128, dtype=np.float32)
        model = models.parse_model(f"(float[128, 128] x0) => (x8) {{ {nodes} }}", w=w)
        session_options = jaxort.SessionOptions()
        session_options.enable_profiling = True
        session_options.profile_file_prefix = os.path.join(self.create_tempdir(), "profile")
        session = jaxort.InferenceSession(model, session_options)
        session.run(None, {"x0": w})
        events = json.loads(Path(session.end_profiling()).read_text())
        profiled_nodes = {name for event in events for name in event["args"].get("nodes", ())}
        self.assertEqual(profiled_nodes, {f"n{i}" for i in range(8)})


def count_library_call_compilations(name):
    """Runs the operator `name` against onnxruntime, and returns the number of compilations."""
    rng = np.random.default_rng(0)
    operands = {
        "Conv": [models.sample_array(rng, (2, 8, 9, 9)), models.sample_array(rng, (8, 8, 3, 3))],
        "MatMulInteger": [models.sample_array(rng, (64, 64), np.int8) >> 1 for _ in range(2)],
        "Det": [models.sample_array(rng, (2, 5, 5))],
    }[name]
    model, feeds = models.make_node_model(name, operands)
    with models.record_compilations() as compilations:
        models.assert_agrees(model, feeds, kernels="pallas")
    return len(compilations)


@absltest.skipUnless(gpu.HAS_GPU, "It needs a GPU.")
class DiskCacheTest(parameterized.TestCase):
    @parameterized.parameters("Conv", "MatMulInteger", "Det")
    def test_new_process_loads_cudnn_mosaic_and_cusolver_programs(self, name):
        directory = os.path.join(self.create_tempdir(), "cache")
        self.enter_context(
            mock.patch.dict(os.environ, JAXORT_CACHE_MB="", JAXORT_CACHE_DIR=directory)
        )
        self.assertGreater(count_library_call_compilations(name), 0)
        source = "from tests.cuda.hardware_test import *; os.environ['JAXORT_CACHE_MB'] = ''"
        output = models.run_python(f"{source}; print(count_library_call_compilations({name!r}))")
        self.assertEqual(output.strip(), "0")
