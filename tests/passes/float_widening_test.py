import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models


class FloatWideningTest(parameterized.TestCase):
    def run_graph(self, graph, feeds, **weights):
        session = models.create_session(models.parse_model(graph, **weights))
        return session.run(None, feeds), session

    @parameterized.parameters(("float16", np.float16), ("bfloat16", jnp.bfloat16))
    def test_16_bit_model_uses_float32_kernels(self, name, dtype):
        rng = np.random.default_rng(0)
        x, w = (models.sample_array(rng, shape, dtype) for shape in ((5, 40), (40, 40)))
        (y,), session = self.run_graph(
            f"""({name}[5, 40] x) => (y) {{
                a = MatMul(x, w)  b = Tanh(a)  c = Transpose(b)  d = Transpose(c)  y = MatMul(d, w)
            }}""",
            {"x": x},
            w=w,
        )
        float64_weights = w.astype(np.float64)
        expected = np.tanh(x.astype(np.float64) @ float64_weights) @ float64_weights
        self.assertEqual(y.dtype, dtype)
        if models.ON_CPU:  # Only the result is rounded.
            np.testing.assert_allclose(y.astype(float), expected, jnp.finfo(dtype).eps, 1e-4)
            self.assertEqual(models.count_device_steps(session)["MatMul"], 2)
            self.assertGreaterEqual(models.count_kernel_calls(models.get_compiled_text(session)), 2)

    def test_all_consumers_read_same_rounding(self):
        """The MatMul's result is slightly below 3, and rounds to 3 in float16."""
        (fraction, above_minimum), _ = self.run_graph(
            """(float16[1, 2] x) => (y, z) {
                a = MatMul(x, w)  whole = Floor(a)  y = Sub(a, whole)
                b = MatMul(x, w)  minimum = ReduceMin(b)  z = Sub(b, minimum)
            }""",
            {"x": np.float16([[3, -1e-4]])},
            w=np.ones((2, 1), np.float16),
        )
        self.assertEqual((fraction.item(), above_minimum.item()), (0, 0))

    def test_explicit_cast_still_rounds(self):
        (y,), _ = self.run_graph(
            "(float[1, 1] x) => (y) { a = Cast<to = 10>(x)  b = MatMul(a, w)  y = Sub(b, w) }",
            {"x": np.float32([[1.0003]])},
            w=np.ones((1, 1), np.float16),
        )
        self.assertEqual(y.item(), 0)

    def test_gradient_has_weight_dtype(self):
        w = np.ones((3, 2), np.float16)
        model = jaxort.load(
            models.parse_model("(float16[4, 3] x) => (y) { y = MatMul(x, w) }", w=w)
        )
        x = np.arange(12, dtype=np.float16).reshape(4, 3)
        gradient = jax.grad(lambda p: model.apply(p, x).sum())(model.params)["w"]
        np.testing.assert_array_equal(gradient, x.sum(0)[:, None] * w, strict=True)
