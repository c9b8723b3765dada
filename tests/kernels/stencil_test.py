import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels import stencil
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.window import Window
from tests import models
from tests.kernels import harness

WINDOW_2D = Window((3, 3), (2, 1), (1, 2), ((1, 1), (3, 2)))
WINDOW_1D = Window((5,), (1,), (1,), ((0, 7),))


@parameterized.named_parameters(harness.TARGETS)
class StencilTest(parameterized.TestCase):
    def test_depthwise_float32(self, target):
        rng = np.random.default_rng(0)
        for window, shape in ((WINDOW_2D, (2, 9, 11, 150)), (WINDOW_1D, (3, 10, 5))):
            x, w, bias = (
                models.sample_array(rng, s) for s in (shape, (*window.shape, shape[-1]), shape[-1])
            )
            harness.assert_matches_reference(
                stencil.KERNEL,
                harness.make_cpu_backend(target),
                x,
                w,
                None,
                Epilogue.from_function(jnp.add, bias),
                window=window,
            )

    def test_depthwise_8_bit(self, target):
        rng = np.random.default_rng(0)
        x, w = (
            models.sample_array(rng, (1, 8, 8, 21), np.uint8),
            models.sample_array(rng, (3, 3, 21), np.int8),
        )
        harness.assert_matches_reference(
            stencil.KERNEL,
            harness.make_cpu_backend(target),
            x,
            w,
            np.int32(200),
            IDENTITY,
            window=WINDOW_2D,
        )

    def test_max_pool(self, target):
        for dtype in (np.float32, np.int8):
            x = models.sample_array(np.random.default_rng(0), (2, 9, 11, 19), dtype)
            x[0, 3, 3] = np.nan if dtype == np.float32 else 0
            harness.assert_matches_reference(
                stencil.KERNEL,
                harness.make_cpu_backend(target),
                x,
                None,
                None,
                IDENTITY,
                window=WINDOW_2D,
                maximum=True,
            )
