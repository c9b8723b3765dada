import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.matmul_nbits import PANEL_WIDTH, matmul_nbits
from tests import models
from tests.kernels import harness


class MatMulNBitsTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference(self, target):
        rng = np.random.default_rng(0)
        for rows, bits, zeros in (2, 4, (2, 3, PANEL_WIDTH)), (17, 2, (1, 1, 1)):
            x, codes = (
                models.sample_array(rng, (rows, 41)),
                models.sample_array(rng, (2, 3, 2 * bits, PANEL_WIDTH), "u1"),
            )
            parameters = (
                models.sample_array(rng, (2, 3, PANEL_WIDTH)),
                models.sample_array(rng, zeros),
            )
            bias = Epilogue.from_function(jnp.add, models.sample_array(rng, 70))
            harness.assert_matches_reference(
                matmul_nbits,
                harness.make_cpu_backend(target),
                x,
                codes,
                *parameters,
                None,
                bias,
                bits=bits,
                columns=70,
                tolerance=1e-4,
            )

    @parameterized.named_parameters(harness.TARGETS)
    def test_int8_matches_reference(self, target):
        rng = np.random.default_rng(0)
        for rows, block_size, zeros in (2, 16, (2, 3, PANEL_WIDTH)), (7, 64, (1, 1, 1)):
            x = models.sample_array(rng, (rows, 3 * block_size - 5))
            codes = models.sample_array(rng, (2, 3, block_size // 8, 4 * PANEL_WIDTH), "u1")
            x[0], codes[0, 0] = -1, 255  # The largest sums, which must not overflow int16.
            harness.assert_matches_reference(
                matmul_nbits,
                harness.make_cpu_backend(target),
                x,
                codes,
                models.sample_array(rng, (2, 3, PANEL_WIDTH)),
                rng.integers(16, size=zeros, dtype=np.uint8),
                None,
                Epilogue.from_function(jnp.add, models.sample_array(rng, 70)),
                bits=4,
                columns=70,
                uses_int8=True,
            )
