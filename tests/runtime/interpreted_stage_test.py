"""A session interprets its calls until a program that was compiled in the background takes over."""

import concurrent.futures
import threading
from unittest import mock

import numpy as np
from absl.testing import absltest

import jaxort
from jaxort.interpreter import kernel_calls
from jaxort.runtime import interpreted_stage, program_cache, worker
from tests import models

W = models.sample_array(np.random.default_rng(0), (70, 23))
LINEAR = models.parse_model("(float[batch, length, 70] x) => (y) { y = MatMul(x, w) }", w=W)
NO_CACHE = jaxort.CacheConfig(max_bytes=0)


def create_session(model=LINEAR, cache=NO_CACHE):
    return jaxort.InferenceSession(model, compilation="background", cache=cache)


def run_and_check(session, batch, length):
    x = models.sample_array(np.random.default_rng(length), (batch, length, 70))
    models.assert_close(session.run(None, {"x": x})[0], x @ W)


@absltest.skipUnless(models.ON_CPU, "Only CPU sessions are interpreted.")
class InterpretedStageTest(absltest.TestCase):
    def make_compilation_free(self):
        costs = {"_WORKER_START_SECONDS": 0, "_COMPILE_TO_TRACE_RATIO": 0}
        self.enter_context(mock.patch.multiple(interpreted_stage, **costs))

    def test_one_trace_serves_every_shape(self):
        session = create_session()
        with self.assertLogs("jaxort", "INFO") as logs, models.record_compilations() as events:
            for batch, length in (1, 1), (1, 9), (3, 1), (5, 700), (2, 2):
                run_and_check(session, batch, length)
        self.assertEmpty(events)
        self.assertLen(logs.output, 1)
        self.assertIn("Traced", logs.output[0])

    def test_empty_cache_needs_no_trace_of_its_own(self):
        model = models.parse_model(
            "(float[B, P, 4] cache, float[B, N, 4] x) => (y) { y = Concat<axis = 1>(cache, x) }"
        )
        session, cache = create_session(model), np.zeros((1, 0, 4), np.float32)
        with self.assertLogs("jaxort", "INFO") as logs:
            for length in 5, 1, 1, 3:
                x = np.full((1, length, 4), length, np.float32)
                (cache,) = session.run(None, {"cache": cache, "x": x})
        np.testing.assert_array_equal(cache[0, :, 0], [5] * 5 + [1, 1] + [3] * 3)
        self.assertLen(logs.output, 1)

    def test_eight_threads_get_right_results_while_programs_are_replaced(self):
        self.make_compilation_free()
        self.enter_context(mock.patch.object(kernel_calls, "COMPILE_THRESHOLD_SECONDS", 0))
        session, is_done = create_session(), threading.Event()

        def call_repeatedly(length):
            while not is_done.wait(0.01):
                run_and_check(session, 2, length)
            run_and_check(session, 2, length)

        with models.use_poisoned_padding(), concurrent.futures.ThreadPoolExecutor(8) as pool:
            futures = [pool.submit(call_repeatedly, length) for length in range(40, 48)]
            try:
                for length in [33, 34, 100] * 2:
                    run_and_check(session, 2, length)
                session._loaded.executor.wait_for_compilations()
            finally:
                is_done.set()
            for future in futures:
                future.result()
        self.assertIn("f32[2,128,70]", models.get_compiled_text(session))

    def test_repeated_shape_gets_an_exact_program_which_later_sessions_load(self):
        self.make_compilation_free()
        cache = jaxort.CacheConfig(
            directory=f"{self.create_tempdir().full_path}/c", max_bytes=2**30
        )
        for call_count in 2, 1:
            session = create_session(cache=cache)
            for _ in range(call_count):
                run_and_check(session, 1, 9)
            session._loaded.executor.wait_for_compilations()
            self.assertIn("f32[1,9,70]", models.get_compiled_text(session))
            run_and_check(session, 1, 9)

    def test_failed_compilation_leaves_the_interpreter_serving(self):
        self.make_compilation_free()
        self.enter_context(mock.patch.object(worker._Worker, "_run_job", side_effect=OSError("x")))
        session = create_session()
        with self.assertLogs("jaxort", "WARNING") as logs:
            for _ in range(4):
                run_and_check(session, 1, 9)
                session._loaded.executor.wait_for_compilations()
        self.assertLen(logs.output, 1)
        self.assertEmpty(models.get_executables(session))

    def test_no_call_compiles_or_traces_after_warm_up(self):
        submit_job = self.enter_context(mock.patch.object(worker, "submit_job"))
        session = create_session()
        session.warm_up(batch=[1], length=range(1, 33))
        self.assertNotEmpty(models.get_executables(session))
        with self.assertNoLogs("jaxort", "INFO"):
            for length in [500, *[20] * (program_cache._CALLS_BEFORE_SPECIALIZING + 1)]:
                run_and_check(session, 1, length)
        submit_job.assert_called_once()

    def test_deterministic_program_does_not_depend_on_earlier_calls(self):
        options = jaxort.SessionOptions(use_deterministic_compute=True)
        x, outputs, texts = models.sample_array(np.random.default_rng(0), (3, 40, 70)), [], []
        for earlier_shapes in [], [(4, 50), (3, 3), *[(3, 40)] * 300]:
            session = jaxort.InferenceSession(LINEAR, options, compilation="background")
            for shape in earlier_shapes:
                run_and_check(session, *shape)
            outputs.append(session.run(None, {"x": x})[0])
            texts.append(models.get_compiled_text(session))
        np.testing.assert_array_equal(*outputs)
        for text in texts:
            self.assertIn("f32[4,64,70]", text)
            self.assertNotIn("f32[3,40,70]", text)
