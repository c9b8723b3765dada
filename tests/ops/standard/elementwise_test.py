import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

INT64_MIN = np.iinfo(np.int64).min


class ElementwiseTest(parameterized.TestCase):
    @parameterized.parameters(
        (
            "Div",
            np.int64,
            [[7, -7, 7, -7, INT64_MIN], [2, 2, -2, -2, -1]],
            [3, -3, -3, 3, INT64_MIN],
        ),
        ("Add", np.int64, [[2**53], [1]], [2**53 + 1]),
        ("Add", np.float64, [[1], [2**-52]], [1 + 2**-52]),
        ("Pow", np.int64, [[3, 2, -1, -1, 0, 0], [39, -1, -3, 0, 0, 2]], [3**39, 0, -1, 1, 1, 0]),
        ("Mod", np.int32, [[-7, 7], [3, -3]], [2, -2]),
        ("Relu", np.float32, [[np.nan, -1]], [np.nan, 0]),
        ("Clip", np.float32, [[np.nan, -1, 9], 0, 6], [np.nan, 0, 6]),
        (
            "Div",
            np.float32,
            [[41, 47, 55] * 20, 41],
            np.float32([41, 47, 55] * 20) / np.float32(41),
        ),
    )
    def test_edge_cases_are_exact(self, op_type, dtype, inputs, expected):
        for fed in (None, [0], []):
            y = models.run_node(op_type, [np.array(x, dtype) for x in inputs], fed=fed)
            np.testing.assert_array_equal(y, np.array(expected, dtype), strict=True)

    @parameterized.product(op_type=["Div", "Mod"], fed=[None, ()])
    def test_integer_division_by_zero_raises(self, op_type, fed):
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'node'.*division by zero"):
            models.run_node(op_type, [np.array([1, 2]), np.array([1, 0])], fed=fed)
