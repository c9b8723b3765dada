import numpy as np
from absl.testing import parameterized

from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import Epilogue
from tests import models
from tests.kernels import harness


def compute_weighted_sum(x, y, z):
    return x + 2 * y - z


class ElementwiseTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_broadcasting(self, target):
        rng = np.random.default_rng(0)
        for shapes in [
            ((40_003,), (), (40_003,)),
            ((3, 1, 37), (2, 1, 5, 1), (5, 37)),
            ((901, 1), (1, 41), (901, 41)),
            ((), (), (1,)),
        ]:
            x, *others = (models.sample_array(rng, shape) for shape in shapes)
            harness.assert_matches_reference(
                elementwise,
                harness.make_cpu_backend(target),
                x,
                Epilogue.from_function(compute_weighted_sum, *others),
            )
