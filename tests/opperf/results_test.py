import dataclasses
import pathlib
from xml.etree import ElementTree

from absl.testing import parameterized

from jaxort import errors, opperf

# The format of the first release. Never change this text: later releases must load it.
VERSION_1 = """{
 "format": "jaxort.opperf",
 "version": 1,
 "environment": {"jaxort": "1.32.0", "provider": "CPUExecutionProvider", "runs": 25},
 "summary": [{"category": "all", "cases": 2, "geometric_mean": 4.0, "least": 2.0}],
 "rows": [
  {"operator": "TopK", "variant": "sort", "category": "sorting", "size": "large",
   "inputs": "float32(1024x1024) 1024", "attributes": "axis=0 largest=0",
   "runs": 25, "p50_ms": 4.0, "p90_ms": 5.0, "p99_ms": 6.0, "backward_ms": 9.5, "compile_ms": 80.0,
   "peak_memory_bytes": 16777216, "onnxruntime_ms": 32.0, "speedup": 8.0, "difference": 0.0,
   "agrees": true, "failure": null, "onnxruntime_failure": null},
  {"operator": "Sum", "variant": "", "category": "variadic", "size": "custom",
   "inputs": "float32(8) float32(8)", "attributes": "",
   "runs": 25, "p50_ms": 1.0, "p90_ms": 1.0, "p99_ms": 1.0, "backward_ms": null, "compile_ms": 40.0,
   "peak_memory_bytes": 96, "onnxruntime_ms": 2.0, "speedup": 2.0, "difference": 1e-07,
   "agrees": true, "failure": null, "onnxruntime_failure": null}
 ]
}"""


class ResultsTest(parameterized.TestCase):
    def setUp(self):
        self.directory = pathlib.Path(self.create_tempdir().full_path)

    def load_results(self, text=VERSION_1):
        (self.directory / "old.json").write_text(text)
        return opperf.load(self.directory / "old.json")

    def test_loads_version_1(self):
        results = self.load_results()
        row = results.rows[0]
        self.assertEqual((row.name, row.p99_ms, row.peak_memory_bytes), ("TopK (sort)", 6, 2**24))
        summary = results.summary()
        self.assertEqual([entry["category"] for entry in summary], ["sorting", "variadic", "all"])
        self.assertAlmostEqual(summary[-1]["geometric_mean"], 4)
        results.save(self.directory / "new.json")
        self.assertEqual(opperf.load(self.directory / "new.json"), results)

    def test_ignores_unknown_fields(self):
        self.assertEqual(
            self.load_results(VERSION_1.replace('"size"', '"watts": 1, "size"')),
            self.load_results(),
        )

    @parameterized.parameters(
        ('"version": 1', '"version": 2', "version 2"),
        ("jaxort.opperf", "other", "format"),
        ('"rows"', "rows", "holds no results"),
        ('"operator": "Sum",', "", "operator"),
        ('"p50_ms": 4.0', '"p50_ms": "4"', "p50_ms"),
        ('"speedup": 8.0', '"speedup": -8', "speedup"),
        ('"speedup": 8.0', '"speedup": NaN', "speedup"),
    )
    def test_rejects_invalid_file(self, old, new, message):
        with self.assertRaisesRegex(errors.InvalidArgument, message):
            self.load_results(VERSION_1.replace(old, new))

    def test_names_are_escaped_in_markdown_and_plots(self):
        results = self.load_results(VERSION_1.replace("Sum", r"<b>|$\\x$ [a](b) _c_\n"))
        self.assertIn(r"| \<b\>\|\$\\x\$ \[a\](b) \_c\_\\n ", results.to_markdown())
        results.save(self.directory / "plot.svg")
        texts = ElementTree.parse(self.directory / "plot.svg").getroot().itertext()
        self.assertIn(r"<b>|$\x$ [a](b) _c_\n", "".join(texts))

    def test_compare_matches_cases_and_keeps_unmatched_rows(self):
        before = self.load_results()
        sort_row, sum_row = before.rows
        faster = dataclasses.replace(sort_row, p50_ms=1.0)
        incorrect = dataclasses.replace(sum_row, agrees=False)
        other = dataclasses.replace(sum_row, inputs="float32(9)")
        comparison = opperf.compare(before, opperf.Results({}, [other, faster, faster]))
        self.assertEqual(
            [(row["before"], row["after"], row["speedup"]) for row in comparison.to_dict()["rows"]],
            [
                ("absent", None, None),
                (None, None, 4),
                ("absent", None, None),
                (None, "absent", None),
            ],
        )
        self.assertTrue(comparison.is_good)
        comparison = opperf.compare(self.directory / "old.json", opperf.Results({}, [incorrect]))
        self.assertEqual((comparison.is_good, comparison.summary()), (False, []))
