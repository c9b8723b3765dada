"""Tests the remainder of onnxruntime's API, against onnxruntime itself where possible."""

import json
import pathlib
import queue
import tempfile
from unittest import mock

import jax
import numpy as np
import onnx
import onnxruntime
from absl.testing import parameterized

import jaxort
from jaxort import errors
from jaxort.graph import serialization
from jaxort.ops import rng
from tests import models

X = np.ones((2, 600), np.float32)
W = np.eye(600, dtype=np.float32)


def create_model():
    proto = models.parse_model(
        """(float[N, 600] x) => (y) {
            [dense] a = MatMul(x, w)  [act] b = Relu(a)  [size] n = Shape(b)
            [soft] c = Softmax(b)  [text] d = Cast<to = 8>(c)  y = Reshape(d, n)
        }""",
        w=W,
    )
    proto.graph.node[3].name = '/layer.0/so"ft é'
    return proto


def create_session_options(**fields):
    session_options = jaxort.SessionOptions()
    for name, value in fields.items():
        setattr(session_options, name, value)
    return session_options


class ApiTest(parameterized.TestCase):
    def setUp(self):
        self.directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    @parameterized.parameters("SessionOptions", "RunOptions")
    def test_option_defaults_match_onnxruntime(self, name):
        actual, expected = getattr(jaxort, name)(), getattr(onnxruntime, name)()
        fields = [n for n, member in vars(type(expected)).items() if isinstance(member, property)]
        self.assertNotEmpty(fields)
        for field in fields:
            value = getattr(expected, field)
            self.assertEqual(getattr(actual, field), getattr(value, "value", value), field)

    def test_subclass_private_fields_match_onnxruntime(self):
        class Session(jaxort.InferenceSession):
            def __init__(self, path):
                super().__init__(path, providers=["CPUExecutionProvider"], enable_fallback=0)

        onnx.save(create_model(), path := self.directory / "model.onnx")
        actual, expected = Session(path), onnxruntime.InferenceSession(path)
        for field in ("_model_path", "_model_bytes", "_providers", "_provider_options"):
            self.assertEqual(getattr(actual, field), getattr(expected, field))

    def test_unknown_keyword_warns(self):
        with self.assertWarnsRegex(UserWarning, "'provider'"):
            jaxort.InferenceSession(create_model(), provider="CPUExecutionProvider")

    def test_run_async(self):
        session, callback_calls = jaxort.InferenceSession(create_model()), queue.Queue()
        for feed in (X, X[0]):
            session.run_async(None, {"x": feed}, lambda *args: callback_calls.put(args), feed.ndim)
        by_rank = {
            rank: rest
            for (*rest, rank) in [
                (y, e, r) for y, r, e in (callback_calls.get(timeout=60) for _ in range(2))
            ]
        }
        self.assertEqual((by_rank[2][0][0].shape, by_rank[2][1]), (X.shape, ""))
        self.assertEqual(by_rank[1][0], [])
        self.assertIn("rank 1 instead of 2", by_rank[1][1])

    def test_profile_records_each_node_in_each_run(self):
        session_options = create_session_options(
            enable_profiling=True, profile_file_prefix=str(self.directory / "p")
        )
        session = jaxort.InferenceSession(create_model(), session_options)
        for x in (X, X[:1], X):
            session.run(None, {"x": x})
        events = json.loads(pathlib.Path(session.end_profiling()).read_text())
        runs = [event for event in events if event["name"] == "model_run"]
        self.assertLen(runs, 3)
        for run in runs:
            node_events = [
                e for e in events if e["cat"] == "Node" and 0 <= e["ts"] - run["ts"] < run["dur"]
            ]
            op_types = {
                tuple(e["args"]["nodes"]): e["args"]["op_name"] for e in node_events if e["dur"] > 0
            }
            expected = {
                ("dense", "act"): "MatMul",
                ('/layer.0/so"ft é',): "Softmax",
                ("text",): "Cast",
            }
            self.assertContainsSubset(expected.items(), op_types.items())
        self.assertEqual(session.end_profiling(), "")

    @parameterized.parameters(2**30, 0)
    def test_saved_model_is_standard_onnx_with_placement_metadata(self, max_inline_bytes):
        self.enter_context(
            mock.patch.object(serialization, "_MAX_EMBEDDED_WEIGHT_BYTES", max_inline_bytes)
        )
        path = self.directory / "model.onnx"
        onnx.save(create_model(), path, save_as_external_data=True)
        session = jaxort.InferenceSession(
            path, create_session_options(optimized_model_filepath=str(path))
        )
        (baseline_output,) = onnxruntime.InferenceSession(path).run(None, {"x": X})
        models.assert_close(
            baseline_output.astype(float), session.run(None, {"x": X})[0].astype(float)
        )
        saved = {
            node.name: tuple(p.value for p in node.metadata_props)
            for node in onnx.load(path).graph.node
        }
        self.assertEqual(saved, session.placement())
        self.assertLen(list(self.directory.glob("model.onnx*")), 1 + (not max_inline_bytes))

    def test_optimized_model_has_constants_and_batch_norms_folded(self):
        rng, path = np.random.default_rng(0), self.directory / "model.onnx"
        graph = """(float[1, 4, 8, 8] x) => (y, z) {
            two = Constant<value_float = 2.0>()  doubled = Mul(w, two)  same = Identity(x)
            a = Conv(same, doubled)  y = BatchNormalization(a, scale, bias, mean, variance)
            v = DequantizeLinear(codes, two)  b = Conv(x, v, bias)
            c = BatchNormalization(b, scale, bias, mean, variance)  z = Add(b, c)
        }"""
        vectors = {name: rng.random(4, "f") for name in ("scale", "bias", "mean", "variance")}
        w, codes = (models.sample_array(rng, (4, 4, 1, 1), dtype) for dtype in ("f", "i1"))
        original = models.parse_model(graph, w=w, codes=codes, **vectors)
        jaxort.InferenceSession(
            original, create_session_options(optimized_model_filepath=str(path))
        )
        saved, feeds = onnx.load(path), {"x": models.sample_array(rng, (1, 4, 8, 8))}
        self.assertEqual(
            [node.op_type for node in saved.graph.node],
            ["Conv", "DequantizeLinear", "Conv", "BatchNormalization", "Add"],
        )
        self.assertEqual([y.name for y in saved.graph.output], ["y", "z"])
        for actual, expected in zip(
            *(models.run_onnxruntime(m, feeds) for m in (saved, original)), strict=True
        ):
            models.assert_close(actual, expected)

    def test_lenient_calls_work_as_in_onnxruntime(self):
        content, cpu = create_model().SerializeToString(), "CPUExecutionProvider"
        session_options, value = (
            create_session_options(),
            jaxort.OrtValue.from_dlpack(X.__dlpack__()),
        )
        session_options.add_initializer("decoder.weight", value)
        for arguments in (
            (None, cpu),
            (None, [cpu], []),
            (session_options, [(cpu, {"device_id": 1})]),
        ):
            session = jaxort.InferenceSession(content, *arguments)
            self.assertEqual(session.get_providers(), [cpu])
        self.assertEqual(session.run(None, {"x": value, "absent": None})[0].shape, X.shape)

    def test_binding_exposes_pointer_outputs_before_run_and_raises_runtime_error(self):
        session = jaxort.InferenceSession(models.parse_model("(float[2] x) => (y) { y = Neg(x) }"))
        binding = session.io_binding()
        binding.bind_output("y", "cpu", 0, np.float32, [2], (y := np.zeros(2, "f")).ctypes.data)
        self.assertEqual(binding.get_outputs()[0].data_ptr(), y.ctypes.data)
        binding.bind_cpu_input("x", X)
        self.assertRaises(RuntimeError, session.run_with_iobinding, binding)

    def test_disable_cpu_ep_fallback_raises_on_cpu(self):
        session_options = create_session_options()
        session_options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        with self.assertRaisesRegex(errors.Fail, "disable_cpu_ep_fallback"):
            jaxort.InferenceSession(create_model(), session_options, ["CPUExecutionProvider"])

    @parameterized.named_parameters(
        ("mesh", lambda: jax.set_mesh(jax.make_mesh((1,), ("data",)))),
        ("rank_promotion", lambda: jax.numpy_rank_promotion("raise")),
        ("dtype_promotion", lambda: jax.numpy_dtype_promotion("strict")),
        ("debug_nans", lambda: jax.debug_nans(True)),
        ("disable_jit", jax.disable_jit),
        ("transfer_guard", lambda: jax.transfer_guard("disallow")),
    )
    def test_session_is_independent_of_the_callers_jax_configuration(self, create_context):
        graph = "(float[N, 600] x) => (y) { a = MatMul(x, w)  b = Add(a, bias)  y = Div(b, x) }"
        with create_context(), models.use_poisoned_padding():
            session = models.create_session(models.parse_model(graph, w=W, bias=X[0]))
            for row_count in 3, 5:
                (y,) = session.run(None, {"x": np.ones((row_count, 600), "f")})
                self.assertEqual(set(y.flat), {2})

    def test_session_runs_while_the_caller_traces(self):
        session = jaxort.InferenceSession(
            models.parse_model("(float[N, 600] x) => (y) { y = Neg(x) }")
        )
        self.assertEqual(jax.jit(lambda a: a + session.run(None, {"x": X})[0].sum())(0), -1200)

    def test_profile_is_written_when_session_is_collected(self):
        session_options = create_session_options(
            enable_profiling=True, profile_file_prefix=str(self.directory / "p")
        )
        jaxort.InferenceSession(create_model(), session_options).run(None, {"x": X})
        self.assertLen(list(self.directory.glob("p_*.json")), 1)

    def test_object_unicode_and_bytes_arrays_convert_to_strings(self):
        proto = models.parse_model("(string[N] x) => (y) { y = Identity(x) }")
        for x in np.array(["é", np.nan], object), np.array(["a"]):
            models.assert_agrees(proto, {"x": x})
        self.assertEqual(jaxort.InferenceSession(proto).run(None, {"x": np.array([b"a"])}), ["a"])

    def test_saved_model_preserves_map_types(self):
        graph = """(float[N, 2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(x)
        }"""
        path = str(self.directory / "model.onnx")
        jaxort.InferenceSession(
            models.parse_model(graph), create_session_options(optimized_model_filepath=path)
        )
        self.assertEqual(
            onnxruntime.InferenceSession(path).run(None, {"x": X[:1, :2]}), [[{4: 1, 5: 1}]]
        )

    def test_unwritable_optimized_model_path_raises(self):
        with self.assertRaisesRegex(errors.Fail, "Cannot write"):
            jaxort.InferenceSession(
                create_model(),
                create_session_options(optimized_model_filepath=str(self.directory / "a/b")),
            )

    @parameterized.parameters("directory", "files", "values")
    def test_bytes_with_external_data(self, source):
        proto = models.parse_model("(float[N, 600] x) => (y) { y = MatMul(x, w) }", w=3 * W)
        onnx.save(
            proto,
            path := self.directory / "model.onnx",
            save_as_external_data=True,
            location="w.bin",
        )
        session_options = jaxort.SessionOptions()
        if source == "directory":
            key = "session.model_external_initializers_file_folder_path"
            session_options.add_session_config_entry(key, str(self.directory))
        elif source == "files":
            content = (self.directory / "w.bin").read_bytes()
            session_options.add_external_initializers_from_files_in_memory(
                ["w.bin"], [content], [len(content)]
            )
        else:
            session_options.add_external_initializers(
                ["w"], [jaxort.OrtValue.ortvalue_from_numpy(3 * W)]
            )
        models.assert_close(
            jaxort.InferenceSession(path.read_bytes(), session_options).run(None, {"x": X})[0],
            3 * X,
            1e-3,
        )

    def test_free_dimension_override_by_denotation(self):
        proto, session_options = create_model(), jaxort.SessionOptions()
        proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
        session_options.add_free_dimension_override_by_denotation("DATA_BATCH", 4)
        self.assertEqual(
            jaxort.InferenceSession(proto, session_options).get_inputs()[0].shape, [4, 600]
        )

    def test_set_seed(self):
        self.enter_context(mock.patch.object(rng, "_global_seed", None))
        samples = []
        for seed in (1, 1, 2):
            jaxort.set_seed(seed)
            samples.append(models.run_node("RandomUniform", [], shape=[3]).tolist())
        self.assertEqual([samples[0] == sample for sample in samples], [True, True, False])
