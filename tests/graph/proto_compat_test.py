import numpy as np
from absl.testing import parameterized
from onnx import helper, numpy_helper

import jaxort
from tests import models


def make_sparse_tensor(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])


class ProtoCompatTest(parameterized.TestCase):
    @parameterized.parameters(([1, 5],), ([[0, 1], [1, 2]],))
    def test_sparse_initializers_and_constants_become_dense(self, indices):
        model = models.parse_model("() => (y) { y = Add(w, c) }")
        model.graph.sparse_initializer.append(make_sparse_tensor(indices))
        model.graph.node.insert(
            0, helper.make_node("Constant", [], ["c"], sparse_value=make_sparse_tensor(indices))
        )
        (y,) = jaxort.InferenceSession(model).run(None, {})
        self.assertEqual(y.tolist(), [[0, 10, 0], [0, 0, 14]])

    @parameterized.parameters(([1, 6],), ([[0, 1], [-1, 2]],), ([1],))
    def test_invalid_sparse_indices_are_rejected(self, indices):
        model = models.parse_model("() => (y) { y = Neg(w) }")
        model.graph.sparse_initializer.append(make_sparse_tensor(indices))
        with self.assertRaisesRegex(jaxort.errors.InvalidGraph, "sparse tensor 'w'"):
            jaxort.InferenceSession(model)
