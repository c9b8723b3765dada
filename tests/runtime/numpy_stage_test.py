from unittest import mock

import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort.runtime import numpy_stage
from jaxort.runtime.program_cache import ProgramCache
from tests import models

_LOOPS = {
    "sequence": """e = SequenceEmpty()
        q = Loop(n, "", e) <body = b (int64 i, bool c, seq(float) s) => (bool c2, seq(float) s2) {
            c2 = Identity(c)  f = Cast<to = 1>(i)  %s  s2 = SequenceInsert(s, t) }>
        y = ConcatFromSequence<axis = 0>(q)""",
    "tensor": """y = Loop(n, "", x) <body = b (int64 i, bool c, s) => (bool c2, s2) {
            c2 = Identity(c)  f = Cast<to = 1>(i)  %s  s2 = Concat<axis = 0>(s, t) }>""",
}
_RNG = np.random.default_rng(0)
_X, _W = models.sample_array(_RNG, (1, 4)), models.sample_array(_RNG, (4, 4))


def make_loop(kind, body):
    graph = f"(int64 n, float[1, 4] x) => (y) {{ {_LOOPS[kind] % body} }}"
    return models.parse_model(graph, w=_W)


class NumpyStageTest(parameterized.TestCase):
    def count_lookups(self, model, trip_count):
        """Returns the number of program lookups in a run that agrees with onnxruntime."""
        feeds, session = {"n": np.array(trip_count), "x": _X}, models.create_session(model)
        with mock.patch.object(
            ProgramCache, "get_program", autospec=True, side_effect=ProgramCache.get_program
        ) as get_program:
            (actual,) = session.run(None, feeds)
        models.assert_close(actual, models.run_onnxruntime(model, feeds)[0])
        return get_program.call_count

    @parameterized.product(
        kind=list(_LOOPS),
        body=[
            "t = Add(x, f)",
            "h = Constant<value = float {0.5}>()  a = Mul(x, h)  d = Sub(f, a)  t = Tanh(d)",
            "m = Constant<value = float {2}>()  a = Max(x, f)  t = Clip(a, , m)",
            "r = Gather(w, i)  a, d = Split<num_outputs = 2>(r)  g = Concat<axis = 0>(d, a)"
            "  t = Mul(x, g)",
            "a = Div(x, f)  t = Atan(a)",
        ],
    )
    def test_iterations_need_no_program(self, kind, body):
        model = make_loop(kind, body)
        self.assertEqual(self.count_lookups(model, 2), self.count_lookups(model, 4))

    @parameterized.parameters(*_LOOPS)
    def test_unsupported_node_uses_program(self, kind):
        model = make_loop(kind, "a = Add(x, f)  m = MatMul(a, w)  t = Sigmoid(m)")
        self.assertEqual(self.count_lookups(model, 2) + 2, self.count_lookups(model, 4))

    def test_large_result_uses_program(self):
        self.enter_context(mock.patch.object(numpy_stage, "_MAX_RESULT_SIZE", 3))
        model = make_loop("sequence", "t = Add(x, f)")
        self.assertEqual(self.count_lookups(model, 2) + 2, self.count_lookups(model, 4))

    @parameterized.parameters(*_LOOPS)
    def test_error_names_node(self, kind):
        session = models.create_session(make_loop(kind, "[lookup] r = Gather(w, i)  t = Mul(x, r)"))
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "lookup.*4"):
            session.run(None, {"n": np.array(5), "x": _X})
