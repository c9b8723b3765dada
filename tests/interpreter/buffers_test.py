import numpy as np
from absl.testing import absltest

from jaxort.interpreter import BufferPool

FLOAT32 = np.dtype(np.float32)


class BufferPoolTest(absltest.TestCase):
    def test_buffer_is_reused_only_after_its_last_view_is_gone(self):
        pool = BufferPool()
        view = pool.allocate((300, 100), FLOAT32).reshape(-1)[:5]
        address, other = view.ctypes.data, pool.allocate((300, 100), FLOAT32)
        self.assertNotEqual(other.ctypes.data, address)
        del view
        self.assertEqual(pool.allocate((100, 290), FLOAT32).ctypes.data, address)

    def test_only_a_corner_with_the_matching_strides_and_capacity_is_padded_in_place(self):
        pool, base = BufferPool(), np.arange(240, dtype=FLOAT32).reshape(4, 6, 10).copy()
        for x, is_in_place in [
            (base[:2, :3], True),
            (base[1:3, :3], False),
            (base[:2, :6:2], False),
            (base[:2, :3].copy(), False),
        ]:
            padded = pool.pad_array(x, base.shape)
            np.testing.assert_array_equal(padded[:2, :3], x)
            self.assertEqual((padded.shape, np.shares_memory(padded, x)), (base.shape, is_in_place))
