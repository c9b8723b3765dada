import tempfile

import numpy as np
from absl.testing import parameterized

from tests import models


class MatMulTest(parameterized.TestCase):
    @parameterized.parameters(
        ((7,), (7, 30)),
        ((2, 3, 50), (50, 1)),
        ((5, 9), (9,)),
        ((2, 1, 4, 6), (3, 6, 5)),
        ((0, 8), (8, 3)),
        ((3, 0), (0, 3)),
    )
    def test_matmul(self, a, b):
        rng = np.random.default_rng(0)
        models.assert_node_agrees(
            "MatMul", [models.sample_array(rng, a), models.sample_array(rng, b)]
        )

    @parameterized.product(transposed=[0, 1], bias=[(), (11, 1), (19,), (11, 19)])
    def test_gemm(self, transposed, bias):
        rng = np.random.default_rng(0)
        shapes = [(23, 11), (19, 23), bias] if transposed else [(11, 23), (23, 19), bias]
        inputs = [models.sample_array(rng, shape) for shape in shapes]
        model = models.make_node_model(
            "Gemm", inputs, fed=[0], transA=transposed, transB=transposed, alpha=0.5, beta=-2.0
        )
        models.assert_agrees(*model)

    @parameterized.product(
        types=[(np.uint8, np.int8), (np.int8, np.uint8)],
        zero_points=[((), ()), ((), (21,)), ((13,), (21,))],
    )
    def test_matmul_integer_is_exact(self, types, zero_points):
        rng = np.random.default_rng(0)
        shapes = [(13, 35), (35, 21), *zero_points]
        inputs = [
            models.sample_array(rng, shape, dtype)
            for shape, dtype in zip(shapes, 2 * types, strict=True)
        ]
        a, b, a_zero, b_zero = (x.astype(np.int32) for x in inputs)
        for fed in ([0], [0, 2], None):
            models.assert_close(
                models.run_node("MatMulInteger", inputs, fed=fed), (a.T - a_zero).T @ (b - b_zero)
            )


class Float8AndLapackTest(parameterized.TestCase):
    def test_qlinear_matmul_in_float8(self):
        a, b = (np.array(x, "float8_e4m3fn") for x in ([[1, 2]], [[3], [4]]))
        zero, scale = np.zeros((), a.dtype), np.float32(2)
        y = models.run_node("QLinearMatMul", [a, scale, zero, b, scale, zero, scale, zero])
        self.assertEqual((y.dtype, y.item()), (a.dtype, 22))

    @parameterized.product(float8_operand=["a", "y"], fed=[[0], [0, 2, 7]])
    def test_qlinear_matmul_with_constant_int8_weights(self, float8_operand, fed):
        dtypes = {"a": "int8", "y": "int8", float8_operand: "float8_e4m3fn"}
        a, b = np.array([[1, 2]], dtypes["a"]), np.int8([[3], [4]])
        a_zero, b_zero, y_zero = (np.zeros((), t) for t in (a.dtype, b.dtype, dtypes["y"]))
        scale = np.float32(2)
        inputs = [a, scale, a_zero, b, scale, b_zero, scale, y_zero]
        y = models.run_node("QLinearMatMul", inputs, fed=fed)
        self.assertEqual((y.dtype, y.item()), (y_zero.dtype, 22))

    def test_cached_lapack_program_loads_in_new_process(self):
        directory = self.enter_context(tempfile.TemporaryDirectory())
        source = f"""
            import os, numpy as np
            from jaxort import jax_internals
            from jaxort.runtime import support_code
            from tests import models
            os.environ.update(JAXORT_CACHE_DIR={directory!r}, JAXORT_CACHE_MB="9")
            # Compiles its setup program, once in each process.
            support_code.compile_support_code(jax_internals.get_synchronous_cpu_device())
            with models.record_compilations() as compilations:
                y = models.run_node("Det", [np.diag(np.float32([1, 2, 3, 4]))])
            print(y, len(compilations))
        """
        self.assertEqual(
            [models.run_python(source).split() for _ in range(2)], [["24.0", "1"], ["24.0", "0"]]
        )


class BatchedMatMulIntegerTest(parameterized.TestCase):
    @parameterized.parameters(256, 257, 1001, 5000)
    def test_maximum_magnitude_sums_are_exact(self, depth):
        a, b = np.full((2, 3, depth), 255, np.uint8), np.full((2, depth, 4), -128, np.int8)
        y = models.run_node("MatMulInteger", [a, b, None, np.int8(127)])
        np.testing.assert_array_equal(y, np.full((2, 3, 4), -255 * 255 * depth, np.int32))
