"""Checks, in new processes, what `import jaxort` and a cached start do without."""

import pathlib
import subprocess
import sys
import tempfile
import textwrap

import numpy as np
import onnx
from absl.testing import absltest

import jaxort
from tests import models

GRAPH = """(float[n, 512] x) => (float[n, 640] y) {
    product = MatMul (x, w) rectified = Relu (product) y = Softmax (rectified)
}"""
COMPILER_MODULES = (
    "google.protobuf",
    "jax.experimental.pallas",
    "jaxort.interpreter.program",
    "jaxort.jaxpr_passes",
    "jaxort.ops.catalog",
    "jaxort.pallas_cpu.lowering",
    "jaxort.passes",
    "onnx",
    "onnx_ir",
    "psutil",
    "scipy",
    "sympy",
    "tqdm",
)
PREAMBLE = f"""
import sys
import numpy as np
import jaxort

def list_compiler_modules():
    return [name for name in {COMPILER_MODULES} if name in sys.modules]

def create_session(**options):
    cache = jaxort.CacheConfig(directory="cache", max_bytes=2**30)
    providers = ["CPUExecutionProvider"]
    return jaxort.InferenceSession("model.onnx", providers=providers, cache=cache, **options)

def check_session(session, row_count):
    (y,) = session.run(None, {{"x": np.load("x.npy")[:row_count]}})
    np.testing.assert_allclose(y, np.load("y.npy")[:row_count], rtol=1e-3, atol=1e-7)
"""


class StartupTest(absltest.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.directory = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        rng = np.random.default_rng(0)
        w, x = (rng.standard_normal(shape, np.float32) / 4 for shape in [(512, 640), (3, 512)])
        onnx.save(models.parse_model(GRAPH, w=w), cls.directory / "model.onnx")
        exponentials = np.exp(np.maximum(x @ w, 0))
        np.save(cls.directory / "x.npy", x)
        np.save(cls.directory / "y.npy", exponentials / exponentials.sum(1, keepdims=True))
        cls.run_script('check_session(create_session(compilation="blocking"), 2)')

    @classmethod
    def run_script(cls, script):
        root = str(pathlib.Path(jaxort.__file__).parents[1])
        source = f"import sys; sys.path.insert(0, {root!r})" + PREAMBLE + textwrap.dedent(script)
        command = [sys.executable, "-c", source]
        return subprocess.check_output(command, cwd=cls.directory, text=True, timeout=120)

    def test_import_and_cached_start_do_not_import_the_compiler(self):
        output = self.run_script("""
            print(list_compiler_modules())
            session = create_session(compilation="background")
            check_session(session, 2)
            print(list_compiler_modules())
            check_session(session, 3)  # No program has this size, so the plan is traced.
            print("jaxort.ops.catalog" in sys.modules, "onnx" in sys.modules)
        """)
        self.assertEqual(output.splitlines(), ["[]", "[]", "True False"])

    def test_cached_start_runs_neither_llvm_nor_xla_compilation(self):
        output = self.run_script("""
            import jax
            from jaxort.pallas_cpu.codegen import compiler

            events = []
            jax.monitoring.register_event_duration_secs_listener(
                lambda event, *_, **__: events.append(event)
            )
            compiler.compile_to_object = lambda *_: events.append("llvm")
            check_session(create_session(compilation="blocking"), 2)
            print(events)
        """)
        self.assertEqual(output, "[]\n")

    def test_builtin_operator_cannot_be_replaced_before_any_model_is_loaded(self):
        output = self.run_script("""
            try:
                jaxort.register_op("Relu")(lambda x: x)
            except jaxort.errors.InvalidArgument as error:
                print(error)
        """)
        self.assertIn("jaxort has its own Relu", output)

    def test_public_names_are_listed_and_resolve(self):
        self.assertContainsSubset(jaxort.__all__, dir(jaxort))
        self.assertEqual(jaxort.load.__module__, "jaxort.model")
        with self.assertRaisesRegex(AttributeError, "'jaxort' has no attribute 'missing'"):
            _ = jaxort.missing
