from unittest import mock

import numpy as np
from absl.testing import absltest

import jaxort
from jaxort import errors
from jaxort.runtime.executor import Executor
from tests import models

GRAPH = """(float[N] x, int64[1] index, int64[1] length) => (float[1] item, float[M] head)
    <int64[1] zero = {0}> {
    item = Gather(x, index)
    head = Slice(x, zero, length)
}"""


def make_feeds(size=4, index=1, length=2):
    x = np.arange(size, dtype=np.float32)
    return {"x": x, "index": np.array([index]), "length": np.array([length])}


class RepeatedCallTest(absltest.TestCase):
    def setUp(self):
        self.session = jaxort.InferenceSession(
            models.parse_model(GRAPH), providers=["CPUExecutionProvider"], compilation="blocking"
        )
        for _ in range(3):
            self.session.run(None, make_feeds())

    def assert_results(self, expected, feeds, output_names=None):
        self.assertEqual([y.tolist() for y in self.session.run(output_names, feeds)], expected)

    def test_new_values_bypass_the_executor(self):
        with mock.patch.object(Executor, "run", side_effect=AssertionError):
            self.assert_results([[3], [0, 1]], make_feeds(index=3))
            self.assertTrue(all(y.flags.owndata for y in self.session.run(None, make_feeds())))

    def test_other_calls_take_the_general_path(self):
        self.assert_results([[5], [0, 1]], make_feeds(size=6, index=5))
        self.assert_results([[1], [0, 1, 2]], make_feeds(length=3))
        self.assert_results([[0, 1]], make_feeds(), ["head"])

    def test_random_results_keep_changing(self):
        model = models.parse_model("(float[4] x) => (float[4] y) { y = RandomUniformLike(x) }")
        session = jaxort.InferenceSession(model, compilation="blocking")
        results = {session.run(None, {"x": np.zeros(4, "f")})[0].tobytes() for _ in range(6)}
        self.assertLen(results, 6)

    def test_errors_are_reported(self):
        for changes in {"index": np.array([4])}, {"x": np.zeros(4)}, {"other": np.zeros(4)}:
            with self.assertRaises(errors.InvalidArgument):
                self.session.run(None, make_feeds() | changes)
        options = jaxort.RunOptions()
        options.terminate = True
        with self.assertRaisesRegex(errors.Fail, "stopped"):
            self.session.run(None, make_feeds(), options)
