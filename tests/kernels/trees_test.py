import numpy as np
from absl.testing import parameterized

from jaxort.kernels.trees import Forest, evaluate_forest
from tests import models
from tests.kernels import harness


class TreesTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference_on_random_trees(self, target):
        """Out-of-range indices in `links` are clamped."""
        rng = np.random.default_rng(0)
        links = np.int32([rng.integers(0, 9, 40), rng.integers(0, 50, 40)]).T
        nodes = links, models.sample_array(rng, 40), np.full(11, 3, np.int32)
        for width, tree_targets, aggregation in (
            (5, None, "sum"),
            (1, np.arange(11, dtype=np.int32) % 5, "max"),
        ):
            forest, x = (
                Forest(*nodes, models.sample_array(rng, (7, width)), tree_targets),
                models.sample_array(rng, (13, 6)),
            )
            harness.assert_matches_reference(
                evaluate_forest,
                harness.make_cpu_backend(target),
                x,
                forest,
                max_depth=3,
                targets=5,
                reduction=aggregation,
                tolerance=1e-5,
            )
