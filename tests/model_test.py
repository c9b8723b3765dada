import copy
import functools
import pathlib
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from absl.testing import parameterized
from jax.experimental import checkify

import jaxort
from jaxort.graph import serialization
from tests import models

RNG = np.random.default_rng(0)
W, V = models.sample_array(RNG, (6, 2, 3)), models.sample_array(RNG, (18, 4))
NETWORK = models.parse_model(
    """(float[N, 2, 5] x) => (y) {
        a = Conv(x, w)  b = Tanh(a)  s = Shape<end = 1>(x)  t = Concat<axis = 0>(s, rest)
        c = Reshape(b, t)  y = MatMul(c, v)
    }""",
    w=W,
    v=V,
    rest=np.array([-1]),
)
X = models.sample_array(RNG, (3, 2, 5))
LOOKUP = models.parse_model(
    "(int64[N] ids) => (y, n) { [lookup] y = Gather(v, ids)  n = Size(ids) }", v=V
)
assert_close = functools.partial(models.assert_close, tolerance=models.DEFAULT_PRECISION_TOLERANCE)


def compute_reference(params, x):
    return jnp.tanh(jax.lax.conv(x, params["w"], (1,), "VALID")).reshape(len(x), -1) @ params["v"]


def call_exported(function, *arguments):
    return jax.export.export(jax.jit(function))(*arguments).call(*arguments)


class ModelTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("eager", lambda model: model(X)),
        ("by_name", lambda model: model(x=jnp.asarray(X))),
        ("jit", lambda model: jax.jit(model)(X)),
        ("as_argument", lambda model: jax.jit(lambda m, x: m(x))(model, X)),
        ("constant_input", lambda model: jax.jit(lambda: model(X))()),
        ("apply", lambda model: model.apply(model.params, X)),
        ("vmap", lambda model: jax.vmap(model)(X[:, None])[:, 0]),
    )
    def test_calling_conventions(self, call):
        for x64 in (False, True):
            with jax.enable_x64(x64):
                y = call(jaxort.load(NETWORK))
            self.assertIsInstance(y, jax.Array)
            assert_close(y, models.run_onnxruntime(NETWORK, {"x": X})[0])

    def test_gradients(self):
        model = jaxort.load(NETWORK)
        self.assertCountEqual(model.params, ["w", "v"])
        params = jax.tree.map(lambda x: 0.5 * x, model.params)
        actual, expected = (
            jax.grad(lambda p, x, f=f: (f(p, x) ** 2).sum(), (0, 1))(params, X)
            for f in (model.apply, compute_reference)
        )
        jax.tree.map(assert_close, actual, expected)

    @parameterized.named_parameters(
        ("scan", lambda model: jax.lax.map(model, X[:, None])[:, 0]),
        ("jvp", lambda model: jax.jvp(model, [X], [X])[0]),
        ("remat", lambda model: jax.vjp(jax.checkpoint(model), X)[0]),
        (
            "export",
            lambda model: call_exported(lambda params, x: model.apply(params, x), model.params, X),
        ),
        ("export_with_weights", lambda model: call_exported(model, X)),
    )
    def test_jax_transformations(self, call):
        for x64 in (False, True):
            with jax.enable_x64(x64):
                assert_close(
                    call(jaxort.load(NETWORK)), models.run_onnxruntime(NETWORK, {"x": X})[0]
                )

    def test_outputs_selects_intermediates(self):
        b, x = jax.jit(jaxort.load(NETWORK, outputs=["b", "x"]))(X)
        assert_close(b, jnp.tanh(jax.lax.conv(X, W, (1,), "VALID")))
        assert_close(x, X)
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'bb'.*Did you mean 'b'"):
            jaxort.load(NETWORK, outputs=["bb"])

    def test_random_operators_take_a_key(self):
        model = jaxort.load(
            models.parse_model(
                "(float[9] x) => (a, b) { a = RandomNormalLike(x)  b = RandomNormalLike(x) }"
            )
        )
        draw, x = jax.jit(lambda key: model(x, key=key)), np.zeros(9, np.float32)
        (a, b), (again, _), (other, _) = (draw(jax.random.key(n)) for n in (0, 0, 1))
        np.testing.assert_array_equal(a, again)
        assert_close(model(x, key=jax.random.key(0))[0], a)
        self.assertFalse(np.any(a == b) or np.any(a == other))
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "key=jax.random.key"):
            jax.jit(model)(x)

    def test_input_named_key(self):
        model = jaxort.load(models.parse_model("(float[1] key) => (y) { y = Neg(key) }"))
        self.assertEqual(model(key=np.float32([2])), -2)

    def test_sequences_can_be_traced(self):
        graph = """(float[3, 2] x) => (y) {
            parts = SplitToSequence<keepdims = 0>(x)  last = SequenceAt(parts, minus_one)
            more = SequenceInsert(parts, last)  y = ConcatFromSequence<axis = 0>(more)
        }"""
        model = jaxort.load(models.parse_model(graph, minus_one=-1))
        gradient = jax.jit(jax.grad(lambda x: model(x).sum()))(np.ones((3, 2), np.float32))
        self.assertEqual(gradient[:, 0].tolist(), [1, 1, 2])

    @parameterized.parameters("Cast<to = 8>(x)", "NonZero(x)", "Unique(x)")
    def test_untraceable_node_raises_with_name(self, node):
        model = jaxort.load(
            models.parse_model(f"(float[3] x) => (y) {{ [untraceable] y = {node} }}")
        )
        with self.assertRaisesRegex(jaxort.errors.NotImplemented, "'untraceable'.*outside jax.jit"):
            jax.jit(model)(np.ones(3, np.float32))

    def test_checkify_names_the_node(self):
        model, ids = jaxort.load(LOOKUP), np.array([[1, 2], [3, 99]])
        for function, valid_ids, invalid_ids in (model, *ids), (jax.vmap(model), ids[:1], ids):
            checked = jax.jit(checkify.checkify(function))
            self.assertIsNone(checked(valid_ids)[0].get())
            self.assertRegex(
                checked(invalid_ids)[0].get(), "'lookup'.*index 99 is out of range .* 18"
            )
        self.assertEmpty(jax.make_jaxpr(model)(ids[0]).effects)

    def test_out_of_range_scatter_returns_nan(self):
        graph = "(int64[1] i) => (y) { y = ScatterElements(data, i, one) }"
        scatter = jax.jit(
            jaxort.load(models.parse_model(graph, data=np.zeros(2, "f"), one=np.ones(1, "f")))
        )
        np.testing.assert_array_equal(
            [scatter(np.array([i])) for i in (-1, 2)], [[0, 1], [np.nan] * 2]
        )

    def test_saved_weights_run_in_onnxruntime(self):
        graph = """(float[N, 4] x, bool c) => (y) {
            a = MatMul(x, w)
            y = If<then_branch = t () => (p) <float[1] w2 = {2}> { p = Mul(a, w2) },
                   else_branch = e () => (q) <float[1] w2 = {3}> { q = Add(a, w2) }>(c)
        }"""
        path = pathlib.Path(self.create_tempdir().full_path, "model.onnx")
        onnx.save(
            models.parse_model(graph, w=V[:4]), path, save_as_external_data=True, size_threshold=0
        )
        model = jaxort.load(path)
        params = {name: x * (2 + i) for i, (name, x) in enumerate(model.params.items())}
        self.assertLen(params, 3)
        model.save(path, params)
        for c in map(np.array, (True, False)):
            (expected,) = models.run_onnxruntime(onnx.load(path), {"x": V, "c": c})
            assert_close(model.apply(params, V, c), expected)
        np.testing.assert_array_equal(model.params["w"], V[:4])

    def test_save_keeps_weights_that_params_lacks(self):
        path, model = self.create_tempfile().full_path, jaxort.load(NETWORK)
        model.save(path, {"v": 2 * V})
        jax.tree.map(np.testing.assert_array_equal, jaxort.load(path).params, {"w": W, "v": 2 * V})
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, r"adds \['u'\]"):
            model.save(path, {"u": V})
        with self.assertRaisesRegex(ValueError, "no longer be the file's"):
            jax.tree.map(jnp.zeros_like, model).save(path, {"v": V})

    @parameterized.parameters(
        ("y = RotaryEmbedding<num_heads = 1>(q, cos, sin, p)", {"w"}),
        ("y = com.microsoft.RotaryEmbedding(q, p, cos, sin)", {"w"}),
        (
            """y, k, v = com.microsoft.GroupQueryAttention
                <num_heads = 1, kv_num_heads = 1, do_rotary = 1>(q, q, q, , , n, t, cos, sin)""",
            {"w"},
        ),
        (
            "r = com.microsoft.RotaryEmbedding(q, p, cos, sin)  m = ReduceMax(sin)  y = Mul(r, m)",
            {"w", "sin"},
        ),
    )
    def test_params_excludes_rotary_tables(self, rotation, expected_names):
        x, w, cos, sin = (
            models.sample_array(RNG, shape) for shape in [(1, 3, 16), (16,), (5, 8), (5, 8)]
        )
        indices = {"p": np.array([[0, 1, 2]]), "n": np.int32([2]), "t": np.array(3, np.int32)}
        graph = f"(float[1, 3, 16] x) => (y) {{ q = Mul(x, w)  {rotation} }}"
        model = jaxort.load(models.parse_model(graph, opset=23, w=w, cos=cos, sin=sin, **indices))
        self.assertEqual(model.params.keys(), expected_names)
        assert_close(jax.jit(model.apply)(model.params, x), model(x))
        gradients = jax.grad(lambda params: model.apply(params, x).sum())(model.params)
        self.assertTrue(gradients["w"].any())

        params, path = model.params | {"cos": 2 * cos}, self.create_tempfile().full_path
        model.save(path, params)
        (expected,) = models.run_onnxruntime(onnx.load(path), {"x": x})
        assert_close(model.apply(params, x), expected)
        self.assertFalse(np.allclose(model(x), expected))

    def test_model_runs_after_files_are_deleted(self):
        path = pathlib.Path(self.create_tempdir().full_path, "model.onnx")
        onnx.save(copy.deepcopy(NETWORK), path, save_as_external_data=True, size_threshold=0)
        model = jaxort.load(path)
        shutil.rmtree(path.parent)
        for y in model(X), model.apply(model.params, X):
            assert_close(y, models.run_onnxruntime(NETWORK, {"x": X})[0])

    def test_saving_replaces_its_own_data_file_and_keeps_permissions(self):
        self.enter_context(mock.patch.object(serialization, "_MAX_EMBEDDED_WEIGHT_BYTES", 0))
        path = pathlib.Path(self.create_tempdir().full_path, "model[1].onnx")
        path.touch(0o600)
        (unrelated := path.with_name(f"{path.name}.0123abcd.data")).touch()
        model = jaxort.load(
            models.parse_model("(float[600] x) => (y) { y = Mul(x, w) }", w=np.ones(600, "f"))
        )
        for factor in 1, 2, 3:
            model.save(path, {"w": model.params["w"] * factor})
        modes = [each.stat().st_mode & 0o777 for each in path.parent.iterdir() if each != unrelated]
        self.assertEqual((modes, unrelated.exists()), ([0o600] * 2, True))
        self.assertEqual(jaxort.load(path).params["w"][0], 3)

    def test_failed_save_preserves_file(self):
        path, model = (
            pathlib.Path(self.create_tempdir().full_path, "model.onnx"),
            jaxort.load(NETWORK),
        )
        path.write_bytes(b"earlier")
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'w' must have shape"):
            model.save(path, {"w": V, "v": V})
        disk_full = mock.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
        with disk_full, self.assertRaisesRegex(jaxort.errors.Fail, "No space"):
            model.save(path, model.params)
        self.assertEqual([each.read_bytes() for each in path.parent.iterdir()], [b"earlier"])

    def test_save_preserves_float64_in_32_bit_mode(self):
        w, path = np.float64([0.1, 0.2]), self.create_tempfile().full_path
        model = jaxort.load(models.parse_model("(double[2] x) => (y) { y = Mul(x, w) }", w=w))
        model.save(path, {"w": model.params["w"].at[1].set(5)})
        self.assertEqual(
            onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]).tolist(), [0.1, 5]
        )

    def test_weights_are_jit_arguments(self):
        model = jaxort.load(NETWORK)
        lowered = jax.jit(lambda m, x: m(x)).lower(model, X)
        self.assertLen(jax.tree.leaves(lowered.args_info), 3)
        self.assertEqual(models.count_kernel_calls(lowered.as_text()), 2 * models.ON_CPU)
        zeroed = jax.tree.map(jnp.zeros_like, model)
        self.assertFalse(zeroed(X).any())
        with self.assertRaisesRegex(ValueError, "no longer be the file's"):
            _ = zeroed.params

    def test_integer_dtypes_follow_x64_mode(self):
        model = jaxort.load(LOOKUP)
        for x64, dtype in ((False, np.int32), (True, np.int64)):
            with jax.enable_x64(x64):
                for function in (model, jax.jit(model)):
                    y, n = function(np.array([2, -1]))
                    np.testing.assert_array_equal(y, V[[2, -1]])
                    self.assertEqual((n, n.dtype), (2, dtype))

    def test_direct_call_computes_in_64_bits(self):
        graph = "(int64[2] x) => (y) { p = Mul(x, factor)  y = Mod(p, modulus) }"
        model = jaxort.load(
            models.parse_model(graph, factor=np.int64(1000003), modulus=np.int64(50021))
        )
        for x in np.array([30000, 50000]), jnp.array([30000, 50000]):
            self.assertEqual(model(x).tolist(), [n * 1000003 % 50021 for n in (30000, 50000)])

    @parameterized.parameters((1, 2**40), (200, 2**40), (1, 2**63 - 9))
    def test_value_beyond_32_bits_raises_instead_of_wrapping(self, size, value):
        graph = "(int64[1] x) => (y) { y = Add(x, c) }"
        model, x = jaxort.load(models.parse_model(graph, c=np.full(size, value))), np.array([1])
        for function in model, jax.jit(model), lambda x: jax.jit(lambda m, x: m(x))(model, x):
            with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "beyond int32.*enable_x64"):
                function(x)
        with jax.enable_x64(True):
            self.assertEqual(model(x)[0], value + 1)

    def test_out_of_range_index_raises_or_returns_nan_under_jit(self):
        model = jaxort.load(LOOKUP)
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'lookup'.*out of range"):
            model(np.array([18]))
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'ids'.*jax.enable_x64"):
            model.apply(model.params, np.array([2**32]))
        self.assertTrue(np.isnan(jax.jit(model)(np.array([18]))[0]).all())
        self.assertEmpty(jax.make_jaxpr(model)(np.array([0])).effects)

    def test_traced_shape_raises_with_hint(self):
        model = jaxort.load(
            models.parse_model("(float[6] x, int64[2] s) => (y) { [r] y = Reshape(x, s) }")
        )
        x, shape = np.ones(6, np.float32), np.array([2, 3])
        self.assertEqual(jax.jit(lambda x: model(x, shape))(x).shape, (2, 3))
        with self.assertRaisesRegex(jaxort.errors.NotImplemented, "'r'.*decides a shape.*NumPy"):
            jax.jit(model)(x, shape)

    @parameterized.parameters(
        (lambda model: model(), r"takes the inputs \['x'\]"),
        (lambda model: model(X, x=X), r"takes the inputs \['x'\]"),
        (lambda model: model(X.astype(np.int32)), "'x' must be tensor"),
        (lambda model: model.apply({"w": W}, X), r"lacks \['v'\]"),
        (lambda model: model.apply({"w": W, "v": V.T}, X), r"'v' must have shape \[18, 4\]"),
    )
    def test_invalid_arguments_raise(self, call, message):
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, message):
            call(jaxort.load(NETWORK))
