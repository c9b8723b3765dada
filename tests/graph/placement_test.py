import re

import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

SPLIT_HEADS = models.parse_model(
    """(float[B, S, 12] x) => (y) {
        [shape] shape = Shape(x)
        [zero] zero = Constant<value_int = 0>()
        [batch] batch = Gather(shape, zero)
        [length] length = Gather(shape, one)
        [batch_1d] b = Unsqueeze<axes = [0]>(batch)
        [length_1d] s = Unsqueeze<axes = [0]>(length)
        [target] target = Concat<axis = 0>(b, s, heads)
        [reshape] split = Reshape(x, target)
        [negate] y = Neg(split)
    }""",
    opset=11,
    one=np.int64(1),
    heads=np.array([3, 4]),
)
FEEDS = {"x": np.arange(120, dtype=np.float32).reshape(2, 5, 12)}


def get_device_node_names(session):
    return {name for name, placement in session.placement().items() if placement.where == "device"}


def get_stage_placements(session):
    return ["host" if stage.on_host else "device" for stage in session._loaded.executor.plan.stages]


class PlacementTest(parameterized.TestCase):
    def test_shape_arithmetic_is_not_lowered(self):
        session = models.assert_agrees(SPLIT_HEADS, FEEDS)
        self.assertEqual(list(session.placement()), [node.name for node in SPLIT_HEADS.graph.node])
        self.assertEqual(get_device_node_names(session), {"reshape", "negate"})
        self.assertEqual(session.placement()["shape"], ("host", "reads only a shape"))
        # This is the program before XLA's optimizations.
        lowered = jax.jit(lambda x: jaxort.load(SPLIT_HEADS)(x)).lower(FEEDS["x"]).as_text()
        self.assertEqual(re.findall(r"stablehlo\.(\w+)", lowered), ["reshape", "negate"])
        self.assertNotIn("s64", models.get_compiled_text(session))

    @parameterized.parameters(
        ({"negate": "host"}, ["device", "host"]),
        ({"reshape": "host"}, ["device", "host", "device"]),
        ({"zero": "device"}, ["device", "device"]),
        ({"shape": "device"}, ["device", "device"]),
        ({"target": "device", "batch": "host"}, ["device", "device"]),
    )
    def test_placement_option_overrides_default(self, pins, expected):
        session = models.assert_agrees(SPLIT_HEADS, FEEDS, placement=pins)
        for name, where in pins.items():
            self.assertEqual(session.placement()[name], (where, "set by the placement option"))
        self.assertEqual(get_stage_placements(session), expected)

    def test_any_operator_can_be_pinned_to_the_host(self):
        graph = (
            "(float[2, 8] x) => (y) { a = MatMul(x, w)  [second] b = MatMul(a, w)  y = Relu(b) }"
        )
        model = models.parse_model(graph, w=models.sample_array(np.random.default_rng(0), (8, 8)))
        session = models.assert_agrees(
            model, {"x": np.ones((2, 8), np.float32)}, placement={"second": "host"}
        )
        self.assertEqual(get_stage_placements(session), ["device", "host", "device"])

    @parameterized.parameters(
        ({"reshap": "host"}, "Did you mean 'reshape'"), ({"reshape": "gpu"}, "'host', 'device'")
    )
    def test_invalid_placement_option_is_rejected(self, pins, message):
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, message):
            jaxort.InferenceSession(SPLIT_HEADS, placement=pins)

    def test_mutated_shape_feed_selects_matching_program(self):
        graph = """(float[12] x, int64[1] n) => (y) {
            [join] s = Concat<axis = 0>(n, rest)  y = Reshape(x, s)
        }"""
        session = jaxort.InferenceSession(models.parse_model(graph, rest=np.array([-1])))
        self.assertEqual(session.placement()["join"].where, "host")
        n = np.zeros(1, np.int64)
        for row_count in (2, 3, 2):
            n[0] = row_count
            self.assertEqual(
                session.run(None, {"x": np.ones(12, np.float32), "n": n})[0].shape,
                (row_count, 12 // row_count),
            )
        self.assertLen(models.get_executables(session), 2)

    def test_device_computed_size_ends_stage(self):
        graph = """(int64[N] mask, float[N] x) => (y, size) {
            size = Shape(x)  e = Exp(x)  [count] n = ReduceSum(mask)  y = Slice(e, start, n)
        }"""
        model = models.parse_model(graph, start=np.array([0]))
        session = jaxort.InferenceSession(model)
        self.assertIn("ends a stage", session.placement()["count"].reason)
        for count in (3, 0, 5):
            feeds = {
                "mask": (np.arange(5) < count).astype(np.int64),
                "x": np.arange(5, dtype=np.float32),
            }
            for actual, expected in zip(
                session.run(None, feeds), models.run_onnxruntime(model, feeds), strict=True
            ):
                models.assert_close(actual, expected)

    def test_unbounded_and_float16_nodes_move_to_host_only_for_shapes(self):
        graph = """(float[N] x) => (positions, halves, y) {
            n = Size(x)  [range] positions = Range(zero, n, one)  [half] halves = Cast<to = 10>(n)
            s = Shape(x)  r = Shape(s)  [ones] ones = ConstantOfShape<value = int64[1] {1}>(r)
            t = Mul(ones, s)  y = Expand(x, t)
        }"""
        session = models.assert_agrees(
            models.parse_model(graph, zero=np.int64(0), one=np.int64(1)),
            {"x": np.ones(3, np.float32)},
        )
        self.assertEqual(
            get_device_node_names(session) & {"range", "half", "ones"}, {"range", "half"}
        )
