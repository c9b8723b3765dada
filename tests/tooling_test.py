import ast
import pathlib

import numpy as np
from absl.testing import absltest

import jaxort
from jaxort import errors, tooling
from tests import models

GRAPH = "(float[N, 4] x) => (y) { [negate] y = Neg(x) }"
FEEDS = {"x": np.ones((3, 4), np.float32)}


class ToolingTest(absltest.TestCase):
    def test_describe_model_infers_outputs_and_stages(self):
        info = tooling.describe_model(models.parse_model(GRAPH))
        self.assertEqual((info.outputs[0].type, info.outputs[0].shape), ("tensor(float)", ("N", 4)))
        self.assertEqual(info.stages, [("device", ("negate",))])

    def test_record_profile_stops_after_block(self):
        session = jaxort.InferenceSession(models.parse_model(GRAPH).SerializeToString())
        with tooling.SessionInspector(session).record_profile() as events:
            session.run(None, FEEDS)
        session.run(None, FEEDS)
        self.assertEqual([event["name"] for event in events].count("model_run"), 1)

    def test_unknown_provider_or_operator_raises(self):
        with self.assertRaisesRegex(errors.InvalidArgument, "provider must be"):
            tooling.describe_model(models.parse_model(GRAPH), "cpu")
        with self.assertRaisesRegex(errors.NotImplemented, "'Absent'"):
            tooling.get_operator_schema("", "Absent", 21)

    def test_tools_import_only_public_modules(self):
        root = pathlib.Path(jaxort.__file__).parent
        packages = {"cli", "benchmarking", "opperf"}
        allowed = {*packages, *jaxort.__all__, "tooling", "typing"}
        imported = set()
        for path in (path for package in packages for path in (root / package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    imported.update(prefix + alias.name for alias in node.names)
        submodules = {name.split(".")[1] for name in imported if name.startswith("jaxort.")}
        self.assertIn("tooling", submodules)
        self.assertContainsSubset(submodules, allowed)
