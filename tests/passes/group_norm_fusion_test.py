import numpy as np
from absl.testing import parameterized

from tests import models


class GroupNormFusionTest(parameterized.TestCase):
    GRAPH = """(float[N, 3, H, W] x) => (y) {{
        a = Conv(x, w)  groups = Reshape(a, into)  b = InstanceNormalization(groups, scale, bias)
        shape = Shape({like})  c = Reshape(b, shape)  d = Mul(c, gamma)  e = Relu(d)
        y = Conv(e, v)  other = Transpose<perm = [0, 1, 3, 2]>(a)
    }}"""

    def make_model(self, into, like="a"):
        rng, groups = np.random.default_rng(0), into[1]
        shapes = {"w": (12, 3, 1, 1), "v": (5, 12, 1, 1), "gamma": (12, 1, 1)}
        shapes |= {"scale": groups, "bias": groups}
        weights = {name: models.sample_array(rng, shape) for name, shape in shapes.items()}
        return models.parse_model(self.GRAPH.format(like=like), into=np.array(into), **weights)

    def make_feeds(self, *sizes):
        rng = np.random.default_rng(0)
        return [{"x": 3 + models.sample_array(rng, (n, 3, h, w))} for n, h, w in sizes]

    @parameterized.parameters(1, 4, 12, 8)  # The last does not divide the channels.
    def test_fused_norm_needs_no_transpose_between_convolutions(self, groups):
        calls = self.make_feeds((2, 6, 8), (3, 10, 12), (3, 12, 10))
        session = models.assert_agrees_on_all_feeds(self.make_model([0, groups, -1]), calls, 1e-4)
        expected = {"Conv": 2, "GroupNormalization": 1, "Transpose": 2}
        self.assertEqual(models.count_device_steps(session), expected)

    @parameterized.parameters(([1, 4, -1], "a"), ([0, 4, -1], "other"))
    def test_mismatched_reshapes_are_not_fused(self, into, like):
        session = models.assert_agrees(
            self.make_model(into, like), *self.make_feeds((2, 6, 8)), 1e-4
        )
        self.assertIn("InstanceNormalization", models.count_device_steps(session))
