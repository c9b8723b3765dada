"""A padded program returns the same results as the exact one, whatever its padding contains."""

import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models
from tests.shapes import graphs


def try_run(session, feeds):
    try:
        return session.run(None, feeds)[0]
    except (jaxort.errors.Fail, jaxort.errors.InvalidArgument):
        return None


def draw_call_sizes(rng):
    """Yields sizes: equal lengths first, and 0 and 1 last, when cached programs could mismatch."""
    batch, n = rng.integers(2, 5), rng.integers(2, 30)
    yield batch, n, n, 2
    yield batch + 1, n + 2, n + 2, 3
    for n, m in [*rng.integers(2, 33, (2, 2)), rng.integers(33, 70, 2), rng.integers(0, 2, 2)]:
        yield rng.integers(1, 5), n, m, rng.integers(1, 4)
    yield batch + 1, *rng.permutation([rng.integers(0, 2), 9]), 0


class DynamicPadderTest(parameterized.TestCase):
    def assert_padded_matches_exact(self, names, rng):
        model, compared_count = graphs.build_model(names), 0
        session = models.create_session(model)
        for sizes in draw_call_sizes(rng):
            feeds = graphs.draw_feeds(rng, *sizes)
            expected = try_run(models.create_session(model), feeds)
            with models.use_poisoned_padding(), self.subTest(f"{names} at {sizes}"):
                actual = try_run(session, feeds)
                self.assertEqual(actual is None, expected is None)
                if expected is not None:
                    models.assert_close(actual, expected, 1e-4)
                    compared_count += 1
        self.assertGreater(compared_count, 0)

    @parameterized.parameters(range(17))
    def test_random_graphs(self, seed):
        names = np.random.default_rng(0).permutation(list(graphs.FRAGMENTS))[seed::17]
        self.assert_padded_matches_exact(names.tolist(), np.random.default_rng(seed))

    @parameterized.parameters(*graphs.FRAGMENTS)
    def test_new_sizes_in_bucket_do_not_recompile(self, name):
        rng = np.random.default_rng(0)
        sizes = [(2, 9, 3, 1), (3, 40, 20, 3), (4, 45, 17, 4), (3, 51, 22, 3), (4, 62, 29, 5)]
        calls = [graphs.draw_feeds(rng, *each) for each in sizes]
        session = models.assert_agrees_on_all_feeds(graphs.build_model([name]), calls, 1e-4)
        with models.record_compilations() as compilations:
            for each in [(3, 42, 18, 6), (4, 57, 25, 7), (3, 60, 19, 9)]:
                session.run(None, graphs.draw_feeds(rng, *each))
        self.assertEmpty(compilations)
