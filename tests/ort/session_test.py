import concurrent.futures
import gc
import weakref

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from tests import models

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
MODEL = models.parse_model(
    """(int64[batch] ids, float[?, 3] x) => (float[batch, 3] y, rows) {
        ["lookup {0}"] rows = Gather(table, ids)
        [add] y = Add(rows, x)
    }""",
    table=TABLE,
)
FEEDS = {"ids": np.array([3, 0]), "x": np.ones((2, 3), np.float32)}


class SessionTest(parameterized.TestCase):
    def test_inputs_and_outputs(self):
        session = jaxort.InferenceSession(MODEL)
        signatures = [
            (x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())
        ]
        self.assertEqual(
            signatures,
            [
                ("ids", "tensor(int64)", ["batch"]),
                ("x", "tensor(float)", [None, 3]),
                ("y", "tensor(float)", ["batch", 3]),
                ("rows", "tensor(float)", ["batch", 3]),
            ],
        )
        self.assertEqual(session.get_modelmeta().graph_name, "test")
        rows, y = session.run(["rows", "y"], FEEDS)
        np.testing.assert_array_equal([rows, y], [TABLE[[3, 0]], TABLE[[3, 0]] + 1])
        self.assertLen(session.run([], FEEDS), 2)

    def test_accepts_lists_and_strided_arrays(self):
        session, x = jaxort.InferenceSession(MODEL), TABLE[::-2]
        for feed in (x, np.asfortranarray(x), x.tolist(), np.broadcast_to(x, x.shape)):
            np.testing.assert_array_equal(
                session.run(["y"], {"ids": [0, 0], "x": feed})[0], TABLE[0] + x
            )

    @parameterized.product(size=[3, 100_000], dtype=[np.float32, jnp.bfloat16])
    def test_results_are_writable_and_unaliased(self, size, dtype):
        port = f"{'float' if dtype == np.float32 else 'bfloat16'}[N]"
        graph = f"""({port} x) => ({port} x, {port} w, a, b, c, d) {{
            a = Identity(w)  b = Identity(x)  c = Abs(x)  d = Abs(x)
        }}"""
        ones = np.ones(size, dtype)
        session = jaxort.InferenceSession(models.parse_model(graph, w=ones))
        aligned = np.asarray(jnp.ones(size, dtype))  # XLA uses this one in place.
        for names in (None, ["c", "c"], None):
            for result in session.run(names, {"x": aligned}):
                np.testing.assert_array_equal(result, ones, strict=True)
                result[...] = -1
        np.testing.assert_array_equal(aligned, ones)

    @parameterized.parameters(
        ({"x": np.ones((2, 3))}, InvalidArgument, r"'x' must be tensor\(float\).* but is float64"),
        ({"x": np.ones(3, np.float32)}, InvalidArgument, "'x'.*rank 1 instead of 2"),
        ({"x": np.ones((2, 4), np.float32)}, InvalidArgument, "'x'.*4 instead of 3 on axis 1"),
        ({"x": None}, InvalidArgument, "'x'.*NoneType"),
        ({"x": [[1], [2, 3]]}, InvalidArgument, "'x'.*list"),
        ({"ids": [0.5, 1]}, InvalidArgument, "'ids'.*that are not integers"),
        ({"z": 1}, InvalidArgument, r"takes the inputs \['ids', 'x'\], but the feed has \['z'\]"),
        ({"ids": np.array([0, 4])}, InvalidArgument, r"'lookup \{0\}' \(Gather\): index 4 .* 4$"),
        ({"x": np.ones((5, 3), np.float32)}, Fail, r"'add'.*float32\[2, 3\], float32\[5, 3\]"),
    )
    def test_session_is_usable_after_invalid_feed(self, feed_overrides, error, message):
        session = jaxort.InferenceSession(MODEL)
        with self.assertRaisesRegex(error, message):
            session.run(None, FEEDS | feed_overrides)
        self.assertEqual(session.run(None, FEEDS)[0][0, 0], 10)

    def test_missing_inputs_and_unknown_outputs(self):
        session = jaxort.InferenceSession(MODEL)
        with self.assertRaisesRegex(ValueError, r"\['x'\].*missing"):
            session.run(None, {"ids": [0]})
        with self.assertRaisesRegex(TypeError, "must map input names"):
            session.run(None, list(FEEDS.values()))
        with self.assertRaisesRegex(InvalidArgument, r"\['y', 'rows'\], but is \['z'\]"):
            session.run(["z"], FEEDS)

    def test_feed_overrides_initializer(self):
        model = models.parse_model(
            "(float[1, 4] x, float[4, 3] w) => (y) { y = MatMul(x, w) }", w=TABLE
        )
        session, feeds = jaxort.InferenceSession(model), {"x": np.float32([[0, 1, 0, 0]])}
        self.assertEqual([x.name for x in session.get_inputs()], ["x"])
        self.assertEqual([x.name for x in session.get_overridable_initializers()], ["w"])
        for extra, expected in (({}, 3), ({"w": -TABLE}, -3), ({"w": 2 * TABLE}, 6), ({}, 3)):
            self.assertEqual(session.run(None, feeds | extra)[0][0, 0], expected)

    def test_threads_compile_each_shape_once(self):
        session = jaxort.InferenceSession(MODEL)

        def run_request(index):
            row_count = (1, 2, 40)[index % 3]
            return session.run(["y"], {"ids": [1] * row_count, "x": [[index] * 3]})[0][-1, 0]

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            self.assertEqual(list(pool.map(run_request, range(60))), list(range(3, 63)))
        self.assertLen(models.get_executables(session), 3)

    def test_deleted_session_frees_weights(self):
        session = jaxort.InferenceSession(MODEL)
        session.run(None, FEEDS)
        (weight,) = map(weakref.ref, session._loaded.executor.weights.values())
        del session
        gc.collect()
        self.assertIsNone(weight())

    def test_session_options(self):
        model = models.parse_model(
            "(float[N, 4] x) => (y) { a = MatMul(x, w)  y = Relu(a) }", w=TABLE
        )
        session_options = jaxort.SessionOptions()
        session_options.graph_optimization_level = jaxort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session_options.add_free_dimension_override_by_name("N", 2)
        session = models.assert_agrees(
            model, {"x": np.ones((2, 4), np.float32)}, sess_options=session_options
        )
        self.assertEqual(models.count_device_steps(session), {"MatMul": 1, "Relu": 1})
        self.assertEqual(session.get_inputs()[0].shape, [2, 4])
        with self.assertRaises(AttributeError):
            session_options.intra_op_threads = 1

    @parameterized.parameters(
        ({"kernels": "fast"}, "'auto', 'pallas', 'xla'"), ({"precision": 32}, "'float32', ")
    )
    def test_invalid_option_lists_valid_values(self, options, message):
        with self.assertRaisesRegex(InvalidArgument, message):
            jaxort.InferenceSession(MODEL, **options)
