import numpy as np
from absl.testing import parameterized

from tests import models
from tests.passes.helpers import run_and_count_steps


class ChannelsLastTest(parameterized.TestCase):
    def test_dynamic_quantization_is_converted(self):
        steps = run_and_count_steps(
            """(float[1, 3, 5, 6] x) => (y) {
                a = Conv(x, w)  codes, scale, zero = DynamicQuantizeLinear(a)
                b = ConvInteger(codes, v, zero)  c = Cast<to = 1>(b)  y = Mul(c, scale)
            }""",
            x=(1, 3, 5, 6), w=(4, 3, 1, 1), v=np.arange(8, dtype=np.uint8).reshape(2, 4, 1, 1),
        )  # fmt: skip
        self.assertEqual(steps["Transpose"], 2)

    def test_tokens_are_resized_and_convolved_without_transpose(self):
        rng = np.random.default_rng(0)
        model = models.parse_model(
            """(float[1, 12, 8] x) => (y) {
                a = Transpose<perm = [0, 2, 1]>(x)  b = Reshape(a, image)
                c = Resize<mode = "linear">(b, , , sizes)  d = Conv(c, w)
                y = Transpose<perm = [0, 2, 3, 1]>(d)
            }""",
            image=np.array([1, 8, 3, 4]),
            sizes=np.array([1, 8, 6, 8]),
            w=models.sample_array(rng, (5, 8, 1, 1)),
        )
        session = models.assert_agrees(model, {"x": models.sample_array(rng, (1, 12, 8))})
        self.assertNotIn(" transpose(", models.get_compiled_text(session))

    def test_only_graph_input_and_output_are_transposed(self):
        steps = run_and_count_steps(
            """(float[N, 3, H, W] x) => (y) {
                a = Conv<pads = [1, 1, 1, 1]>(x, w)
                b = BatchNormalization(a, scale, shift, mean, variance)
                c = MaxPool<kernel_shape = [2, 2]>(b)
                squeezed = GlobalAveragePool(c)  gate = Sigmoid(squeezed)  d = Mul(c, gate)
                e = Concat<axis = 1>(c, d)  f = Add(e, by_column)
                y = Conv(f, v)
            }""",
            x=(2, 3, 6, 9), w=(8, 3, 3, 3), v=(4, 16, 1, 1), by_column=(8,),
            scale=(8,), shift=(8,), mean=(8,), variance=np.full(8, 2, np.float32),
        )  # fmt: skip
        self.assertEqual((steps["Transpose"], steps["BatchNormalization"]), (2, 0))

    def test_axis_arguments_are_permuted(self):
        steps = run_and_count_steps(
            """(float[N, 3, H, W] x) => (y, m) {
                a = Conv(x, w)  b, c = Split<axis = -3, num_outputs = 2>(a)
                d = Resize<mode = "linear">(b, , scales)  e = Pad(d, pads)
                f = Slice(e, starts, ends, axes)  g = ReduceMean(c, spatial)  h = Mul(f, g)
                y = Conv(h, v)  m = ReduceMax<keepdims = 0>(y, spatial)
            }""",
            x=(2, 3, 6, 9), w=(8, 3, 3, 3), v=(5, 4, 1, 1), scales=np.float32([1, 1, 2, 1.5]),
            pads=np.array([0, 1, 2, 0, 0, 0, 1, 3]), starts=np.array([1, 2]),
            ends=np.array([9, -1]), axes=np.array([1, -1]), spatial=np.array([2, 3]),
        )  # fmt: skip
        self.assertEqual(steps["Transpose"], 2)

    def test_higher_rank_operand_matches_onnxruntime(self):
        run_and_count_steps(
            "(float[1, 2, 4] x) => (a, y) { a = Conv(x, w)  y = Add(a, b) }",
            x=(1, 2, 4),
            w=(4, 2, 1),
            b=(3, 1, 4, 4),
        )
