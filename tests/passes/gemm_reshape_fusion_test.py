import numpy as np
from absl.testing import parameterized

from tests import models
from tests.passes.helpers import run_and_count_steps


class GemmReshapeFusionTest(parameterized.TestCase):
    @parameterized.product(shape=[(2, 3, 20), (-1, 4, 5), (0, 20), (120,)], bias=[(20,), (6, 20)])
    def test_epilogue_is_fused_across_reshape(self, shape, bias):
        steps = run_and_count_steps(
            """(float[8, 6] x) => (y) {
                a = Gemm<transA = 1, transB = 1, alpha = 0.5>(x, w, c)  b = Reshape(a, shape)
                d = Mul(b, b)  y = Add(d, row)
            }""",
            x=(8, 6), w=(20, 8), c=bias, row=shape[-1:], shape=np.array(shape),
        )  # fmt: skip
        self.assertEqual(steps, {"Gemm": 1})

    def test_padded_rows_need_no_gather(self):
        rng = np.random.default_rng(0)
        model = models.parse_model(
            """(float[N, L, 8] x) => (y) {
                rows = Reshape(x, flat)  a = Gemm(rows, w)  shape = Shape(x)  b = Reshape(a, shape)
                y = Add(b, x)
            }""",
            flat=np.array([-1, 8]),
            w=models.sample_array(rng, (8, 8)),
        )
        calls = [
            {"x": models.sample_array(rng, (*sizes, 8))} for sizes in ((2, 5), (3, 9), (4, 11))
        ]
        self.assertNotIn(
            " gather(", models.get_compiled_text(models.assert_agrees_on_all_feeds(model, calls))
        )
