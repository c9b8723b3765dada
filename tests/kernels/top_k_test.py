import itertools

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels.top_k import SortOrder, select_top_k
from tests import models
from tests.kernels import harness

# The shape, the axis and k.
CASES = {
    "top_1_of_rows": ((5, 77), 1, 1),
    "top_1_of_columns": ((2, 19, 37), 1, 1),
    "small_k": ((3, 301), 1, 5),
    "large_k": ((1100, 2), 0, 40),
    "full_sort": ((2, 1100), 1, 1100),
    "short": ((9, 3), 1, 3),
}
LARGEST, SMALLEST = (
    SortOrder(descending=True, nan_first=True),
    SortOrder(descending=False, nan_first=False),
)


class TopKTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{name}_{case}", target, *CASES[case])
        for (name, target), case in itertools.product(harness.TARGETS, CASES)
    )
    def test_matches_reference(self, target, shape, axis, k):
        rng = np.random.default_rng(0)
        x = np.round(20 * models.sample_array(rng, shape))  # With ties, and both zeros.
        x[rng.random(shape) < 0.01] = np.nan
        order = LARGEST if len(x) % 2 else SMALLEST
        cpu = harness.make_cpu_backend(target)
        harness.assert_matches_reference(
            select_top_k, cpu, x, tolerance=0, axis=axis, k=k, order=order
        )

    @parameterized.product(dtype=[np.int32, np.uint8, np.float16, jnp.bfloat16], k=[1, 20])
    def test_other_dtypes(self, dtype, k):
        x = models.sample_array(np.random.default_rng(0), (20, 20), dtype)
        if dtype == np.int32:
            x[3, 4:6] = np.iinfo(dtype).min, np.iinfo(dtype).max
        cpu = harness.make_cpu_backend(harness.HOST_TARGET)
        harness.assert_matches_reference(
            select_top_k, cpu, x, tolerance=0, axis=1, k=k, order=LARGEST
        )

    @parameterized.parameters(CASES.values())
    def test_padding_is_skipped(self, shape, axis, k):
        x, cpu = (
            models.sample_array(np.random.default_rng(0), shape),
            harness.make_cpu_backend(harness.HOST_TARGET),
        )
        extents = [n + 40 for n in shape]
        harness.assert_skips_padding(
            select_top_k, cpu, [x], [extents], axis=axis, k=k, order=LARGEST
        )
