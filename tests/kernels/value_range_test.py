import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels.value_range import value_range
from tests.kernels import harness


class ValueRangeTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_range_includes_last_element_and_zero(self, target):
        for size in (3, 50_001):
            x = jnp.arange(1, size + 1, dtype=np.float32)
            self.assertEqual(value_range.cpu(harness.make_cpu_backend(target), x), (0, size))
            self.assertEqual(value_range.cpu(harness.make_cpu_backend(target), -x), (-size, 0))
