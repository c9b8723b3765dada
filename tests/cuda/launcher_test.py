"""Tests GPU sessions: their copies, launches and synchronizations, and value immutability."""

import concurrent.futures
import gc
from unittest import mock

import jax
import ml_dtypes
import numpy as np
from absl.testing import parameterized

from benchmarks.accelerator.calls import record_driver_calls
from jaxort import errors
from jaxort.cuda import graphs, launcher, self_test
from tests import models
from tests.cuda import gpu

RNG = np.random.default_rng(0)
TABLE, MATRIX = models.sample_array(RNG, (100, 64)), models.sample_array(RNG, (64, 128))
LOOKUP = models.parse_model(
    """(int64[N] ids, float[N, 64] x) => (y, total) {
        rows = Gather(table, ids)  z = Add(rows, x)  y = MatMul(z, matrix)  total = ReduceSum(z)
    }""",
    table=TABLE,
    matrix=MATRIX,
)
DECODER = models.parse_model(
    """(float[B, 2, N, 64] past, float[B, 2, 1, 64] new) => (present, total) {
        present = Concat<axis = 2>(past, new)  total = ReduceSum<keepdims = 0>(present)
    }"""
)


def make_feeds(row_count=32):
    return {"ids": RNG.integers(0, 100, row_count), "x": models.sample_array(RNG, (row_count, 64))}


def compute_lookup(feeds):
    return (TABLE[feeds["ids"]] + feeds["x"]) @ MATRIX


def bind_pointer(binding, name, value, *, is_output=False, shape=None, offset=0):
    bind = binding.bind_output if is_output else binding.bind_input
    shape = value.shape() if shape is None else shape
    bind(name, "cuda", 0, value.element_type(), shape, value.data_ptr() + offset)


