import onnx_ir as ir
from absl.testing import parameterized

from jaxort.data_types import DataType


class DataTypeTest(parameterized.TestCase):
    @parameterized.named_parameters((each.name, each) for each in list(ir.DataType)[1:])
    def test_matches_onnx_ir(self, expected):
        actual = DataType(expected)
        self.assertEqual(actual.name, expected.name)
        self.assertEqual(actual.to_numpy(), expected.numpy())
        self.assertIs(DataType.from_numpy(expected.numpy()), actual)
        if actual is not DataType.STRING:
            self.assertEqual(actual.get_bit_width(), expected.bitwidth)
