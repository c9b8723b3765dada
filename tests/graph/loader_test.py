import os
import pathlib
import tempfile

import numpy as np
import onnx
import onnxruntime
from absl.testing import parameterized

import jaxort
from jaxort import errors
from tests import models

WEIGHTS = models.sample_array(np.random.default_rng(0), (40, 30))
FEEDS = {"x": np.eye(40, dtype=np.float32)}


def make_matmul_model():
    return models.parse_model("(float[N, 40] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS)


class LoaderTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = (
            pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "módel directory"
        )
        self.directory.mkdir()
        self.path, self.data_path = self.directory / "model.onnx", self.directory / "weights.bin"
        onnx.save(
            make_matmul_model(), self.path, save_as_external_data=True, location=self.data_path.name
        )

    def assert_runs(self, source):
        np.testing.assert_array_equal(jaxort.InferenceSession(source).run(None, FEEDS)[0], WEIGHTS)

    def test_loads_from_path_proto_and_bytes(self):
        for source in (
            self.path,
            str(self.path),
            make_matmul_model(),
            make_matmul_model().SerializeToString(),
        ):
            self.assert_runs(source)

    def test_session_is_independent_of_external_data_file(self):
        session = jaxort.InferenceSession(self.path)
        self.data_path.write_bytes(b"")
        np.testing.assert_array_equal(session.run(None, FEEDS)[0], WEIGHTS)

    def test_follows_hugging_face_cache_symlinks(self):
        snapshot = self.directory.parent / "snapshot"
        snapshot.mkdir()
        for index, file in enumerate((self.path, self.data_path)):
            (snapshot / file.name).symlink_to(file.rename(self.directory / f"blob{index}"))
        self.assert_runs(snapshot / self.path.name)

    def test_loads_model_larger_than_2_gb(self):
        row_count, column_count = 2**16 + 1, 2**13
        with self.data_path.open("wb") as file:  # A sparse file, except for its last row.
            file.seek((row_count - 1) * column_count * 4)
            file.write(np.arange(column_count, dtype=np.float32).tobytes())
        model = models.parse_model("(int64 i) => (y) { y = Gather(table, i) }")
        table = model.graph.initializer.add(
            name="table", dims=[row_count, column_count], data_type=1, data_location=1
        )
        table.external_data.add(key="location", value=self.data_path.name)
        self.path.write_bytes(model.SerializeToString())
        (y,) = jaxort.InferenceSession(self.path).run(None, {"i": np.array(-1)})
        np.testing.assert_array_equal(y, np.arange(column_count))

    def test_truncated_or_missing_external_data_is_rejected(self):
        os.truncate(self.data_path, 100)
        with self.assertRaisesRegex(errors.InvalidGraph, "'w'.*100 bytes of the 4800"):
            jaxort.InferenceSession(self.path)
        self.data_path.unlink()
        with self.assertRaisesRegex(errors.NoSuchFile, "'weights.bin', which is missing"):
            jaxort.InferenceSession(self.path)
        with self.assertRaisesRegex(errors.InvalidArgument, "loaded by its path"):
            jaxort.InferenceSession(self.path.read_bytes())

    @parameterized.parameters("relative", "absolute", "link")
    def test_external_data_outside_model_directory_is_rejected(self, path_kind):
        outside = self.data_path.rename(self.directory.parent / "private.bin")
        self.data_path.symlink_to(outside)
        model = onnx.load(self.path, load_external_data=False)
        location = {
            "relative": "../private.bin",
            "absolute": str(outside),
            "link": self.data_path.name,
        }[path_kind]
        model.graph.initializer[0].external_data[0].value = location
        self.path.write_bytes(model.SerializeToString())
        with self.assertRaisesRegex(errors.InvalidGraph, "outside the model's directory"):
            jaxort.InferenceSession(self.path)

    @parameterized.named_parameters(
        ("empty", b"", "empty"),
        ("truncated", make_matmul_model().SerializeToString()[:999], "truncated"),
        ("html", b"\n<!DOCTYPE html>", "HTML"),
        ("pointer", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    )
    def test_non_onnx_file_is_rejected(self, content, message):
        self.path.write_bytes(content)
        with self.assertRaisesRegex(
            errors.InvalidProtobuf, f"model.onnx is not an ONNX.*{message}"
        ):
            jaxort.InferenceSession(self.path)

    def test_ort_format_is_rejected(self):
        path = pathlib.Path(self.create_tempdir().full_path, "model.ort")
        settings = onnxruntime.SessionOptions()
        settings.optimized_model_filepath = str(path)
        model = models.parse_model("(float[2] x) => (y) { y = Neg(x) }")
        onnxruntime.InferenceSession(model.SerializeToString(), settings)
        with self.assertRaisesRegex(errors.InvalidProtobuf, r"\.ort format"):
            jaxort.InferenceSession(path)

    def test_missing_file_raises_no_such_file(self):
        with self.assertRaisesRegex(errors.NoSuchFile, "absent.onnx"):
            jaxort.InferenceSession(self.directory / "absent.onnx")

    def test_truncated_tensor_is_rejected(self):
        model = make_matmul_model()
        model.graph.initializer[0].raw_data = bytes(16)
        with self.assertRaisesRegex(errors.InvalidGraph, "'w'.*damaged"):
            jaxort.InferenceSession(model)

    @parameterized.parameters(("Relu", "", "ai.onnx"), ("Gelu", "com.microsoft", ""))
    def test_known_domain_is_imported_implicitly(self, op_type, domain, imported):
        model, feeds = models.make_node_model(op_type, [np.float32([0, 10])], domain=domain)
        del model.opset_import[1:]
        model.opset_import[0].domain = imported
        self.assertEqual(jaxort.InferenceSession(model).run(None, feeds)[0].tolist(), [0, 10])
