import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models


class VariadicTest(parameterized.TestCase):
    @parameterized.product(op_type=["Sum", "Mean", "Min", "Max"], count=[1, 2, 70])
    def test_any_input_count_uses_one_kernel(self, op_type, count):
        rng, shapes = np.random.default_rng(0), [(3, 50, 37), (37,), (3, 1, 1), (), (50, 1)]
        inputs = [models.sample_array(rng, shapes[i % 5]) for i in range(count)]
        session = models.assert_agrees(*models.make_node_model(op_type, inputs))
        self.assertEqual(
            models.count_kernel_calls(models.get_compiled_text(session)), models.ON_CPU
        )

    @parameterized.parameters(
        ("Sum", np.float16, [2048, 1, 1], 2050),
        ("Mean", np.float16, [60000, 60000], 60000),
        ("Sum", np.float64, [1, 2**-50], 1 + 2**-50),
        ("Max", np.int64, [2**62, 2**62 + 1], 2**62 + 1),
        ("Min", np.uint8, [200, 100], 100),
        ("Max", np.float32, [np.nan, 1], np.nan),
        ("Max", np.float32, [1, np.nan, 2], np.nan),
        ("Min", np.float32, [1, np.nan], np.nan),
    )
    def test_precision_and_nan_propagation(self, op_type, dtype, values, expected):
        model, feeds = models.make_node_model(op_type, [np.full(45, x, dtype) for x in values])
        for kernels in ("pallas", "xla"):
            session = jaxort.InferenceSession(model, kernels=kernels)
            np.testing.assert_array_equal(
                session.run(None, feeds)[0], np.full(45, expected, dtype), strict=True
            )
            self.assertEqual(
                models.count_kernel_calls(models.get_compiled_text(session)),
                kernels == "pallas" and models.ON_CPU,
            )
