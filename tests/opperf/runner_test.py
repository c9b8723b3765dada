import os
import pathlib
import subprocess
import sys
from unittest import mock

from absl.testing import parameterized

import jaxort
from jaxort import errors, opperf
from jaxort.benchmarking import baseline, timing
from jaxort.opperf import runner
from jaxort.ops import registry


def run_small_cases(*arguments, **options):
    defaults = {"size": "small", "warmup": 0, "runs": 1}
    return opperf.run_performance_test(*arguments, **defaults | options)


class RunnerTest(parameterized.TestCase):
    def test_public_names(self):
        self.assertIs(jaxort.opperf, opperf)
        self.assertCountEqual(
            opperf.__all__,
            [
                "Comparison",
                "Results",
                "Row",
                "categories",
                "compare",
                "load",
                "run_performance_test",
            ],
        )

    def test_opperf_is_imported_lazily(self):
        program = """if True:
            import sys, jaxort
            assert "jaxort.opperf" not in sys.modules
            jaxort.opperf.categories()
            assert not {"matplotlib", "onnxruntime"} & sys.modules.keys()"""
        process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        self.assertEqual(process.returncode, 0, process.stderr)

    def test_forward_and_backward(self):
        results = run_small_cases(
            ["Sum", "MatMul", "ArgMax", "QLinearAdd"], run_backward=True, runs=3
        )
        for row in results.rows:
            self.assertTrue(row.agrees, row)
            self.assertTrue(0 < row.p50_ms <= row.p90_ms <= row.p99_ms)
            self.assertGreater(min(row.speedup, row.onnxruntime_ms), 0)
            self.assertIsNotNone(row.compile_ms)
        self.assertEqual(
            [bool(row.backward_ms) for row in results.rows], [True, True, False, False]
        )
        self.assertGreaterEqual(results.rows[0].peak_memory_bytes, 9 * 32 * 32 * 4)
        self.assertEqual(results.summary()[-1]["cases"], 4)

    def test_runtimes_alternate_and_ratios_are_per_round(self):
        # The first call, a trial call of each runtime, then both runtimes in each of three rounds.
        seconds = iter([100, 7, 7, 1, 2, 2, 20, 10, 30])
        with mock.patch.object(timing, "time_call", lambda call: (next(seconds), call())):
            (row,) = run_small_cases("Neg", runs=3).rows
        self.assertEqual(
            (row.speedup, row.p50_ms, row.onnxruntime_ms, row.compile_ms), (3, 2000, 20000, 98000)
        )

    @parameterized.parameters((0.001, None, 25), (1.0, None, 5), (1.0, 7, 7))
    def test_slow_calls_reduce_default_call_count(self, seconds, runs, expected):
        with mock.patch.object(timing, "time_call", lambda call: (seconds, call())):
            self.assertEqual(run_small_cases("Neg", runs=runs).rows[0].runs, expected)

    def test_failure_is_recorded_in_row(self):
        results = run_small_cases(
            "Add", [{"shapes": [(2,), (3,)]}, {"shapes": [(2,), (1,)]}], dtype="int32"
        )
        self.assertEqual([row.fault for row in results.rows], ["failed", None])
        self.assertIn("Add", results.rows[0].failure)
        self.assertFalse(results.is_good)

    def test_incorrect_result_is_excluded_from_summary(self):
        incorrect_operators = [registry.Operator("Sinh", lambda x: x)]
        with mock.patch.dict(registry.OPERATORS, {("", "Sinh"): incorrect_operators}):
            results = run_small_cases("Sinh")
        self.assertEqual((results.rows[0].fault, results.summary()), ("WRONG", []))
        self.assertFalse(results.is_good)

    def test_random_outputs_are_not_checked(self):
        (row,) = run_small_cases("RandomUniformLike").rows
        self.assertEqual((row.agrees, row.fault, bool(row.speedup)), (None, None, True))

    def test_case_unsupported_by_onnxruntime_has_no_speedup(self):
        with mock.patch.object(
            baseline, "create_runner", side_effect=errors.Fail("no such kernel")
        ):
            results = run_small_cases("Neg")
        self.assertEqual((results.rows[0].speedup, results.is_good), (None, True))
        self.assertIn("no such kernel", str(results))

    def test_without_onnxruntime(self):
        with mock.patch.dict(sys.modules, onnxruntime=None):
            results = run_small_cases("Neg")
        self.assertGreater(results.rows[0].p50_ms, 0)
        self.assertNotIn("onnxruntime", results.to_markdown())

    def test_the_disk_cache_is_not_used(self):
        directory = self.create_tempdir().full_path
        with mock.patch.dict(os.environ, JAXORT_CACHE_MB="64", JAXORT_CACHE_DIR=directory):
            run_small_cases("Neg", run_backward=True)
        self.assertEmpty(list(pathlib.Path(directory).iterdir()))

    @parameterized.parameters(
        ({"ops": ["Neg", "argmax"]}, "Did you mean 'ArgMax'"),
        ({"ops": "Loop"}, "subgraph"),
        ({"ops": ""}, "no operator"),
        ({"ops": "Conv", "inputs": {"stride": 2}}, "strides"),
        ({"ops": "Neg", "inputs": {"shapes": (2, 3)}}, "shapes must"),
        ({"ops": "Neg", "inputs": {"shapes": [(-1,)]}}, "shapes must"),
        ({"ops": "Neg", "inputs": [(2, 3)]}, "inputs must"),
        ({"size": "huge"}, "size must"),
        ({"dtype": "real"}, "not a numeric type"),
        ({"runs": 0}, "runs must"),
        ({"kernels": "fast"}, "kernels must"),
        ({"provider": "TPUExecutionProvider"}, "not among"),
    )
    def test_invalid_arguments_raise_before_measuring(self, options, message):
        with (
            mock.patch.object(runner._Runner, "measure_case", self.fail),
            self.assertRaisesRegex(errors.InvalidArgument, message),
        ):
            run_small_cases(**options)
