import pathlib
import subprocess
import sys
import tempfile
import textwrap

from absl.testing import parameterized

from tests import models

CHECKS = """
    import importlib.metadata, importlib.util
    import onnxruntime, onnxruntime.backend
    from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, InvalidArgument
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    assert onnxruntime.InferenceSession is InferenceSession is jaxort.InferenceSession
    assert InvalidArgument is jaxort.errors.InvalidArgument
    assert onnxruntime.backend.prepare == jaxort.backend.prepare
    assert importlib.util.find_spec("onnxruntime").origin == "jaxort"
    for version in onnxruntime.__version__, importlib.metadata.version("onnxruntime"):
        assert tuple(map(int, version.split(".")[:2])) >= (1, 23)
"""


class PatchTest(parameterized.TestCase):
    def test_patch_without_onnxruntime_installed(self):
        """Patches the import finders so that onnxruntime appears not to be installed."""
        models.run_python(
            """
    import importlib.machinery, importlib.metadata, importlib.util, jaxort
    finder = importlib.machinery.PathFinder
    find, search = finder.find_spec, importlib.metadata.MetadataPathFinder._search_paths
    finder.find_spec = lambda name, *rest: None if name == "onnxruntime" else find(name, *rest)
    importlib.metadata.MetadataPathFinder._search_paths = lambda *_: []
    assert importlib.util.find_spec("onnxruntime") is None
    jaxort.patch_onnxruntime()
    jaxort.patch_onnxruntime()"""
            + CHECKS
        )

    @parameterized.parameters("pass", "import onnxruntime.quantization")
    def test_onnxruntime_tools_work_after_patch(self, preamble):
        models.run_python(
            f"""
    {preamble}
    import jaxort, numpy as np
    jaxort.patch_onnxruntime()"""
            + CHECKS
            + """
    from onnxruntime.quantization import calibrate, matmul_nbits_quantizer
    from onnxruntime.transformers import optimizer
    from tests import models
    assert calibrate.onnxruntime is onnxruntime
    graph = "(float[1, 32] x) => (y) { y = MatMul(x, w) }"
    model = models.parse_model(graph, w=np.eye(32, dtype="f"))
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(model, block_size=32)
    quantizer.process()
    (y,) = InferenceSession(quantizer.model.model).run(None, {"x": np.ones((1, 32), "f")})
    assert np.allclose(y, 1, atol=0.01)
"""
        )

    @parameterized.parameters((["script.py"],), (["-m", "script"],))
    def test_command_line_runs_patched_program(self, program):
        directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        source = """
            import sys, onnxruntime, neighbour
            print(__name__, onnxruntime.InferenceSession.__module__.split(".")[0], *sys.argv[1:])
            sys.exit(3)
        """
        (directory / "script.py").write_text(textwrap.dedent(source))
        (directory / "neighbour.py").touch()
        command = [sys.executable, "-m", "jaxort.patch", *program, "-m", "--help", "x"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)
        self.assertEqual(
            (result.returncode, result.stdout, result.stderr),
            (3, "__main__ jaxort -m --help x\n", ""),
        )
