import threading

import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

HALF = np.float32(0.5)


def make_vector_feeds(*lengths, **other_feeds):
    return [{"x": np.linspace(-1, 2, n, dtype=np.float32), **other_feeds} for n in lengths]


class IfTest(parameterized.TestCase):
    def make_model(self, else_expression):
        return models.parse_model(
            f"""(float[N] x) => (y) {{
                s = ReduceSum<keepdims = 0>(x)  c = Greater(s, half)  outer = Exp(x)
                y = If(c) <then_branch = a () => (p) {{ p = Mul(outer, half) }},
                           else_branch = b () => (q) {{ q = {else_expression} }}>
            }}""",
            half=HALF,
            out_of_range=np.array([5]),
        )

    def make_feeds(self):
        return [
            {"x": sign * feeds["x"]} for feeds in make_vector_feeds(6, 7, 9) for sign in (1, -1)
        ]

    def test_branches_of_equal_shape_compile_to_one_program(self):
        session = models.assert_agrees_on_all_feeds(
            self.make_model("Softmax(outer)"), self.make_feeds()
        )
        self.assertLen(session._loaded.executor.program_caches, 1)

    def test_branches_of_different_shapes(self):
        models.assert_agrees_on_all_feeds(
            self.make_model("Concat<axis = 0>(x, outer)"), self.make_feeds()
        )

    def test_only_taken_branch_raises(self):
        session = models.create_session(self.make_model("Gather(x, out_of_range)"))
        self.assertLen(session.run(None, {"x": [3.0]})[0], 1)
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "index 5"):
            session.run(None, {"x": [-3.0]})

    def test_gradient_follows_taken_branch(self):
        function = jaxort.load(self.make_model("Neg(x)"))
        gradient = jax.jit(jax.grad(lambda x: function(x).sum()))
        models.assert_close(gradient(np.float32([1, 2])), np.exp(np.float32([1, 2])) / 2)
        models.assert_close(gradient(np.float32([-1, -2])), np.float32([-1, -1]))


def make_loop_model(body, trip_count="n", condition="go"):
    return models.parse_model(
        f"""(float[N] x, int64 n) => (y, rows) {{
            y, rows = Loop({trip_count}, {condition}, x) <body = b (int64 i, bool c, float[] s) =>
                (bool d, float[] t, float[] row) {{ {body} }}>
        }}""",
        go=np.True_,
        half=HALF,
        five=np.int64(5),
        limit=np.float32(100),
    )


COUNTED_LOOP_BODY = (
    "d = Identity(c)  f = Cast<to = 1>(i)  u = Mul(s, half)  t = Add(u, f)  row = Add(t, x)"
)


class LoopTest(parameterized.TestCase):
    @parameterized.parameters("n", "five")
    def test_counted_loop_matches_baseline(self, trip_count):
        calls = [c for n in (3, 1, 40, 3000) for c in make_vector_feeds(4, 7, n=np.array(n))]
        models.assert_agrees_on_all_feeds(make_loop_model(COUNTED_LOOP_BODY, trip_count), calls)

    def test_zero_trip_count_returns_initial_state(self):
        (feeds,) = make_vector_feeds(4, n=np.array(0))
        y, rows = models.create_session(make_loop_model(COUNTED_LOOP_BODY)).run(None, feeds)
        models.assert_close(y, feeds["x"])
        self.assertEmpty(rows)

    def test_false_condition_ends_loop(self):
        body = """a = Abs(s)  t = Add(a, half)  row = ReduceSum<keepdims = 0>(t)
            d = Less(row, limit)"""
        models.assert_agrees_on_all_feeds(
            make_loop_model(body), make_vector_feeds(3, 5, 20, 200, n=np.array(10**9))
        )

    def test_growing_state_has_bounded_compilation_count(self):
        body = "d = Identity(c)  t = Concat<axis = 0>(s, x)  row = ReduceSum(t)"
        with models.record_compilations() as compilations:
            models.assert_agrees_on_all_feeds(
                make_loop_model(body), make_vector_feeds(2, n=np.array(100))
            )
        self.assertLess(len(compilations), 10)

    def test_out_of_range_index_in_later_iteration_raises(self):
        session = models.create_session(
            make_loop_model("d = Identity(c)  t = Neg(s)  row = Gather(s, i)")
        )
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "index 4 .* size 4"):
            session.run(None, *make_vector_feeds(4, n=np.array(9)))

    def test_terminate_flag_stops_infinite_loop(self):
        model = models.parse_model(
            """(float[1] x, bool go) => (y) {
                y = Loop(, go, x) <body = b (i, c, s) => (d, t) { d = Identity(c)  t = Sin(s) }>
            }"""
        )
        options = jaxort.RunOptions()
        threading.Timer(0.5, setattr, (options, "terminate", True)).start()
        with self.assertRaisesRegex(jaxort.errors.Fail, "terminate"):
            models.create_session(model).run(None, {"x": [1.0], "go": np.array(True)}, options)

    def test_loop_carried_sequence(self):
        model = models.parse_model(
            """(float[N] x, int64 n) => (y) {
                empty = SequenceEmpty()
                items = Loop(n, , empty) <body = b (int64 i, bool c, seq(float[]) s) => (d, t) {
                    d = Identity(c)  f = Cast<to = 1>(i)  p = Mul(x, f)  t = SequenceInsert(s, p)
                }>
                y = ConcatFromSequence<axis = 0, new_axis = 1>(items)
            }"""
        )
        models.assert_agrees_on_all_feeds(model, make_vector_feeds(3, 5, n=np.array(4)))


class ScanTest(parameterized.TestCase):
    @parameterized.parameters(0, 1)
    def test_dynamic_length_in_both_directions(self, direction):
        model = models.parse_model(
            f"""(float[N] x) => (y, rows) {{
                outer = ReduceMax<keepdims = 0>(x)
                y, rows = Scan(half, x) <num_scan_inputs = 1, scan_input_directions = [{direction}],
                    body = b (float s, float e) => (float t, float r) {{
                        u = Mul(s, half)  t = Add(u, e)  r = Mul(t, outer)
                    }}>
            }}""",
            half=HALF,
        )
        session = models.assert_agrees_on_all_feeds(model, make_vector_feeds(3, 5, 20, 1))
        self.assertLen(models.get_executables(session), 2)


class ScanOpset8Test(parameterized.TestCase):
    def test_per_element_sequence_lengths(self):
        graph = """(int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (last, sums) {
            last, sums = Scan<num_scan_inputs = 1, directions = [1],
                              body = step (float[1] s, float[1] row) => (t, u) {
                t = Add(s, row)  u = Identity(t)
            }>(lengths, start, x)
        }"""
        feeds = {"lengths": [3, 2], "start": [[0], [100]], "x": [[[1], [2], [4]]] * 2}
        last, sums = jaxort.InferenceSession(models.parse_model(graph, 8)).run(None, feeds)
        self.assertEqual(last.tolist(), [[7], [103]])
        self.assertEqual(sums[..., 0].tolist(), [[4, 6, 7], [102, 103, 0]])