class CallTest(gpu.GpuTestCase):
    def test_numpy_call_is_one_transfer_each_way_and_one_launch(self):
        session = gpu.create_session(LOOKUP)
        for _ in range(4):
            feeds = make_feeds()
            with record_driver_calls() as record:
                y, _ = session.run(None, feeds)
            models.assert_close(y, compute_lookup(feeds))
        self.assertEqual(record.count_calls(), (1, 2, 1))

    def test_results_are_writable_and_independent(self):
        session = gpu.create_session(LOOKUP)
        calls = [make_feeds(300) for _ in range(3)]
        results = [session.run(["y"], feeds)[0] for feeds in calls]
        for y, feeds in zip(results, calls, strict=True):
            self.assertIs(type(y), np.ndarray)
            self.assertTrue(y.flags.writeable)
            models.assert_close(y, compute_lookup(feeds))

    def test_failed_check_raises_from_a_graph(self):
        session, feeds = gpu.create_session(LOOKUP), make_feeds()
        for _ in range(3):
            session.run(None, feeds)
        with self.assertRaisesRegex(errors.BadValue, "100"):
            session.run(None, feeds | {"ids": np.full(32, 100)})
        models.assert_close(session.run(None, feeds)[0], compute_lookup(feeds))

    def test_changing_shapes_on_the_device_compile_only_buckets(self):
        session = gpu.create_session(LOOKUP)
        for row_count in 33, 34:
            session.run(None, make_feeds(row_count))
        with models.record_compilations() as compilations:
            for row_count in range(35, 65):
                feeds = make_feeds(row_count)
                y, _ = session.run_with_ort_values(None, jax.tree.map(gpu.upload_array, feeds))
                self.assertNotEqual(y.data_ptr(), 0)
                models.assert_close(y.numpy(), compute_lookup(feeds))
        self.assertEmpty(compilations)

    def test_threads_and_sessions_share_the_staging_area_safely(self):
        sessions = [gpu.create_session(LOOKUP) for _ in range(2)]
        calls = [make_feeds(32 if i % 2 else 5000) for i in range(24)]
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda i: sessions[i % 2].run(["y"], calls[i])[0], range(24))
            for y, feeds in zip(results, calls, strict=True):
                models.assert_close(y, compute_lookup(feeds))

    def test_failed_capture_falls_back_to_executable(self):
        session = gpu.create_session(LOOKUP)
        session.run(None, make_feeds())
        failure = errors.RuntimeException("invalidated")
        with (
            mock.patch.object(graphs, "capture_graph", side_effect=failure) as capture,
            self.assertLogs("jaxort", "WARNING"),
        ):
            for feeds in (make_feeds() for _ in range(8)):
                models.assert_close(session.run(None, feeds)[0], compute_lookup(feeds))
        self.assertEqual(capture.call_count, 3)

    def test_failed_self_test_falls_back_to_pjrt(self):
        self.addCleanup(self_test.supports_graphs.cache_clear)
        self_test.supports_graphs.cache_clear()
        session, past = gpu.create_session(DECODER), gpu.upload_array(np.ones((1, 2, 33, 64), "f"))
        with (
            mock.patch.object(graphs.Graph, "launch"),  # The output keeps the previous result.
            self.assertLogs("jaxort", "WARNING") as logs,
        ):
            for length in range(34, 38):
                feeds = {"past": past, "new": np.ones((1, 2, 1, 64), "f")}
                past, total = session.run_with_ort_values(None, feeds)
                self.assertEqual(total.numpy(), 128 * length)
        self.assertRegex("".join(logs.output), "^[^\n]*CUDA graphs are off.*negation")

    def test_uncapturable_programs_accept_device_values(self):
        branch = models.parse_model(
            """(float[3, 3] x) => (y) {
                total = ReduceSum<keepdims = 0>(x)  is_positive = Greater(total, zero)
                y = If(is_positive) <
                    then_branch = a () => (p) { p = MatMul(x, x) },
                    else_branch = b () => (q) { q = Softmax(x) }>
            }""",
            zero=np.float32(0),
        )
        session = gpu.create_session(branch)
        for x in np.eye(3, dtype="f") * 2, -np.eye(3, dtype="f"), np.eye(3, dtype="f"):
            (y,) = session.run_with_ort_values(None, {"x": gpu.upload_array(x)})
            self.assertNotEqual(y.data_ptr(), 0)
            models.assert_close(y.numpy(), models.run_onnxruntime(branch, {"x": x})[0])
        widen = gpu.create_session(models.parse_model("(int4[3] x) => (y) { y = Cast<to = 1>(x) }"))
        (y,) = widen.run(None, {"x": gpu.upload_array(np.array([-8, 0, 7], ml_dtypes.int4))})
        self.assertEqual(y.tolist(), [-8, 0, 7])

    def test_device_memory_is_released_with_its_value(self):
        if not self.simulator:
            self.skipTest("Only the simulated driver counts allocations.")
        session, feeds = gpu.create_session(LOOKUP), make_feeds()
        usages = []
        for _ in range(12):
            session.run_with_ort_values(None, feeds)
            gc.collect(0)
            usages.append(self.simulator.allocated_bytes)
        self.assertEqual(usages[3], usages[-1])


