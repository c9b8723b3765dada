"""Tests of models and feeds that exceed resource limits."""

import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import onnx
from absl.testing import parameterized
from onnx import helper

import jaxort
from jaxort import errors, host_resources, limits
from jaxort.lowering import partitioner
from tests import models

X = {"x": np.float32([1, 2])}


def make_nested_ifs(depth):
    """Builds from the outermost graph inwards, since protobuf cannot copy a deep message."""
    model = models.parse_model("(float[2] x, bool c) => (y0) {}")
    graph = model.graph
    for level in range(depth):
        else_branch = helper.make_graph(
            [helper.make_node("Abs", ["x"], [f"a{level}"])], "else", [], []
        )
        else_branch.output.add(name=f"a{level}")
        graph.node.append(helper.make_node("If", ["c"], [f"y{level}"], else_branch=else_branch))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.append(helper.make_node("Neg", ["x"], [f"y{depth}"]))
    return model


def make_model_with_functions(count, get_callees):
    """Function `i` calls the functions with indices `get_callees(i)`, or else negates."""
    model = models.parse_model("(float[2] x) => (y) { y = custom.F0(x) }")
    for i in range(count):
        calls = [(f"F{j}", "custom") for j in get_callees(i) if j < count] or [("Neg", "")]
        body = [
            helper.make_node(op_type, [f"v{k}"], [f"v{k + 1}"], domain=domain)
            for k, (op_type, domain) in enumerate(calls)
        ]
        model.functions.append(
            helper.make_function(
                "custom", f"F{i}", ["v0"], [f"v{len(calls)}"], body, model.opset_import
            )
        )
    return model


def make_chain_model(op_type, length, *others, **initializers):
    body = " ".join(f"v{i + 1} = {op_type}({', '.join([f'v{i}', *others])})" for i in range(length))
    return models.parse_model(f"(float[2] v0) => (v{length}) {{ {body} }}", **initializers)


INFINITE_LOOP = """(float[2] x) => (y) {
    y = Loop<body = b (int64 i, bool go, float[2] v) => (go_on, w) {
        go_on = Identity(go)  w = Cos(v)
    }>("", yes, x)
}"""


