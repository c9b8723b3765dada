import numpy as np
from absl.testing import parameterized

from tests.passes.helpers import run_and_count_steps


class LayerNormFusionTest(parameterized.TestCase):
    @parameterized.parameters((-1, 1), (2, 1), (1, 0))
    def test_layer_norm_is_fused_only_over_last_axis(self, axis, expected):
        steps = run_and_count_steps(
            f"""(float[B, 6, 6] x) => (y) {{
                m = ReduceMean<axes = [{axis}]>(x)  d = Sub(x, m)  s = Pow(d, two)
                v = ReduceMean<axes = [{axis}]>(s)  e = Add(v, epsilon)  r = Sqrt(e)
                n = Div(d, r)  y = Mul(n, scale)
            }}""",
            opset=11, x=(2, 6, 6), two=np.float32(2), epsilon=np.float32(0.1), scale=(6,),
        )  # fmt: skip
        self.assertEqual(steps["Standardize"], expected)

    @parameterized.parameters(
        ("y = Div(x, r)", 1),
        ("i = Reciprocal(r)  y = Mul(i, x)", 1),
        ("c = Constant<value_float = 1.0>()  i = Div(c, r)  y = Mul(x, i)", 1),
        ("c = Constant<value_float = 2.0>()  i = Div(c, r)  y = Mul(x, i)", 0),
        ("y = Div(s, r)", 0),
    )
    def test_only_division_by_rms_is_fused(self, last_nodes, expected):
        steps = run_and_count_steps(
            f"""(float[B, 6, 40] x) => (y) {{
                s = Pow(x, two)  v = ReduceMean<axes = [-1]>(s)  e = Add(v, one)  r = Sqrt(e)
                {last_nodes}
            }}""",
            opset=11, x=(2, 6, 40), one=np.float32(1), two=np.float32(2),
        )  # fmt: skip
        self.assertEqual(steps["DivideByRms"], expected)
