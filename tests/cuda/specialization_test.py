"""A repeated shape on a GPU compiles in the background, while the padded program serves."""

import pickle
import threading
from unittest import mock

import numpy as np

import jaxort
from jaxort.runtime import compile_job, program_cache, worker
from tests import models
from tests.cuda import gpu

RNG = np.random.default_rng(0)
MODEL = models.parse_model(
    "(float[N, 128] x) => (y) { a = Add(x, b)  y = MatMul(a, w) }",
    w=models.sample_array(RNG, (128, 64)),
    b=models.sample_array(RNG, (128,)),
)


class SpecializationTest(gpu.GpuTestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(program_cache, "_CALLS_BEFORE_SPECIALIZING", 3))
        self.may_compile, self.jobs, run_job = threading.Event(), [], worker._Worker._run_job
        self.addCleanup(self.may_compile.set)

        def run_when_allowed(instance, job, owner):
            """The simulated driver exists only in this process."""
            self.jobs.append(type(job).__name__)
            self.may_compile.wait(300)
            if gpu.HAS_GPU or not isinstance(job, compile_job.CompileJob):
                return run_job(instance, job, owner)
            return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(job))()))

        self.enter_context(mock.patch.object(worker._Worker, "_run_job", run_when_allowed))

    def start_session(self, compilation):
        """Creates a session whose padded program has served enough calls to be specialized."""
        self.session = jaxort.InferenceSession(
            MODEL, kernels="xla", precision="float32", compilation=compilation
        )
        self.check_calls(2)
        self.check_calls(5, 6)
        (self.cache,) = self.session._loaded.executor.program_caches.values()

    def check_calls(self, batch_size, call_count=1):
        for _ in range(call_count):
            feeds = {"x": models.sample_array(RNG, (batch_size, 128))}
            (expected,) = models.run_onnxruntime(MODEL, feeds)
            models.assert_close(self.session.run(None, feeds)[0], expected)

    def get_padded_batch_sizes(self):
        return sorted(program.spec.padded_shapes[0][0] for program in self.cache)

    def wait_for_worker(self):
        self.may_compile.set()
        self.cache.wait_for_jobs()

    def test_padded_program_serves_until_the_exact_one_is_ready(self):
        self.start_session("background")
        self.assertEqual(self.get_padded_batch_sizes(), [2, 8])
        self.wait_for_worker()
        self.assertEqual(self.get_padded_batch_sizes(), [2, 5, 8])
        self.check_calls(5, 3)
        exact = max(self.cache, key=lambda program: program.last_used)
        self.assertEqual(exact.spec.padded_shapes, [(5, 128)])
        self.assertEqual((exact.launcher.graph_count, exact.pending_search), (1, None))
        self.assertEqual(self.jobs.count("CompileJob"), 1)

    def test_padded_program_serves_after_a_failure(self):
        if gpu.HAS_GPU:
            self.skipTest("A mock does not reach the worker process.")
        self.enter_context(mock.patch.object(compile_job, "supports_graphs", return_value=False))
        self.start_session("background")
        with self.assertLogs("jaxort", "WARNING") as logs:
            self.wait_for_worker()
        self.assertIn("cannot capture CUDA graphs", logs.output[0])
        self.check_calls(5)
        self.assertEqual(self.get_padded_batch_sizes(), [2, 8])

    def test_blocking_mode_compiles_during_the_call(self):
        self.start_session("blocking")
        self.assertEqual(self.get_padded_batch_sizes(), [2, 5, 8])
        self.wait_for_worker()
        self.assertNotIn("CompileJob", self.jobs)
