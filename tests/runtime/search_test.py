"""Autotuning in the background. Without a GPU, the worker process compiles for the CPU."""

import os
import pathlib
import threading
from unittest import mock

import numpy as np

import jaxort
from jaxort.runtime import worker
from tests import models
from tests.cuda import gpu

RNG = np.random.default_rng(0)
MODEL = models.parse_model(
    "(float[N, 32, 8, 8] x) => (y) { y = Conv(x, w) }", w=models.sample_array(RNG, (32, 32, 3, 3))
)


class SearchTest(gpu.GpuTestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.create_tempdir().full_path, "cache")
        settings = {"JAXORT_CACHE_MB": "", "JAXORT_CACHE_DIR": str(self.directory)}
        self.enter_context(mock.patch.dict(os.environ, settings))
        self.submit_job = self.enter_context(
            mock.patch.object(worker, "submit_job", wraps=worker.submit_job)
        )

    def create_session(self):
        """The worker cannot call the CPU kernels that the simulated GPU would use."""
        return jaxort.InferenceSession(MODEL, kernels="xla", precision="float32")

    def check_calls(self, session, batch=2):
        for _ in range(3):
            feeds = {"x": models.sample_array(RNG, (batch, 32, 8, 8))}
            models.assert_close(
                session.run(None, feeds)[0], models.run_onnxruntime(MODEL, feeds)[0]
            )

    def test_untuned_program_serves_until_the_tuned_one_replaces_it(self):
        may_compile, compile_job, jobs = threading.Event(), worker._Worker._run_job, []

        def compile_when_allowed(self, job, owner):
            jobs.append(job)
            may_compile.wait(300)
            return compile_job(self, job, owner)

        self.enter_context(mock.patch.object(worker._Worker, "_run_job", compile_when_allowed))
        self.addCleanup(may_compile.set)
        self.check_calls(session := self.create_session())
        (untuned,) = models.get_executables(session)
        may_compile.set()
        session.warm_up(N=[2])
        self.assertIsNot(models.get_executables(session)[0], untuned)
        self.check_calls(session)

        with models.record_compilations() as compilations:
            self.check_calls(self.create_session())
        self.assertEqual((len(compilations), self.submit_job.call_count), (0, 1))
        options = jobs[0].options
        results_directory = pathlib.Path(options["xla_gpu_per_fusion_autotune_cache_dir"])
        self.assertEqual(options["xla_gpu_autotune_level"], 4)
        self.assertEqual(results_directory.parent, self.directory)
        self.assertEqual(any(results_directory.iterdir()), gpu.HAS_GPU)

    def test_failed_search_is_logged_and_a_later_session_retries_it(self):
        self.enter_context(mock.patch.object(worker._Worker, "_run_job", side_effect=OSError("x")))
        for count in 1, 2:
            with self.assertLogs("jaxort", "WARNING") as logs:
                (session := self.create_session()).warm_up(N=[2])
            self.assertIn("background compilation failed", logs.output[0])
            self.assertEqual(self.submit_job.call_count, count)
            self.check_calls(session)