class LimitsTest(parameterized.TestCase):
    def test_max_nesting_depth_runs(self):
        session = jaxort.InferenceSession(
            make_nested_ifs(limits.MAX_NESTING_DEPTH).SerializeToString()
        )
        self.assertEqual(session.run(None, X | {"c": True})[0].tolist(), [-1, -2])

    @parameterized.parameters(limits.MAX_NESTING_DEPTH + 1, 60, 2000)
    def test_excessive_nesting_raises(self, depth):
        model = make_nested_ifs(depth)
        for source in [model, model.SerializeToString()] if depth < 100 else [model]:
            with self.assertRaisesRegex(errors.Error, "nest more than 30 deep"):
                jaxort.InferenceSession(source)

    def test_function_recursion_and_size_limits(self):
        session = jaxort.InferenceSession(
            make_model_with_functions(limits.MAX_NESTING_DEPTH, lambda i: [i + 1])
        )
        self.assertEqual(session.run(None, X)[0].tolist(), [-1, -2])
        for count, calls, message in (
            (1, lambda i: [0], "recursive"),
            (3, lambda i: [(i + 1) % 3], "recursive"),
            (2000, lambda i: [i + 1], "nest more than 30 deep"),
            (25, lambda i: [i + 1] * 9, "over 1,000,000 nodes"),
        ):
            with self.assertRaisesRegex(errors.InvalidGraph, message):
                jaxort.InferenceSession(make_model_with_functions(count, calls))

    @parameterized.product(
        body=[
            "[big] y = ConstantOfShape(n)",
            "[big] a = ConstantOfShape(n)  y = ReduceSum(a)",
            "[big] y = Expand(one, n)",
            "[big] y = Tile(one, n)",
            "last = Squeeze(n)  [big] y = Range(zero, last, step)",
            "pads = Concat<axis = 0>(n, n)  [big] y = Pad(one, pads)",
        ],
        placement=[None, {"big": "host"}],
    )
    def test_oversized_tensor_raises(self, body, placement):
        constants = {"one": np.float32([1]), "zero": 0, "step": 1}
        model = models.parse_model(f"(int64[1] n) => (y) {{ {body} }}", **constants)
        session = jaxort.InferenceSession(model, placement=placement)
        before = [session.run(None, {"n": [n]}) for n in (3, 4)]
        with self.assertRaisesRegex(errors.Fail, "'big'.*(GB|TiB)"):
            session.run(None, {"n": [10**13]})
        np.testing.assert_array_equal(session.run(None, {"n": [3]})[0], before[0][0])

    @parameterized.parameters("Add", "MatMul")
    def test_oversized_weight_raises(self, op_type):
        column = np.ones((10**6, 1), np.float32)
        model = models.parse_model(
            f"() => (y) {{ [big] y = {op_type}(a, b) }}", a=column, b=column.T
        )
        with self.assertRaisesRegex(errors.Fail, "'big'"):
            jaxort.InferenceSession(model)

    def test_session_survives_allocation_failure(self):
        models.run_python("""
            import resource, psutil, jaxort
            from tests import models
            graph = "(float[1] x, int64[1] n) => (y) { y = Expand(x, n) }"
            model = models.parse_model(graph)
            session = models.create_session(model, providers=["CPUExecutionProvider"])
            session.run(None, {"x": [1], "n": [3]})
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, -1))
            try:
                session.run(None, {"x": [1], "n": [2**29]})
            except jaxort.errors.Error:
                assert session.run(None, {"x": [1], "n": [3]})[0].tolist() == [1, 1, 1]
            else:
                raise SystemExit("The allocation succeeded.")
        """)

    def test_oversized_peak_memory_raises(self):
        self.enter_context(
            mock.patch.object(host_resources, "get_host_memory_bytes", lambda: 10**7)
        )
        model = models.parse_model(
            "(float[1] x) => (a, b) { a = Expand(x, n)  [last] b = Neg(a) }", n=[2 * 10**6]
        )
        with self.assertRaisesRegex(errors.Fail, "'last' need .* at once"):
            jaxort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, {"x": [1]})

    def test_deep_chain_does_not_overflow_stack(self):
        session = jaxort.InferenceSession(make_chain_model("Gather", 501, "i", i=[1, 0]))
        self.assertEqual(session.run(None, {"v0": X["x"]})[0].tolist(), [2, 1])

    def test_long_graph_is_partitioned(self):
        self.enter_context(
            mock.patch.multiple(partitioner, _MAX_UNSPLIT_STEPS=30, _MAX_PARTITION_STEPS=10)
        )
        for length, program_count in (30, 1), (35, 4):
            session = jaxort.InferenceSession(
                make_chain_model("MatMul", length, "w", w=2 * np.eye(2, dtype="f"))
            )
            self.assertEqual(session.run(None, {"v0": X["x"]})[0][0], 2**length)
            self.assertLen(models.get_executables(session), program_count)

    def test_int64_min_divided_by_minus_one(self):
        for op_type, expected in ("Div", -(2**63)), ("Mod", 0):
            for fed in (None, (0,), ()):
                self.assertEqual(models.run_node(op_type, [[-(2**63)], [-1]], fed=fed), [expected])

    def test_terminate_stops_nested_loops(self):
        body = "w0 = Cos(v0)"
        for i in range(4):
            body = f"""w{i + 1} = Loop<body = b
                (int64 i{i}, bool go{i}, float[2] v{i}) => (on{i}, w{i}) {{
                on{i} = Identity(go{i})  {body} }}>(n, yes, v{i + 1})"""
        session = jaxort.InferenceSession(
            models.parse_model(f"(float[2] v4) => (w4) {{ {body} }}", n=1000, yes=True)
        )
        options = jaxort.RunOptions()
        threading.Timer(2, setattr, (options, "terminate", True)).start()
        with self.assertRaisesRegex(errors.Fail, "terminate"):
            session.run(None, {"v4": X["x"]}, options)

    def test_sigint_stops_infinite_loop(self):
        source = f"""if True:
            import os, signal, threading, jaxort
            from tests import models
            signal.signal(signal.SIGINT, signal.default_int_handler)
            session = jaxort.InferenceSession(models.parse_model({INFINITE_LOOP!r}, yes=True))
            threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)).start()
            session.run(None, {{"x": [1, 2]}})
        """
        result = subprocess.run(
            [sys.executable, "-c", source], capture_output=True, text=True, timeout=120
        )
        self.assertEqual(result.returncode, -signal.SIGINT, result.stderr)
