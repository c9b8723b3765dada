import jax.numpy as jnp
import numpy as np
from absl.testing import absltest

from jaxort.runtime.results import to_owned_arrays
from jaxort.shapes.padding import PaddedArray


class ResultsTest(absltest.TestCase):
    def test_padded_result_is_copied_only_if_strided_or_shared(self):
        buffer = jnp.arange(256 * 256, dtype=np.float32).reshape(256, 256)
        memory, feed = np.asarray(buffer), PaddedArray(buffer, (3, 3))
        for shape, feeds, is_copy in (
            ((200, 256), [], False),
            ((200, 255), [], True),
            ((200, 256), [feed], True),
        ):
            (y,) = to_owned_arrays([PaddedArray(buffer, shape)], [feeds])
            np.testing.assert_array_equal(y, memory[: shape[0], : shape[1]])
            self.assertTrue(y.flags.writeable and y.flags.c_contiguous)
            self.assertEqual(np.shares_memory(y, memory), not is_copy)
