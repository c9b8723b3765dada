import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models
from tests.passes.helpers import run_and_count_steps


class EpilogueFusionTest(parameterized.TestCase):
    def test_bias_gelu_and_residual_are_fused_into_matmul(self):
        steps = run_and_count_steps(
            """(float[N, 8] x, float[N, 20] skip) => (y) {
                half = Constant<value_float = 0.5>()
                a = MatMul(x, w)  b = Add(bias, a)  c = Div(b, root)  d = Erf(c)
                e = Mul(b, d)  f = Mul(e, half)  y = Sum(f, skip, b)
            }""",
            x=(7, 8), skip=(7, 20), w=(8, 20), bias=(20,), root=np.float32(2**0.5),
        )  # fmt: skip
        self.assertEqual(steps, {"MatMul": 1})

    def test_external_consumer_ends_epilogue(self):
        steps = run_and_count_steps(
            """(float[N, 8] x) => (b, y, z) {
                a = MatMul(x, w)  b = Relu(a)  y = Neg(b)
                c = MatMul(x, w)  d = Softmax(c)  z = Add(c, d)
            }""",
            x=(3, 8), w=(8, 8),
        )  # fmt: skip
        self.assertEqual(steps, {"MatMul": 2, "Neg": 1, "Softmax": 1, "Add": 1})

    def test_identity_does_not_end_epilogue(self):
        graph = "(float[N, 8] x) => (y) { a = MatMul(x, w)  b = Identity(a)  y = Relu(b) }"
        self.assertEqual(run_and_count_steps(graph, x=(3, 8), w=(8, 8)), {"MatMul": 1})

    @parameterized.parameters(("a = Atan(x)", 1), ("t = Transpose(x)  a = Atan(t)", 0))
    def test_isolated_chain_becomes_kernel(self, first_nodes, expected_kernel_count):
        model = models.parse_model(
            f"(float[90, 90] x) => (y) {{ {first_nodes}  b = Neg(a)  y = Mul(a, b) }}"
        )
        feeds = {"x": models.sample_array(np.random.default_rng(0), (90, 90))}
        text = models.get_compiled_text(models.assert_agrees(model, feeds))
        self.assertEqual(models.count_kernel_calls(text), expected_kernel_count * models.ON_CPU)

    def test_chain_with_transposed_weights_is_one_kernel(self):
        graph = "(float[90, 90] x) => (y) { t = Transpose(w)  a = Neg(x)  y = Mul(a, t) }"
        self.assertEqual(run_and_count_steps(graph, x=(90, 90), w=(90, 90)), {"Neg": 1})

    def test_chain_that_reads_source_twice_is_one_kernel(self):
        graph = "(float[90, 90] x) => (y) { a = Neg(x)  b = Tanh(x)  y = Mul(a, b) }"
        self.assertEqual(run_and_count_steps(graph, x=(90, 90)), {"Neg": 1})

    @parameterized.parameters(((5, 1),), ((2, 1, 9),), ((4, 2, 5, 9),), ((),))
    def test_broadcast_operand_matches_onnxruntime(self, shape):
        run_and_count_steps(
            "(float[2, 5, 8] x) => (y) { a = MatMul(x, w)  y = Sub(other, a) }",
            x=(2, 5, 8),
            w=(8, 9),
            other=shape,
        )

    def test_int64_epilogue_is_exact(self):
        run_and_count_steps(
            "(float[N, 8] x) => (y) { a = MatMul(x, w)  b = Cast<to = 7>(a)  y = Add(b, big) }",
            x=np.full((3, 8), 2**30, np.float32), w=np.ones((8, 8), np.float32),
            big=np.int64(2**60 + 1),
        )  # fmt: skip

    def test_integer_division_by_zero_is_reported(self):
        graph = "(uint8[1, 4] x, int32[1] n) => (y) { a = MatMulInteger(x, w)  y = Div(a, n) }"
        session = jaxort.InferenceSession(models.parse_model(graph, w=np.ones((4, 4), np.int8)))
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "division by zero"):
            session.run(None, {"x": np.ones((1, 4), np.uint8), "n": np.zeros(1, np.int32)})

    @parameterized.parameters(range(12))
    def test_random_graphs_match_onnxruntime(self, seed):
        rng, names, lines = np.random.default_rng(seed), ["x"], []
        for i in range(14):
            a, b = names[-1], rng.choice(names[-4:])
            candidates = [
                f"MatMul({b}, w)",
                f"Relu({a})",
                f"Add({a}, {b})",
                f"Max({b}, bias, {a})",
                f"Tanh({b})",
                f"Sum({a}, {b})",
            ]
            lines.append(f"v{i} = {rng.choice(candidates)}")
            names.append(f"v{i}")
        run_and_count_steps(
            f"(float[N, 9] x) => (v13, {rng.choice(names[1:-1])}) {{ {' '.join(lines)} }}",
            tolerance=1e-4,
            x=(5, 9),
            w=(9, 9),
            bias=(9,),
        )
