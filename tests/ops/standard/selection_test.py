import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

MASKED_INDEXING_GRAPH = """(float[?, ?] x) => (y) {
    mask = Greater(x, zero)  indices = NonZero(mask)  rows = Transpose(indices)
    selected = GatherND(x, rows)  roots = Sqrt(selected)  y = ScatterND(x, rows, roots)
}"""


def make_feeds():
    """Returns feeds whose counts of positive elements include 0, 1 and all."""
    rng = np.random.default_rng(0)
    mixed = [models.sample_array(rng, shape) for shape in [(3, 5), (4, 9), (3, 20)]]
    return [{"x": x} for x in [*mixed, -abs(mixed[1]), abs(mixed[1]), np.eye(4, 1, dtype="f")]]


class SelectionTest(parameterized.TestCase):
    @parameterized.parameters(
        "mask = Greater(x, zero)  y = NonZero(mask)",
        "r = Round(x)  y = Unique<sorted = 0>(r)",
        "m = ReduceMax<keepdims = 0>(x, one)  c = Greater(m, zero)  y = Compress<axis = 0>(x, c)",
        "s = ReduceSum<keepdims = 0>(x)  r = Range(zero, s, step)  y = Mul(r, s)",
        "r = Relu(x)  s = ReduceSum(r)  n = Cast<to = 7>(s)  d = Squeeze(n, one)  y = Tile(one, d)",
    )
    def test_data_dependent_sizes_match_onnxruntime(self, nodes):
        constants = {"zero": np.float32(0), "step": np.float32(0.75), "one": [1]}
        model = models.parse_model(f"(float[?, ?] x) => (y) {{ {nodes} }}", **constants)
        models.assert_agrees_on_all_feeds(model, make_feeds())

    def test_nonzero_count_read_by_host_is_bucketed(self):
        model = models.parse_model("(float[200] x) => (y) { p = NonZero(x)  y = Mul(p, p) }")
        feeds = [{"x": np.float32(np.arange(200) < n)} for n in range(0, 200, 3)]
        self.assertLessEqual(
            len(models.get_executables(models.assert_agrees_on_all_feeds(model, feeds))), 7
        )

    def test_masked_indexing_compiles_to_one_program(self):
        model = models.parse_model(MASKED_INDEXING_GRAPH, zero=np.float32(0))
        self.assertLen(
            models.assert_agrees_on_all_feeds(model, make_feeds())._loaded.executor.program_caches,
            1,
        )
        x = np.float32([[4, -1, 9]])
        models.assert_close(jax.jit(jaxort.load(model))(x), np.float32([[2, -1, 3]]))

    def test_non_max_suppression(self):
        rng = np.random.default_rng(0)
        boxes, scores = rng.random((2, 40, 4), np.float32), rng.random((2, 3, 40), np.float32)
        for score_threshold in (0.3, 2):
            inputs = [boxes, scores, [9], np.float32([0.2]), np.float32([score_threshold])]
            models.assert_node_agrees("NonMaxSuppression", inputs)
        boxes, scores = rng.random((1, 500, 4), np.float32), rng.random((1, 2, 500), np.float32)
        models.assert_node_agrees("NonMaxSuppression", [boxes, scores, [120], np.float32([0.4])])
