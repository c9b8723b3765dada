import os
import pathlib

import numpy as np
import onnx
import onnx_ir as ir
from absl.testing import absltest, parameterized

from jaxort import errors
from jaxort.graph import loader, nodes
from tests import models


def _create_model(w):
    graph = "(float[1] x) => (float[1] y) { y = Identity(x) }"
    return models.parse_model(graph, small=np.arange(3), w=w)


def _read_weight(model):
    return nodes.read_initializer(model.graph.initializers["w"])


class LazyInitializersTest(parameterized.TestCase):
    def write_file(self, content):
        return pathlib.Path(self.create_tempfile(content=content, mode="wb"))

    @parameterized.product(dtype=["float16", "float32", "int8", "uint64"], is_file=[False, True])
    def test_model_equals_eagerly_parsed_model(self, dtype, is_file):
        proto = _create_model(models.sample_array(np.random.default_rng(0), (129, 131), dtype))
        proto.graph.initializer[1].doc_string = "The weight."
        content = proto.SerializeToString()
        model = loader.load_model(self.write_file(content) if is_file else content)
        self.assertIsInstance(model.graph.initializers["w"].const_value, ir.LazyTensor)
        self.assertTrue(_read_weight(model).flags.aligned)
        loader.load_external_data(model)
        self.assertEqual(ir.to_proto(model), ir.to_proto(loader.load_model(proto)))

    def test_replacing_file_keeps_original_weights(self):
        path = self.write_file(_create_model(np.ones(9999)).SerializeToString())
        model = loader.load_model(path)
        self.write_file(_create_model(np.zeros(9999)).SerializeToString()).replace(path)
        np.testing.assert_array_equal(_read_weight(model), np.ones(9999))

    def test_modifying_file_raises(self):
        path = self.write_file(_create_model(np.ones(9999)).SerializeToString())
        model = loader.load_model(path)
        onnx.save(_create_model(np.zeros(9999)), path, format="protobuf")
        os.utime(path, (0, 0))
        with self.assertRaisesRegex(OSError, "modified while it was being loaded"):
            _read_weight(model)

    def test_truncated_file_raises(self):
        content = _create_model(np.ones(9999)).SerializeToString()
        with self.assertRaisesRegex(errors.InvalidProtobuf, "truncated"):
            loader.load_model(self.write_file(content[:-999]))

    def test_data_of_wrong_size_raises(self):
        proto = _create_model(np.ones(9999))
        proto.graph.initializer[1].dims[0] += 1
        with self.assertRaisesRegex(errors.InvalidGraph, "'w' of shape .* is damaged"):
            _read_weight(loader.load_model(proto.SerializeToString()))


if __name__ == "__main__":
    absltest.main()
