import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models


def sample_outputs(nodes, *shapes):
    session = models.create_session(models.parse_model(f"(float[?, ?] x) => (y) {{ {nodes} }}"))
    return [session.run(None, {"x": np.full(shape, 0.25, np.float32)})[0] for shape in shapes]


class RandomTest(parameterized.TestCase):
    @parameterized.parameters(
        ("RandomNormalLike<mean = 3.0, scale = 2.0, seed = 1.0>(x)", 3, 2),
        ("RandomUniformLike<low = 1.0, high = 4.0, seed = 1.0>(x)", 2.5, 3 / 12**0.5),
        ("Bernoulli<seed = 1.0>(x)", 0.25, 3**0.5 / 4),
    )
    def test_mean_and_standard_deviation(self, node, mean, standard_deviation):
        (y,) = sample_outputs(f"y = {node}", (300, 300))
        np.testing.assert_allclose([y.mean(), y.std()], [mean, standard_deviation], atol=0.02)

    @parameterized.parameters("", "<seed = 7.0>")
    def test_calls_differ_and_seed_makes_sessions_reproducible(self, seed):
        first, second = (
            sample_outputs(f"y = RandomNormalLike{seed}(x)", (2, 9), (2, 9)) for _ in range(2)
        )
        self.assertFalse((first[0] == first[1]).any())
        self.assertEqual(np.array_equal(first, second), bool(seed))

    def test_padding_does_not_change_seeded_samples(self):
        node = "y = RandomUniformLike<seed = 7.0>(x)"
        exact, padded = (
            sample_outputs(node, (3, 11), (3, 11))[1],
            sample_outputs(node, (2, 5), (3, 11))[1],
        )
        np.testing.assert_array_equal(exact, padded)

    def test_samples_differ_across_nodes_and_iterations(self):
        (y,) = sample_outputs(
            """y = Scan(x) <num_scan_inputs = 1, body = b (float[] e) => (float[] r) {
                p = RandomNormalLike(e)  q = RandomNormalLike(e)  r = Concat<axis = 0>(p, q)
            }>""",
            (4, 1),
        )
        self.assertLen(np.unique(y), 8)


class DropoutTest(parameterized.TestCase):
    def test_training_mode_drops_ratio_and_rescales(self):
        x = np.ones(10_000, np.float32)
        y, mask = models.run_node("Dropout", [x, np.float32(0.75), True], outputs=2)
        np.testing.assert_array_equal(y, 4 * mask)
        self.assertBetween(mask.mean(), 0.22, 0.28)

    def test_inference_mode_needs_no_rng_key(self):
        model, feeds = models.make_node_model(
            "Dropout", [np.float32([1, 2]), np.float32(0.5), False], fed=[0]
        )
        self.assertEqual(jax.jit(jaxort.load(model))(feeds["x0"]).tolist(), [1, 2])
