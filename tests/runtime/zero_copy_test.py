import mmap

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort.runtime import zero_copy
from tests import models


def copy_to_page_offset(x, offset):
    """Returns a copy of `x` that starts `offset` bytes into a page."""
    memory = np.frombuffer(mmap.mmap(-1, x.nbytes + offset), np.uint8)
    copy = memory[offset:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


class ZeroCopyTest(parameterized.TestCase):
    @parameterized.parameters("Neg", "Sum", "Identity")
    def test_any_alignment_and_layout_gives_same_result(self, op_type):
        x = models.sample_array(np.random.default_rng(0), (512, 256))
        model, feeds = models.make_node_model(op_type, [x])
        session, (name,) = jaxort.InferenceSession(model), feeds
        offsets = (16, 0, 60, 1, mmap.PAGESIZE - 16)
        for feed in (
            *(copy_to_page_offset(x, n) for n in offsets),
            np.asfortranarray(x),
            jnp.asarray(x),
        ):
            (y,) = session.run(None, {name: feed})
            np.testing.assert_array_equal(y, -x if op_type == "Neg" else x)
            self.assertFalse(np.shares_memory(y, np.asarray(feed)))

    @parameterized.parameters((16, True), (0, False), (mmap.PAGESIZE - 16, True), (2, False))
    def test_span_aliases_only_pages_that_hold_data(self, offset, is_shared):
        x = copy_to_page_offset(np.ones(mmap.PAGESIZE, np.float32), offset)
        self.assertEqual(np.shares_memory(zero_copy.to_span(x).flat, x), is_shared)

    def test_kernel_reads_span_without_copy(self):
        x = copy_to_page_offset(models.sample_array(np.random.default_rng(0), (4, 128, 256)), 16)
        session = models.assert_agrees(*models.make_node_model("Sum", [x, x, x]))
        self.assertNotIn("dynamic-slice", models.get_compiled_text(session))
