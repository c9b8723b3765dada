import numpy as np
from absl.testing import absltest
from onnx import TensorProto

from tests import models


class CastsTest(absltest.TestCase):
    def test_numeric_casts_match_baseline(self):
        x = np.float32([-1.9, -0.0, 0.5, 100.7])
        for to in (TensorProto.BOOL, TensorProto.INT8, TensorProto.INT64, TensorProto.DOUBLE):
            models.assert_node_agrees("Cast", [x], to=to)

    def test_casts_to_and_from_string(self):
        models.assert_node_agrees(
            "Cast", [np.float32([0.1, np.nan, -np.inf, 3])], to=TensorProto.STRING
        )
        models.assert_node_agrees(
            "Cast", [np.array(["1e-3", "-INF"], object)], to=TensorProto.FLOAT
        )
        text = np.array([str(-(2**53) - 1), "100.5"], object)
        self.assertEqual(
            models.run_node("Cast", [text], to=TensorProto.INT64).tolist(), [-(2**53) - 1, 100]
        )
