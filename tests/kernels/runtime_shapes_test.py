"""Tests each kernel on arrays whose padding is poisoned."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels import convolution, stencil
from jaxort.kernels.attention import attention
from jaxort.kernels.channel_moments import channel_moments
from jaxort.kernels.convolution import weights, winograd_2d
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.rows import normalizations, normalize_rows
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.kernels.value_range import value_range
from jaxort.kernels.window import Window
from jaxort.pallas_cpu.codegen import targets
from tests import models
from tests.kernels import harness

SAME = Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
STRIDED = Window((3, 2), (2, 1), (1, 3), ((0, 2), (3, 1)))


def make_random_array(shape, dtype=np.float32):
    return models.sample_array(np.random.default_rng(0), shape, dtype)


@parameterized.named_parameters(("host", targets.detect_host_targets()[0]), ("interpreter", None))
class PaddedKernelsTest(parameterized.TestCase):
    def test_convolution(self, target):
        cpu = harness.make_cpu_backend(target)
        for shape, extents, window, dtype in [
            ((3, 19, 32), (4, 64, 32), Window(), np.float32),
            ((3, 3, 32), (4, 4, 32), Window(), np.uint8),
            ((2, 5, 21, 3), (3, 8, 40, 3), STRIDED, np.float32),
            ((2, 5, 21, 20), (2, 8, 40, 20), STRIDED, np.int8),
            ((1, 19, 38, 64), (2, 32, 64, 64), SAME, np.float32),
        ]:
            w = weights.pack_panels(
                make_random_array((40, shape[-1], *window.shape), dtype), 1, cpu.target
            )
            zero_point = None if dtype == np.float32 else dtype(7)
            arguments = make_random_array(shape, dtype), w, zero_point, IDENTITY
            harness.assert_skips_padding(
                convolution.KERNEL, cpu, arguments, [extents], window=window, groups=1
            )
        self.assertIsNotNone(
            winograd_2d.choose_plan(cpu, RuntimeShape(extents[:-1], shape[:-1]), w, SAME)
        )

    def test_convolution_with_headroom(self, target):
        cpu = dataclasses.replace(harness.make_cpu_backend(target), headroom=4)
        dilated = Window((5,), (1,), (2,), ((4, 4),))
        for shape, extents, window in [
            ((1, 2, 32), (8, 32, 32), Window()),
            ((8, 32, 32), (8, 32, 32), Window()),
            ((2, 15, 31, 3), (2, 16, 32, 3), SAME),
            ((1, 1000, 32), (2, 1024, 32), dilated),
        ]:
            w = weights.pack_panels(
                make_random_array((40, shape[-1], *window.shape)), 1, cpu.target
            )
            arguments = make_random_array(shape), w, None, IDENTITY
            harness.assert_skips_padding(
                convolution.KERNEL, cpu, arguments, [extents], window=window, groups=1
            )

    def test_stencil(self, target):
        for width in (3, 14):
            for w in (make_random_array((3, 2, 20)), None):
                harness.assert_skips_padding(
                    stencil.KERNEL,
                    harness.make_cpu_backend(target),
                    (make_random_array((2, 5, width, 20)), w, None, IDENTITY),
                    [(3, 8, 16, 20)],
                    window=STRIDED,
                    maximum=w is None,
                )

    def test_attention(self, target):
        for queries, keys in [(13, 70), (1, 3)]:
            q, k = make_random_array((2, queries, 3, 10)), make_random_array((2, keys, 3, 10))
            arguments = q, k, k[::-1], np.float32(0.7), None, None
            extents = [(3, 32, 3, 10), *[(3, 128, 3, 10)] * 2]
            harness.assert_skips_padding(
                attention, harness.make_cpu_backend(target), arguments, extents
            )

    def test_row_wise_kernels(self, target):
        x = 5 + make_random_array((3, 130, 70))
        for kernel, rest in [
            (channel_moments, []),
            (value_range, []),
            (elementwise, [Epilogue.from_function(jnp.add, np.float32(2))]),
        ]:
            harness.assert_skips_padding(
                kernel, harness.make_cpu_backend(target), [x, *rest], [(4, 256, 70)]
            )
        arguments, cpu = [x, [np.float32(1e-5)], IDENTITY], harness.make_cpu_backend(target)
        harness.assert_skips_padding(
            normalize_rows,
            cpu,
            arguments,
            [(4, 256, 70)],
            method=normalizations.normalize_by_moments,
        )

    def test_value_range_with_unpadded_last_axis(self, target):
        x, true_sizes = make_random_array((3, 9, 70)), (np.int32(3), np.int32(9), None)
        padded = jnp.asarray(harness.pad_with_poison(x, (4, 32, 70)))
        actual = value_range.cpu(harness.make_cpu_backend(target), padded, true_sizes=true_sizes)
        self.assertEqual(actual, (x.min(), x.max()))


class TilesTest(parameterized.TestCase):
    @parameterized.parameters((1, 3 * 7), (4, 3 * 2))
    def test_tiles_cover_valid_rows_with_minimal_count(self, height, count):
        shape = RuntimeShape((4, 32), (np.int32(3), np.int32(7)))
        partitions = [
            shape.partition_tiles(list(jax.device_put(shape.true_sizes)), height, i, 4)
            for i in range(4)
        ]
        start_rows = [
            int(partition.get_start_row(i))
            for partition in partitions
            for i in range(partition.count)
        ]
        self.assertLen(start_rows, count)
        covered = {start_row + i for start_row in start_rows for i in range(height)}
        self.assertContainsSubset((32 * line + i for line in range(3) for i in range(7)), covered)
