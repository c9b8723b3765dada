import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models


class ReductionsTest(parameterized.TestCase):
    @parameterized.product(
        op_type=["ReduceMean", "ReduceSum", "ReduceMax"], dtype=[np.float32, np.int64]
    )
    def test_axes_as_attribute_and_as_input(self, op_type, dtype):
        x = np.random.default_rng(0).integers(-9, 9, (2, 3, 4)).astype(dtype)
        models.assert_node_agrees(op_type, [x], opset=11, axes=[0, -1], keepdims=0)
        models.assert_node_agrees(op_type, [x, [1]])

    @parameterized.product(op_type=["ReduceMax", "ReduceMin"], size=[5, 100_000])
    def test_min_and_max_propagate_nan(self, op_type, size):
        x = np.ones((2, size), np.float32)
        x[0, size // 2] = np.nan
        np.testing.assert_array_equal(
            models.run_node(op_type, [x, [1]], fed=[0], keepdims=0), [np.nan, 1]
        )

    @parameterized.parameters("auto", "xla")
    def test_nan_propagates_through_large_fused_graph(self, kernels):
        graph = """(float[1, 8, 200, 200] x) => (pooled, maximum, total, softmax) {
            a = Relu(x)  b = Clip(a, zero, six)  c = Max(b, zero)  d = Min(six, c)
            pooled = MaxPool<kernel_shape = [50, 50], strides = [50, 50]>(d)
            maximum = GlobalMaxPool(d)  total = ReduceSum(d)  softmax = Softmax(d)
        }"""
        model = models.parse_model(graph, zero=np.float32(0), six=np.float32(6))
        x = np.ones((1, 8, 200, 200), np.float32)
        x[0, 3, 77, 77] = np.nan
        results = jaxort.InferenceSession(model, kernels=kernels).run(None, {"x": x})
        self.assertEqual([np.isnan(y).sum() for y in results], [1, 1, 1, 200])
