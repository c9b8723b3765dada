import numpy as np
from absl.testing import parameterized

from tests import models
from tests.passes.helpers import run_and_count_steps


class QdqFusionTest(parameterized.TestCase):
    @parameterized.parameters(("scale", 0), ("other", 2))
    def test_split_between_equal_pairs_runs_on_integers(
        self, second_scale, expected_quantizer_count
    ):
        steps = run_and_count_steps(
            f"""(uint8[4, 6] x) => (y, z) {{
                a = DequantizeLinear(x, scale)  b, c = Split<axis = 1, num_outputs = 2>(a)
                y = QuantizeLinear(b, scale)  z = QuantizeLinear(c, {second_scale})
            }}""",
            x=np.arange(24, dtype=np.uint8).reshape(4, 6),
            scale=np.float32(0.3), other=np.float32(0.7),
        )  # fmt: skip
        self.assertEqual(steps["QuantizeLinear"], expected_quantizer_count)

    @parameterized.parameters(
        ("Conv(a, b, bias)", 0, (6, 4, 1), "QLinearConv"),
        ("Conv(a, b)", 1, (4, 4, 1), "Conv"),  # Input channel scales do not factor out.
        ("MatMul(a, b)", 1, (4, 6), "QLinearMatMul"),
        ("MatMul(a, b)", 0, (4, 4), "MatMul"),
        ("Gemm<transB = 1>(flat, b, bias)", 0, (6, 16), "QGemm"),
    )
    def test_float_result_is_fused_only_with_output_channel_scales(
        self, call, axis, shape, expected
    ):
        rng = np.random.default_rng(0)
        steps = run_and_count_steps(
            f"""(uint8[2, 4, 4] x) => (y) {{
                a = DequantizeLinear(x, xs, xz)  f = Flatten(x)  flat = DequantizeLinear(f, xs, xz)
                b = DequantizeLinear<axis = {axis}>(w, ws)  y = {call}
            }}""",
            x=models.sample_array(rng, (2, 4, 4), np.uint8), xs=np.float32(0.1), xz=np.uint8(9),
            w=models.sample_array(rng, shape, np.int8), ws=(shape[axis],), bias=(6,),
        )  # fmt: skip
        self.assertEqual(steps[expected], 1)

    @parameterized.parameters((0.5, 0), (0.25, 1))
    def test_only_equal_pair_is_removed(self, second_scale, expected_quantizer_count):
        steps = run_and_count_steps(
            """(int8[1, 2, 6] x) => (y) {
                a = DequantizeLinear(x, s, z)  b = MaxPool<kernel_shape = [2]>(a)
                y = QuantizeLinear(b, t, z)
            }""",
            x=models.sample_array(np.random.default_rng(0), (1, 2, 6), np.int8),
            s=np.float32(0.5), t=np.float32(second_scale), z=np.int8(3),
        )  # fmt: skip
        self.assertEqual(steps["QuantizeLinear"], expected_quantizer_count)
