import concurrent.futures
import contextlib
import io
import json
import os
import pathlib
import sys
from unittest import mock

import numpy as np
import onnx
from absl.testing import parameterized

from jaxort import cli
from jaxort.ops import registry
from tests import models

GRAPH = """(float[N, 4] x, int64[N] ids) => (float[N, 4] file, int64[2] shape) {
    [dense] a = MatMul(x, w)  [act] b = Relu(a)  [lookup] c = Gather(w, ids)
    [wave] d = Sinh(c)  [sum] file = Add(b, d)  [size] shape = Shape(x)
}"""
W, X, IDS = np.eye(4, dtype=np.float32), np.ones((3, 4), np.float32), np.array([0, 1, 2])


class CommandsTest(parameterized.TestCase):
    def setUp(self):
        self.enter_context(contextlib.chdir(self.create_tempdir().full_path))
        onnx.save(models.parse_model(GRAPH, w=W), "model.onnx")

    def run_command(self, command, exit_code=0):
        with (
            contextlib.redirect_stdout(output := io.StringIO()),
            contextlib.redirect_stderr(output),
        ):
            self.assertEqual(cli.main(command.split()), exit_code, output.getvalue())
        return output.getvalue()

    def run_json_command(self, command, exit_code=0):
        return json.loads(
            self.run_command(f"{command} --json", exit_code), parse_constant=self.fail
        )

    @parameterized.parameters(
        "-i x.npy -i ids.npy", "-i ids=ids.npy -i x.npy", "-i all.npz", "-i ids.pb -i x.pb"
    )
    def test_run_reads_each_file_format(self, inputs):
        for name, x in {"x": X, "ids": IDS}.items():
            np.save(name, x)
            onnx.save_tensor(onnx.numpy_helper.from_array(x, name), f"{name}.pb")
        np.savez("all", x=X, ids=IDS)
        self.assertRegex(
            self.run_command(f"run model.onnx {inputs} -o out.npz"), r"file +float32 +\[3, 4\]"
        )
        with np.load("out.npz") as saved:
            models.assert_close(saved["file"], X + np.sinh(W[IDS]))

    def test_input_path_may_contain_an_equals_sign(self):
        os.mkdir("run=1")
        np.save("run=1/x.npy", X)
        for option in "x=run=1/x.npy", "run=1/x.npy":
            self.assertEqual(
                self.run_json_command(f"run model.onnx -i {option}")["outputs"][0]["shape"], [3, 4]
            )

    def test_run_saves_a_single_output_as_npy(self):
        self.assertIn("Save them as .npz", self.run_command("run model.onnx -o y.npy", 2))
        onnx.save(models.parse_model("(float[3, 4] x) => (y) { y = Neg(x) }"), "model.onnx")
        np.save("x", X)
        self.run_command("run model.onnx -i x.npy -o y.npy")
        models.assert_close(np.load("y.npy"), -X)

    def test_errors_name_the_invalid_argument(self):
        np.save("x", X)
        pathlib.Path("x.csv").write_text("1,2,3,4")
        self.assertIn("not a .npy, .npz or .pb", self.run_command("run model.onnx -i x.csv", 2))
        for size in "N=5", "x=5x4":
            self.assertIn(
                "but -i has", self.run_command(f"run model.onnx -i x.npy --size {size}", 2)
            )
        with self.assertRaises(SystemExit):
            self.run_command("check model.onnx --tolerance=-1")

    def test_check_tolerates_onnxruntime_int8_activations(self):
        rng = np.random.default_rng(0)
        inputs = [
            np.ones((4, 256), "f"),
            models.sample_array(rng, (64, 8, 16), np.uint8),
            np.ones((64, 8), "f"),
        ]
        attributes = {"K": 256, "N": 64, "block_size": 32, "accuracy_level": 4}
        model, _ = models.make_node_model(
            "MatMulNBits", inputs, fed=[0], domain="com.microsoft", **attributes
        )
        onnx.save(model, "model.onnx")
        self.assertTrue(self.run_json_command("check model.onnx")["agrees"])

    def test_run_writes_into_a_pipe(self):
        os.mkfifo("pipe")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            content = pool.submit(pathlib.Path("pipe").read_bytes)
            self.run_command("run model.onnx -o pipe")
        self.assertCountEqual(np.load(io.BytesIO(content.result())), ["file", "shape"])

    def test_run_generates_missing_inputs(self):
        np.save("x", X * np.nan)
        for options, rows in (
            ("", 1),
            ("--size N=5", 5),
            ("--size x=2x4 --size ids=2", 2),
            ("-i x.npy", 3),
        ):
            self.assertEqual(
                self.run_json_command(f"run model.onnx {options}")["outputs"][0]["shape"], [rows, 4]
            )

    def test_run_saves_strings_maps_and_bfloat16(self):
        graph = """(float[1, 2] x) => (text, maps, narrow) {
            text = Cast<to = 8>(x)  narrow = Cast<to = 16>(x)
            maps = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(x)
        }"""
        onnx.save(models.parse_model(graph), "model.onnx")
        self.run_command("run model.onnx -o out.npz")
        with np.load("out.npz") as saved:
            self.assertEqual(saved["maps.keys"].tolist(), ["a", "b"])
            models.assert_close(saved["text"].astype("f"), saved["maps.values"])
            models.assert_close(saved["narrow"], saved["maps.values"], 1e-2)

    @parameterized.parameters(
        ("run absent.onnx", "absent.onnx"),
        ("inspect model.onnx --device tpu", "no device tpu"),
        ("run model.onnx -i absent.npy", "absent.npy"),
        ("run model.onnx -i model.onnx", "holds no tensors"),
        ("run model.onnx --size n=2", "--size names .*'n'"),
        ("run model.onnx --size N=99999999999999", "GB"),
        ("bench model.onnx --size x=2x3", "must have shape"),
        ("run model.onnx -o absent/out.npz", "Cannot write"),
        ("opperf Nothing", "no operator"),
        ("opperf -o absent/out.json", "Cannot write"),
        ("opperf -o out.txt", "suffix"),
        ("opperf --load absent.json", "absent.json"),
        ("opperf --compare model.onnx model.onnx", "holds no results"),
    )
    def test_errors_exit_with_code_2(self, command, message):
        self.assertRegex(self.run_command(command, 2), f"^jaxort: .*{message}")

    def test_inspect_reports_inputs_placement_stages_and_kernels(self):
        report = self.run_json_command("inspect model.onnx")
        self.assertEqual(
            report["inputs"][0], {"name": "x", "type": "tensor(float)", "shape": ["N", 4]}
        )
        self.assertIn(
            {"node": "size", "where": "host", "reason": "reads only a shape"}, report["placement"]
        )
        self.assertEqual([stage["where"] for stage in report["stages"]], ["device"])
        self.assertEqual(report["kernels"], [{"operator": "MatMul", "steps": 1, "fused_nodes": 2}])
        self.assertRegex(self.run_command("inspect model.onnx --nodes"), "lookup +device")

    def test_inspect_lists_missing_operators_and_escapes_names(self):
        model = models.parse_model("(float[1] x) => (y) { a = Warp(x)  y = custom.Weft(a) }")
        model.graph.node[0].name = "\x1b[2J\nevil"
        onnx.save(model, "model.onnx")
        self.assertLen(self.run_json_command("inspect model.onnx", 1)["missing_operators"], 2)
        for text in (
            self.run_command("inspect model.onnx", 1),
            self.run_command("run model.onnx", 2),
        ):
            self.assertIn(r"\x1b[2J\nevil", text)

    def test_check_names_the_first_node_that_differs(self):
        self.assertTrue(self.run_json_command("check model.onnx")["agrees"])
        incorrect_operators = [registry.Operator("Sinh", lambda x: x)]
        with mock.patch.dict(registry.OPERATORS, {("", "Sinh"): incorrect_operators}):
            self.assertEqual(
                self.run_json_command("check model.onnx", 1)["first_difference"]["node"], "wave"
            )
            self.assertRegex(self.run_command("check model.onnx", 1), "wave +Sinh")
            self.run_command("check model.onnx --tolerance 0.5")

    def test_check_rejects_patched_onnxruntime(self):
        with mock.patch.dict(sys.modules, onnxruntime=mock.Mock(is_jaxort=True)):
            self.assertIn("patched", self.run_command("check model.onnx", 2))

    def test_bench_reports_metrics_of_both_runtimes(self):
        options = "--runs 23 --compare onnxruntime --conv-algo-search heuristic --precision float32"
        report = self.run_json_command(f"bench model.onnx {options}")
        for row in report["jaxort"], report["onnxruntime"]:
            self.assertEqual(row["calls"], 23)
            self.assertTrue(0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"])
            self.assertContainsSubset(["first_call_s", "calls_per_s", "memory_mb"], row)
        self.assertLess(report["error"], 1e-5)
        self.assertIn("p99 ms", self.run_command("bench model.onnx --seconds 0.1"))

    def test_profile_reports_nodes_and_writes_trace(self):
        rows = self.run_json_command("profile model.onnx --runs 3 --trace trace.json")["rows"]
        self.assertAlmostEqual(sum(row["percent"] for row in rows), 100)
        self.assertContainsSubset(
            ["dense", "act", "wave"], {n for row in rows for n in (row["node"], *row["fused"])}
        )
        events = json.loads(pathlib.Path("trace.json").read_text())
        self.assertEqual(sum(event["name"] == "model_run" for event in events), 3)
        self.assertIn("MatMul", self.run_command("profile model.onnx --by operator"))

    def test_opperf_runs_saves_loads_and_compares_custom_cases(self):
        options = "--shapes 4x5 --shapes 6x7 --set k=[2] --set axis=1 --dtype float64 --runs 1"
        rows = self.run_json_command(f"opperf TopK {options} -o a.json -o a.md")["rows"]
        self.assertEqual(
            [(row["inputs"], row["attributes"], row["agrees"]) for row in rows],
            [("float64(4x5) 2", "axis=1", True), ("float64(6x7) 2", "axis=1", True)],
        )
        self.assertIn("| TopK", pathlib.Path("a.md").read_text())
        self.assertEqual(self.run_json_command("opperf --load a.json")["rows"], rows)
        self.assertRegex(
            self.run_command("opperf --compare a.json a.json -o a.png"), "all +2 +1 +1"
        )
        self.assertStartsWith(pathlib.Path("a.png").read_bytes(), b"\x89PNG")
        self.assertIn("sorting: TopK ArgMax ArgMin", self.run_command("opperf --list"))

    def test_opperf_exits_with_code_1_for_incorrect_result(self):
        incorrect_operators = [registry.Operator("Sinh", lambda x: x)]
        with mock.patch.dict(registry.OPERATORS, {("", "Sinh"): incorrect_operators}):
            self.assertIn("WRONG", self.run_command("opperf Sinh --size small --runs 1", 1))
