import numpy as np
from absl.testing import absltest

from jaxort.addresses import get_addresses


class AddressesTest(absltest.TestCase):
    def test_addresses_match_those_that_numpy_reports(self):
        x = np.zeros((4, 6), np.float32)
        arrays = [x, x[1:, ::-2], x[2, 3, ...], np.frombuffer(b"abcd", np.uint8)]
        self.assertEqual(get_addresses(arrays), [each.ctypes.data for each in arrays])
