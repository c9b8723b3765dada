import operator

import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.rows import REDUCE_ROWS, normalizations, normalize_columns, normalize_rows
from tests import models
from tests.kernels import harness

EPSILON = [np.float32(1e-5)]


class RowsTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference_with_large_mean(self, target):
        rng, cpu = np.random.default_rng(0), harness.make_cpu_backend(target)
        for shape in ((7, 19, 203), (3,)):
            x = 100 + models.sample_array(rng, shape)
            scale = Epilogue.from_function(jnp.multiply, models.sample_array(rng, shape[-1]))
            harness.assert_matches_reference(
                normalize_rows,
                cpu,
                x,
                EPSILON,
                scale,
                tolerance=1e-4,
                method=normalizations.normalize_by_moments,
            )

    @parameterized.parameters(
        (normalizations.normalize_by_rms, EPSILON),
        (normalizations.softmax, []),
        (normalizations.log_softmax, []),
    )
    def test_other_methods(self, method, settings):
        x, cpu = (
            30 * models.sample_array(np.random.default_rng(0), (9, 203)),
            harness.make_cpu_backend(harness.HOST_TARGET),
        )
        x[0, 5], x[1, 200], x[2, 70], x[3] = np.nan, np.inf, -np.inf, -np.inf
        harness.assert_matches_reference(normalize_rows, cpu, x, settings, IDENTITY, method=method)

    @parameterized.product(reduction=["sum", "max", "min"], transform=[operator.pos, abs])
    def test_reductions(self, reduction, transform):
        x = models.sample_array(np.random.default_rng(0), (301, 203))
        x[0, 5], x[1, 200], x[2, 70] = np.nan, np.inf, -np.inf
        harness.assert_matches_reference(
            REDUCE_ROWS,
            harness.make_cpu_backend(harness.HOST_TARGET),
            x,
            reduction=reduction,
            transform=transform,
        )


class ColumnsTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference(self, target):
        x, cpu = (
            30 * models.sample_array(np.random.default_rng(0), (3, 7, 10, 15)),
            harness.make_cpu_backend(target),
        )
        x[0, 5, 0, 0], x[1, 6, 9, 14], x[2, 0, 3, 3], x[2, :, 4, 4] = np.nan, np.inf, *[-np.inf] * 2
        for method in normalizations.softmax, normalizations.log_softmax:
            harness.assert_matches_reference(normalize_columns, cpu, x, method=method, axis=1)

    @parameterized.parameters(((1, 5), 0), ((9, 3000), 0), ((40, 30, 5, 3), 2))
    def test_any_axis(self, shape, axis):
        x, cpu = (
            models.sample_array(np.random.default_rng(0), shape),
            harness.make_cpu_backend(harness.HOST_TARGET),
        )
        harness.assert_matches_reference(
            normalize_columns, cpu, x, method=normalizations.softmax, axis=axis
        )

    def test_padding_is_skipped(self):
        x, cpu = (
            models.sample_array(np.random.default_rng(0), (3, 2, 7, 50)),
            harness.make_cpu_backend(harness.HOST_TARGET),
        )
        keywords = {"method": normalizations.softmax, "axis": 2}
        harness.assert_skips_padding(normalize_columns, cpu, [x], [(4, 5, 7, 90)], **keywords)
