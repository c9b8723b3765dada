import numpy as np
from absl.testing import parameterized

from tests import models

# A decoder layer with grouped-query attention: two KV heads and six query heads.
DECODER_LAYER = """(float[B, 6, N, 8] q, float[B, 2, N, 8] new, float[B, 2, P, 8] past,
    float[B, 1, N, ?] bias) => (y, cache) {
    cache = Concat<axis = 2>(past, new)  split = Unsqueeze(cache, axis)
    wide = Expand(split, copies)  v = Reshape(wide, heads)  k = Transpose<perm = [0, 1, 3, 2]>(v)
    scores = MatMul(q, k)  biased = Add(scores, bias)  weights = Softmax(biased)
    y = MatMul(weights, v)
}"""


class GroupedAttentionTest(parameterized.TestCase):
    @parameterized.named_parameters(("repeated", 2), ("tiled", 1))
    def test_prefill_and_decode_match_baseline(self, axis):
        rng, repeats = np.random.default_rng(0), [3 if i == axis else 1 for i in range(5)]
        model = models.parse_model(DECODER_LAYER, axis=[axis], copies=repeats, heads=[0, 6, -1, 8])

        def make_feeds(batch, new_length, past_length):
            shapes = [
                (6, new_length, 8),
                (2, new_length, 8),
                (2, past_length, 8),
                (1, new_length, past_length + new_length),
            ]
            arrays = (models.sample_array(rng, (batch, *shape)) for shape in shapes)
            return dict(zip(["q", "new", "past", "bias"], arrays, strict=True))

        sizes = [(1, 5, 0), (1, 1, 5), (1, 1, 6), (1, 1, 40), (3, 1, 41), (3, 4, 9)]
        session = models.assert_agrees_on_all_feeds(model, [make_feeds(*size) for size in sizes])
        self.assertEqual(models.count_device_steps(session)["DistinctHeads"], 2)
