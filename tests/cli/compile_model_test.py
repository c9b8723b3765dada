import contextlib
import io
import json
import os
from unittest import mock

import onnx
from absl.testing import parameterized

from jaxort import cli
from jaxort.pallas_cpu.codegen import targets
from tests import models
from tests.runtime.program_cache_test import LINEAR


class CompileModelTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.path = os.path.join(self.create_tempdir(), "model.onnx")
        self.directory = os.path.join(self.create_tempdir(), "cache")
        onnx.save(LINEAR, self.path)

    def run_compile(self, options):
        """Returns the exit code and the output."""
        command = ["compile", self.path, "--cache-dir", self.directory, "--device", "cpu"]
        with (
            contextlib.redirect_stdout(output := io.StringIO()),
            contextlib.redirect_stderr(output),
        ):
            try:
                exit_code = cli.main([*command, *options.split()])
            except SystemExit as error:
                exit_code = error.code
        return exit_code, output.getvalue()

    def test_process_on_one_core_compiles_nothing_in_range(self):
        environment = dict(os.environ)
        exit_code, output = self.run_compile("--size x=1x3,33-40x7 --threads 8 --json")
        self.assertEqual(exit_code, 0, output)
        report = json.loads(output)
        self.assertEqual((report["threads"], report["max_shapes"]), (8, {"x": [1, 40, 7]}))
        self.assertEqual(dict(os.environ), environment)
        source = f"""
            import os
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            from tests.runtime.disk_cache_test import count_compilations, jaxort
            cache = jaxort.CacheConfig(directory={self.directory!r}, max_bytes=2**24)
            print(count_compilations(3, 33, 37, 40, cache=cache))
        """
        self.assertEqual(models.run_python(source).strip(), "0")

    @parameterized.parameters(
        ("--size x=8-1", "ascending range"),
        ("--size x=1-99999999999999999999", "of at most"),
        ("--size 1-8", "not of the form"),
        ("--size missing=1-8", "which the model lacks"),
        ("--target pentium", "must be one of"),
    )
    def test_invalid_argument_is_reported(self, options, message):
        exit_code, output = self.run_compile(options)
        self.assertEqual(exit_code, 2)
        self.assertIn(message, output)

    def test_target_that_host_lacks_is_rejected(self):
        name = next(t.name for t in targets.TARGETS if t not in targets.detect_host_targets())
        exit_code, output = self.run_compile(f"--target {name}")
        self.assertEqual(exit_code, 2)
        self.assertIn("needs a CPU that supports the target", output)
        self.assertFalse(os.path.exists(self.directory))

    def test_write_failure_is_reported(self):
        with mock.patch.object(os, "replace", side_effect=OSError("No space left")):
            exit_code, output = self.run_compile("")
        self.assertEqual((exit_code, os.listdir(self.directory)), (2, []))
        self.assertIn("No space left", output)
