"""A trace gives a model's results at sizes other than those it was traced for, 0 and 1 included."""

import numpy as np
from absl.testing import parameterized

from tests import models
from tests.interpreter import harness
from tests.shapes import dynamic_padder_test, graphs


class ProgramTest(harness.InterpreterTestCase):
    @parameterized.parameters(*graphs.FRAGMENTS)
    def test_matches_a_trace_for_the_exact_sizes(self, name):
        model, rng, compared_count = graphs.build_model([name]), np.random.default_rng(0), 0
        calls = list(dynamic_padder_test.draw_call_sizes(rng))
        for ordered_calls in calls, calls[:-4:-1]:
            session = models.create_session(model)
            for sizes in ordered_calls:
                feeds = graphs.draw_feeds(rng, *sizes)
                exact_model = models.fix_input_sizes(graphs.build_model([name]), feeds)
                expected = dynamic_padder_test.try_run(models.create_session(exact_model), feeds)
                actual = dynamic_padder_test.try_run(session, feeds)
                self.assertEqual(actual is None, expected is None, sizes)
                if expected is not None:
                    models.assert_close(actual, expected, 1e-4)
                    compared_count += 1
        self.assertGreater(compared_count, 0)
