from absl.testing import absltest, parameterized

from jaxort import pallas_cpu
from jaxort.jaxpr_passes.separable_fusion import fuse_separable_convolution
from jaxort.kernels import convolution, stencil
from jaxort.kernels.convolution import separable, weights
from jaxort.kernels.epilogue import IDENTITY
from jaxort.kernels.window import Window
from tests.jaxpr_passes.harness import CONFIG, apply_rule, sample_floats

WINDOW = Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
WIDE, NARROW = 64, 8  # Channel counts.


def apply_pointwise(x, w):
    return convolution.KERNEL(
        CONFIG, x, w, None, IDENTITY, window=Window.make_pointwise(2), groups=1
    )


def run_block(x, expansion, taps, projection):
    x = x if expansion is None else apply_pointwise(x, expansion)
    x = stencil.KERNEL(CONFIG, x, taps, None, IDENTITY, window=WINDOW)
    return x if projection is None else apply_pointwise(x, projection)


def fuse_block(image_size, has_expansion=True, has_projection=True):
    expansion, projection = (
        weights.pack_panels(sample_floats(*shape, 1, 1), 1, pallas_cpu.get_host_target())
        for shape in ((WIDE, NARROW), (NARROW, WIDE))
    )
    return apply_rule(
        fuse_separable_convolution,
        run_block,
        sample_floats(1, image_size, image_size, NARROW if has_expansion else WIDE),
        expansion if has_expansion else None,
        sample_floats(3, 3, WIDE),
        projection if has_projection else None,
    )


@absltest.skipUnless(pallas_cpu.get_host_target(), "The kernels do not support this CPU.")
class SeparableFusionTest(parameterized.TestCase):
    @parameterized.parameters((True, True), (True, False), (False, True))
    def test_block_on_large_image_is_fused(self, has_expansion, has_projection):
        self.assertEqual(fuse_block(64, has_expansion, has_projection), {separable.KERNEL.name: 1})

    def test_block_on_small_image_is_not_fused(self):
        self.assertEqual(fuse_block(8), {convolution.KERNEL.name: 2, stencil.KERNEL.name: 1})
