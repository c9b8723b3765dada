import numpy as np
from absl.testing import parameterized

from tests import models
from tests.passes.helpers import run_and_count_steps


class AttentionFusionTest(parameterized.TestCase):
    @parameterized.parameters(
        (21, -1, 3, (2, 1, 1, 7)),
        (11, 3, 3, (5, 7)),
        (11, 2, 3, (7,)),  # Softmax over two axes.
        (21, -1, 1, (7,)),  # All heads share their keys.
        (21, -1, 3, (4, 1, 1, 1, 7)),  # The bias adds an axis.
    )
    def test_scaled_biased_attention_is_fused(self, opset, axis, key_heads, bias):
        steps = run_and_count_steps(
            f"""(float[2, 3, 5, 8] q, float[2, ?, 8, 7] k, float[2, ?, 7, 4] v) => (y) {{
                a = Mul(factor, q)  b = MatMul(a, k)  c = Div(b, divisor)  d = Add(bias, c)
                p = Softmax<axis = {axis}>(d)  y = MatMul(p, v)
            }}""",
            opset, q=(2, 3, 5, 8), k=(2, key_heads, 8, 7), v=(2, key_heads, 7, 4),
            bias=bias, factor=np.float32(0.7), divisor=np.float32([3]),
        )  # fmt: skip
        self.assertEqual(steps, {"Attention": 1})

    @parameterized.parameters(((6, 5, 7),), ((5, 7),), ((2, 1, 1, 7),))
    def test_heads_merged_into_batch_use_one_kernel(self, bias):
        rng = np.random.default_rng(0)
        model = models.parse_model(
            """(float[6, 5, 8] q, float[6, 8, 7] k, float[6, 7, 4] v) => (y) {
                a = MatMul(q, k)  b = Add(a, bias)  p = Softmax(b)  y = MatMul(p, v)
            }""",
            bias=models.sample_array(rng, bias),
        )
        shapes = {"q": (6, 5, 8), "k": (6, 8, 7), "v": (6, 7, 4)}
        session = models.assert_agrees(
            model, {n: models.sample_array(rng, s) for n, s in shapes.items()}
        )
        if models.ON_CPU and len(bias) <= 3:
            self.assertEqual(models.count_kernel_calls(models.get_compiled_text(session)), 1)

    def test_two_biases_are_fused(self):
        steps = run_and_count_steps(
            """(float[2, 3, 5, 8] q, float[2, 3, 8, 7] k, float[2, 3, 7, 4] v) => (y) {
                a = MatMul(q, k)  b = Add(positions, a)  c = Add(b, mask)
                p = Softmax(c)  y = MatMul(p, v)
            }""",
            q=(2, 3, 5, 8), k=(2, 3, 8, 7), v=(2, 3, 7, 4), positions=(3, 5, 7), mask=(2, 1, 1, 7),
        )  # fmt: skip
        self.assertEqual(steps, {"Attention": 1})

    @parameterized.parameters(3, 1)
    def test_nan_guard_is_fused(self, key_heads):
        steps = run_and_count_steps(
            """(float[1, 3, 5, 8] q, float[1, ?, 8, 7] k, float[1, ?, 7, 4] v) => (y) {
                a = MatMul(q, k)  b = Add(a, mask)  p = Softmax(b)
                bad = IsNaN(p)  weights = Where(bad, zero, p)  y = MatMul(weights, v)
            }""",
            q=(1, 3, 5, 8), k=(1, key_heads, 8, 7), v=(1, key_heads, 7, 4),
            mask=np.float32([[0], [-np.inf], [0], [0], [0]]), zero=np.float32(0),
        )  # fmt: skip
        self.assertEqual(steps, {"Attention": 1})
