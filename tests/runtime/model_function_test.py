"""Tests of a model's derivatives."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models
from tests.ops import differential_test
from tests.ops.microsoft import tools_test

RNG = np.random.default_rng(0)
# A sample of each family of differentiable operators.
OPERATORS = """
    Div Pow Sqrt Atanh Where Clip Sum Min Mean Relu Gelu Elu Celu Mish PRelu SwiGLU Softmax
    LogSoftmax Pad
    MatMul Gemm Einsum GroupedMatMul Det Conv ConvTranspose DeformConv AveragePool MaxPool LpPool
    GlobalMaxPool BatchNormalization InstanceNormalization LayerNormalization GroupNormalization
    RMSNormalization LRN ReduceL2 ReduceLogSumExp ReduceMax ReduceProd CumSum LogCumSumExp Concat
    Slice Tile Gather GatherElements GatherND ScatterND ScatterElements MaxUnpool Col2Im Resize
    GridSample AffineGrid RoiAlign DFT STFT RNN GRU LSTM Attention RotaryEmbedding LinearAttention
    CausalConvWithState SoftmaxCrossEntropyLoss
"""


def assert_matches_finite_differences(function, point, step=1e-3, tolerance=2e-2):
    """Compares the JVP and the VJP in a random direction with central finite differences."""
    rng = np.random.default_rng(1)

    def sample_like(tree):
        return jax.tree.map(lambda x: models.sample_array(rng, x.shape, x.dtype), tree)

    def get_float_outputs(x):
        return [y for y in jax.tree.leaves(function(x)) if jnp.issubdtype(y.dtype, jnp.floating)]

    direction, weights = sample_like(point), sample_like(jax.eval_shape(get_float_outputs, point))
    weighted_sum = jax.jit(lambda x: sum(map(jnp.vdot, get_float_outputs(x), weights)))
    endpoint_values = [
        weighted_sum(jax.tree.map(lambda x, d, s=s: x + s * d, point, direction))
        for s in (step, -step)
    ]
    gradient = jax.grad(weighted_sum)(point)
    reverse_mode = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, direction)))
    forward_mode = jax.jvp(weighted_sum, [point], [direction])[1]
    np.testing.assert_allclose(
        [forward_mode, reverse_mode],
        (endpoint_values[0] - endpoint_values[1]) / (2 * step),
        tolerance,
    )
    assert abs(reverse_mode) > 1e-6


class DerivativesTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name) for name in OPERATORS.split())
    def test_operator_matches_finite_differences(self, name):
        schema = differential_test.list_schemas(name)[-1]
        has_doubles = "tensor(double)" in schema.inputs[name == "Where"].types
        for attempt in range(99):
            seed, dtype = (
                [zlib.crc32(name.encode()), attempt],
                np.float64 if has_doubles else np.float32,
            )
            _, feeds = differential_test.draw_model(schema, seed, 0, dtype=dtype)
            fed_indices = [
                int(key[1:]) for key, x in feeds.items() if x.dtype == dtype and x.size > 2
            ]
            model, feeds = differential_test.draw_model(
                schema, seed, 0, fed_indices[: 1 if name == "Resize" else None], dtype
            )
            if 0 + (name == "Where") in fed_indices and all(
                y.size > 0 for y in jaxort.InferenceSession(model).run(None, feeds)
            ):
                break
        loaded = jaxort.load(model, precision="float32")
        with jax.enable_x64(True):
            steps = (1e-6, 1e-4) if has_doubles and name != "Resize" else ()
            assert_matches_finite_differences(lambda x: loaded(**x), feeds, *steps)

    def test_weight_gradients_through_kernels(self):
        for model, feeds in (
            (tools_test.make_cnn_model(), tools_test.make_cnn_feeds()[1]),
            (tools_test.make_bert_model(), next(tools_test.iter_bert_feeds())),
        ):
            loaded = jaxort.load(model, precision="float32")
            params = {name: x for name, x in loaded.params.items() if x.ndim}
            assert_matches_finite_differences(
                lambda p, m=loaded, f=feeds: m.apply(m.params | p, **f), params, 2e-4, 5e-2
            )

    def test_gradients_through_control_flow(self):
        graph = """(float[4, 3] x) => (y) {
            last, rows = Scan<num_scan_inputs = 1, body = s (float[3] h, float[3] row) => (a, b) {
                z = MatMul(h, w)  a = Add(z, row)  b = Tanh(a)
            }>(start, x)
            y = Loop<body = l (int64 i, bool go, float[4, 3] v) => (on, u) {
                on = Identity(go)  peak = ReduceMax<keepdims = 0>(v)  big = Greater(peak, half)
                u = If<then_branch = t () => (p) { p = Mul(v, last) },
                       else_branch = e () => (q) { q = Exp(v) }>(big)
            }>(three, "", rows)
        }"""
        tensors = tools_test.sample_weights(w=(3, 3), start=(3,), x=(4, 3))
        x = tensors.pop("x")
        model = jaxort.load(
            models.parse_model(graph, three=3, half=np.float32(0.5), **tensors), precision="float32"
        )
        assert_matches_finite_differences(lambda pair: model.apply(*pair), (model.params, x))

    def test_gradients_through_packed_weights(self):
        inputs = [
            models.sample_array(RNG, (3, 32)),
            models.sample_array(RNG, (5, 1, 16), np.uint8),
            models.sample_array(RNG, (5, 1)),
        ]
        model, feeds = models.make_node_model(
            "MatMulNBits", inputs, fed=[0], domain="com.microsoft", K=32, N=5, block_size=32
        )
        loaded = jaxort.load(model, precision="float32")
        assert_matches_finite_differences(
            lambda pair: loaded.apply(*pair), (loaded.params, feeds["x0"])
        )

    @parameterized.parameters("int8", "uint8", "float8_e4m3fn")
    def test_straight_through_quantization(self, dtype):
        """The gradient ignores rounding, and is zero where a value saturates."""
        graph = """(float[1, 2, 3, 3] x) => (y) {
            xq = QuantizeLinear(x, scale, zero)  xf = DequantizeLinear(xq, scale, zero)
            wq = QuantizeLinear(w, scale, zero)  wf = DequantizeLinear(wq, scale, zero)
            a = Conv(xf, wf)  aq = QuantizeLinear(a, wide, zero)
            y = DequantizeLinear(aq, wide, zero)
        }"""
        x, w = (
            RNG.integers(-4, 5, shape).astype("f") / 4 for shape in ((1, 2, 3, 3), (4, 2, 2, 2))
        )
        x[0, 0, 0, 0], zero = 999, np.array(128 * (dtype == "uint8"), dtype)
        proto = models.parse_model(
            graph, w=w, scale=np.float32(0.25), wide=np.float32(1), zero=zero
        )
        model, max_value = (
            jaxort.load(proto, precision="float32"),
            112 if "float" in dtype else 127 / 4,
        )

        def compute_unrounded(params, x):
            return jax.lax.conv(
                x.clip(max=max_value), params["w"], (1, 1), "VALID", precision="highest"
            )

        actual, expected = (
            jax.grad(lambda *xs, f=f: f(*xs).sum(), (0, 1))(model.params, x)
            for f in (model.apply, compute_unrounded)
        )
        jax.tree.map(models.assert_close, actual, expected)
        models.assert_close(jax.jit(jax.grad(lambda x: model(x).sum()))(x), expected[1])
        models.assert_close(jax.jvp(model, [x], [x])[0], model(x))

    def test_straight_through_dynamic_quantization(self):
        w, x = RNG.integers(0, 256, (6, 2), np.uint8), models.sample_array(RNG, (3, 6))
        inputs = [x, w, np.float32(0.5), np.uint8(7)]
        model = jaxort.load(
            models.make_node_model(
                "DynamicQuantizeMatMul", inputs, fed=[0], domain="com.microsoft"
            )[0],
            precision="float32",
        )
        gradient = jax.grad(lambda x: model(x).sum())(x)
        models.assert_close(gradient, np.tile((w - np.float32(7)).sum(1) / 2, (3, 1)))
