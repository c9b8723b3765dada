import concurrent.futures
import gc
from unittest import mock

import numpy as np
from absl.testing import absltest

import jaxort
from jaxort.pallas_cpu.ffi import runtime
from jaxort.runtime import program_cache
from tests import models

W = models.sample_array(np.random.default_rng(0), (7, 23))
LINEAR = models.parse_model("(float[batch, length, 7] x) => (y) { y = MatMul(x, w) }", w=W)


def run_and_check(session, batch, length):
    x = models.sample_array(np.random.default_rng(length), (batch, length, 7))
    models.assert_close(session.run(None, {"x": x})[0], x @ W)


class ProgramCacheTest(absltest.TestCase):
    def test_each_bucket_compiles_once(self):
        session = models.create_session(LINEAR)
        with models.record_compilations() as events:
            for length in range(2, 257):
                run_and_check(session, 1, length)
        self.assertLen(events, 5)  # The first shape, and up to 32, 64, 128 and 256.

    def test_concurrent_calls_compile_once(self):
        session = models.create_session(LINEAR)
        run_and_check(session, 1, 2)
        with (
            models.record_compilations() as events,
            concurrent.futures.ThreadPoolExecutor(8) as pool,
        ):
            list(pool.map(lambda length: run_and_check(session, 1, length), range(33, 65)))
        self.assertLen(events, 1)

    def test_repeated_shape_gets_exact_program(self):
        session = models.create_session(LINEAR)
        for length in [2, *[9] * (program_cache._CALLS_BEFORE_SPECIALIZING + 2)]:
            run_and_check(session, 1, length)
        self.assertIn("f32[1,9,7]", models.get_compiled_text(session))

    @absltest.skipUnless(models.ON_CPU, "Only a CPU has kernels of this kind.")
    def test_eviction_unloads_kernels(self):
        session = models.create_session(LINEAR)
        gc.collect()
        before = set(runtime._LOADED_KERNELS)
        with mock.patch.object(program_cache, "_MAX_PROGRAMS", 2):
            for length in [3, 40, 70, 130, 260, 41]:
                run_and_check(session, 1, length)
        gc.collect()
        self.assertLen(models.get_executables(session), 2)
        self.assertLen(set(runtime._LOADED_KERNELS) - before, 2)
        del session
        gc.collect()
        self.assertEmpty(set(runtime._LOADED_KERNELS) - before)

    def test_log_explains_misses_and_specializations(self):
        model = models.parse_model(
            "(float[1, N, 1] x) => (y) { [whole] y = STFT(x, step) }", step=np.int64(1)
        )
        session = models.create_session(model)
        with self.assertLogs("jaxort", "INFO") as logs:
            for length in (4, 6, 8):
                session.run(None, {"x": np.ones((1, length, 1), np.float32)})
        self.assertIn("first call", logs.output[0])
        self.assertRegex(logs.output[1], r"x.shape\[1\] from 1 to 32.*'whole' \(STFT\).*special")
        self.assertRegex(logs.output[2], r"for this range, Node 'whole'")


class WarmUpTest(absltest.TestCase):
    def test_warmed_range_needs_no_compilation(self):
        session = models.create_session(LINEAR)
        session.warm_up(batch=range(1, 5), length=range(1, 70))
        with models.record_compilations() as events:
            for batch in range(1, 5):
                for length in range(1, 70):
                    run_and_check(session, batch, length)
        self.assertEmpty(events)

    def test_custom_feed_factory(self):
        session = models.create_session(LINEAR)
        session.warm_up(lambda n: {"x": np.ones((2, n, 7), np.float32)}, n=range(20, 51))
        with models.record_compilations() as events:
            for length in (20, 21, 50, 49):
                run_and_check(session, 2, length)
        self.assertEmpty(events)

    def test_missing_size_raises(self):
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'batch', 'length'"):
            models.create_session(LINEAR).warm_up(length=range(9))