class PointerTest(gpu.GpuTestCase):
    def test_repeated_pointers_are_used_in_place(self):
        session = gpu.create_session(
            models.parse_model("(float[32, 64] x) => (y) { y = MatMul(x, w) }", w=MATRIX)
        )
        x, y = gpu.upload_array(np.zeros((32, 64), "f")), gpu.upload_array(np.zeros((32, 128), "f"))
        binding = session.io_binding()
        bind_pointer(binding, "x", x)
        bind_pointer(binding, "y", y, is_output=True)
        for _ in range(8):
            x.update_inplace(rows := models.sample_array(RNG, (32, 64)))
            with record_driver_calls() as record:
                session.run_with_iobinding(binding)
            models.assert_close(y.numpy(), rows @ MATRIX)
        self.assertEqual(record.count_calls(), (1, 0, 1))

    @parameterized.parameters(0, 4, 256 * 4)
    def test_output_may_overlap_input(self, offset):
        session = gpu.create_session(
            models.parse_model("(float[64, 64] x) => (y) { y = Transpose(x) }")
        )
        expected = models.sample_array(RNG, 5000)
        memory, binding = gpu.upload_array(expected), session.io_binding()
        bind_pointer(binding, "x", memory, shape=[64, 64])
        bind_pointer(binding, "y", memory, is_output=True, shape=[64, 64], offset=offset)
        for _ in range(8):
            session.run_with_iobinding(binding)
            expected[offset // 4 :][:4096] = expected[:4096].reshape(64, 64).T.flatten()
            np.testing.assert_array_equal(memory.numpy(), expected)

    def test_shape_mismatch_writes_no_output(self):
        session, feeds = gpu.create_session(LOOKUP), make_feeds()
        y, binding = gpu.upload_array(np.zeros((32, 128), "f")), session.io_binding()
        for name, x in feeds.items():
            binding.bind_cpu_input(name, x)
        bind_pointer(binding, "y", y, is_output=True)
        binding.bind_output("total", "cpu", 0, 1, [2], (total := np.zeros(2, "f")).ctypes.data)
        with self.assertRaisesRegex(errors.InvalidArgument, "does not fit"):
            session.run_with_iobinding(binding)
        self.assertFalse(y.numpy().any() or total.any())

    def test_result_that_is_a_feed_is_a_copy(self):
        session = gpu.create_session(models.parse_model("(float[2] x) => (float[2] x) {}"))
        (y,) = session.run_with_ort_values(None, {"x": (x := gpu.upload_array(np.ones(2, "f")))})
        x.update_inplace(np.zeros(2, "f"))
        self.assertEqual(y.numpy().tolist(), [1, 1])

    def test_long_cycle_of_pointers_does_not_capture_repeatedly(self):
        self.enter_context(mock.patch.object(launcher, "_MAX_GRAPHS", 3))
        session = gpu.create_session(
            models.parse_model("(float[2048] x) => (y) { y = ReduceSum(x) }")
        )
        values = [gpu.upload_array(np.full(2048, i, "f")) for i in range(6)]
        session.run(None, {"x": np.ones(2048, "f")})
        with record_driver_calls() as record:
            for i in list(range(6)) * 12:
                self.assertEqual(session.run(None, {"x": values[i]})[0], 2048 * i)
        self.assertEqual(record.counts["cuStreamBeginCapture_v2"], 3)


class CacheTest(gpu.GpuTestCase):
    def setUp(self):
        super().setUp()
        self.session = gpu.create_session(DECODER)

    def append_row(self, past, expected):
        """Returns the new cache as an OrtValue and as an array."""
        new = models.sample_array(RNG, (1, 2, 1, 64))
        present, total = self.session.run_with_ort_values(None, {"past": past, "new": new})
        expected = np.concatenate([expected, new], 2)
        np.testing.assert_allclose(total.numpy(), expected.sum(), atol=1e-3)
        return present, expected

    def run_decode_steps(self, step_count):
        first = models.sample_array(RNG, (1, 2, 33, 64))
        history = [(gpu.upload_array(first), first)]
        for _ in range(step_count):
            history.append(self.append_row(*history[-1]))
        return history

    def test_step_appends_in_place(self):
        past, _ = self.run_decode_steps(10)[-1]
        feeds = {"past": past, "new": np.ones((1, 2, 1, 64), "f")}
        with record_driver_calls() as record:
            present, _ = self.session.run_with_ort_values(None, feeds)
        self.assertEqual(present._content.address, past._content.address)
        # One upload of `new`, and one download of `total`.
        self.assertEqual(record.count_calls(), (1, 2, 1))

    def test_held_values_never_change(self):
        history = self.run_decode_steps(40)  # This crosses a bucket boundary.
        history += [self.append_row(*history[i]) for i in (9, 9, 20, 39, 40, 40)]
        history[12][0].update_inplace(zeros := np.zeros_like(history[12][1]))
        history[12] = history[12][0], zeros
        history.append(self.append_row(*history[12]))
        for value, expected in history:
            np.testing.assert_array_equal(value.numpy(), expected)
