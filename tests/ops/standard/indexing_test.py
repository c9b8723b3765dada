import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

DATA = np.arange(12, dtype=np.int64).reshape(3, 4)
INT64_MAX = np.iinfo(np.int64).max


class IndexingTest(parameterized.TestCase):
    @parameterized.product(
        [
            {"op_type": "Gather", "shape": (1,)},
            {"op_type": "GatherElements", "shape": (1, 1)},
            {"op_type": "GatherND", "shape": (1, 1)},
        ],
        index=[3, -4, 2**32],
    )
    def test_out_of_range_index_raises(self, op_type, shape, index):
        message = rf"Node 'node' \({op_type}\): index {index} is out of range for an axis of size 3"
        for fed in (None, []):
            with self.assertRaisesRegex(jaxort.errors.InvalidArgument, message):
                models.run_node(op_type, [DATA, np.full(shape, index)], fed=fed)

    def test_slice_with_duplicate_axis_raises(self):
        with self.assertRaisesRegex(jaxort.errors.Error, r"the axes \[1, -1\] contain a duplicate"):
            models.run_node("Slice", [DATA, [0, 1], [3, 3], [1, -1]])

    @parameterized.parameters((-1, 0), ([[-3, 2]], 0), ([0, -4], -1), ([], 1))
    def test_gather(self, indices, axis):
        models.assert_node_agrees("Gather", [DATA, np.array(indices, np.int64)], axis=axis)

    @parameterized.parameters(
        (0, INT64_MAX, 1),
        (-1, -INT64_MAX, -1),
        (INT64_MAX, -INT64_MAX, -2),
        (-9, -9, -1),
        (-9, 9, INT64_MAX),
        (3, 1, 1),
        (2, -1, -1),
        (9, 0, -1),
    )
    def test_slice(self, start, end, step):
        models.assert_node_agrees("Slice", [DATA, [start], [end], [-1], [step]])
