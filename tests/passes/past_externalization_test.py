import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort import errors
from tests import models

SIGNATURE = """(float[B, 2, S, 8] x, float[B, 2, P, 8] k, float[B, 2, P, 8] v)
    => (float[B, 2, S, 8] y, float[B, 2, T, 8] new_k, float[B, 2, T, 8] new_v)"""
GRAPHS = {
    "concat": """{
        new_k = Concat<axis=-2>(k, x)
        negated = Neg(x)
        new_v = Concat<axis=2>(v, negated)
        transposed = Transpose<perm=[0, 1, 3, 2]>(new_k)
        scores = MatMul(x, transposed)
        weights = Softmax(scores)
        sums = MatMul(weights, new_v)
        size = Shape<start=2, end=3>(v)
        offset = Cast<to=1>(size)
        y = Add(sums, offset)
    }""",
    "attention": """{
        negated = Neg(x)
        y, new_k, new_v = Attention<is_causal=1>(x, x, negated, , k, v)
    }""",
}


def create_session(kind, mode):
    model = models.parse_model(f"{SIGNATURE} {GRAPHS[kind]}", opset=23)
    return model, jaxort.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"], compilation=mode
    )


def make_feeds(token_count, past_length, batch=2):
    rng = np.random.default_rng([token_count, past_length])
    k, v = models.sample_array(rng, (2, batch, 2, past_length, 8))
    return {"x": models.sample_array(rng, (batch, 2, token_count, 8)), "k": k, "v": v}


@parameterized.product(kind=tuple(GRAPHS), mode=("background", "blocking"))
class PastExternalizationTest(parameterized.TestCase):
    def test_run_agrees_without_a_cache_among_the_arguments(self, kind, mode):
        model, session = create_session(kind, mode)
        with models.use_poisoned_padding():
            for sizes in (5, 0), (1, 5), (1, 6), (1, 7), (3, 1100, 3):
                feeds = make_feeds(*sizes)
                feeds["v"] = np.asfortranarray(feeds["v"]) if sizes[1] == 6 else feeds["v"]
                actual = session.run(None, feeds)
                for y, expected in zip(actual, models.run_onnxruntime(model, feeds), strict=True):
                    models.assert_close(y, expected)
                    self.assertTrue(y.flags.c_contiguous and y.flags.writeable)
        plan = session._loaded.executor.plan
        (stage,) = [stage for stage in plan.stages if not stage.on_host]
        self.assertNoCommonElements(stage.arguments, plan.inputs[1:])

    def test_ort_values_grow_in_place_and_never_change(self, kind, mode):
        _, session = create_session(kind, mode)
        wrap = jaxort.OrtValue.ortvalue_from_numpy

        def run_step(x, k, v):
            _, *presents = session.run_with_ort_values(None, {"x": wrap(x), "k": k, "v": v})
            return presents

        x, k, v = make_feeds(1, 5).values()
        first = run_step(x, wrap(k), wrap(v))
        second, other_beam = run_step(2 * x, *first), run_step(3 * x, *first)
        self.assertTrue(np.shares_memory(first[0]._content, second[0]._content))
        for values, rows in (first, [x]), (second, [x, 2 * x]), (other_beam, [x, 3 * x]):
            np.testing.assert_array_equal(values[0].numpy(), np.concatenate([k, *rows], 2))

    def test_mismatched_shapes_are_rejected(self, kind, mode):
        _, session = create_session(kind, mode)
        for name, other in ("x", make_feeds(1, 5, batch=3)), ("v", make_feeds(1, 6)):
            with self.assertRaises(errors.Fail):
                session.run(None, make_feeds(1, 5) | {name: other[name]})
