import itertools

import jax
import numpy as np
from absl.testing import parameterized
from jax.extend.core import jaxpr_as_fun

from jaxort.jaxpr_passes import optimize_jaxpr
from jaxort.kernels.rearrange import tiled_transpose
from tests import models
from tests.kernels import harness


def assert_transposes(cpu, x):
    np.testing.assert_array_equal(
        tiled_transpose.transpose_matrices(cpu, jax.device_put(x)), x.mT, strict=True
    )


class TransposeTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference(self, target):
        for shape, dtype in ((2, 150, 37), np.float32), ((3, 70, 90), np.uint8):
            x = models.sample_array(np.random.default_rng(0), shape, dtype)
            assert_transposes(harness.make_cpu_backend(target), x)

    @parameterized.product(channels=[2, 3, 7], dtype=[np.float32, np.uint8])
    def test_few_rows(self, channels, dtype):
        x = models.sample_array(np.random.default_rng(0), (2, channels, 150), dtype)
        assert_transposes(harness.make_cpu_backend(harness.HOST_TARGET), x)

    @parameterized.parameters(
        ((2, 5, 4, 6), (0, 2, 3, 1), True),
        ((2, 5, 4, 6), (0, 3, 2, 1), False),
        ((2, 4, 5, 6), (0, 2, 3, 1), False),
        ((10, 24), (1, 0), False),
    )
    def test_transposes_cancel_across_reshape(self, shape, order, cancels):
        def move(x):
            jaxpr = jax.make_jaxpr(lambda x: x.mT.reshape(shape).transpose(order))(x)
            return jaxpr_as_fun(optimize_jaxpr(jaxpr))(x)[0]

        x = models.sample_array(np.random.default_rng(0), (2, 24, 5))
        np.testing.assert_array_equal(jax.jit(move)(x), x.mT.reshape(shape).transpose(order))
        self.assertEqual("transpose" not in jax.jit(move).lower(x).as_text(), cancels)

    @parameterized.parameters(np.float32, np.int64, np.float16, np.bool_)
    def test_input_permutations(self, dtype):
        x = models.sample_array(np.random.default_rng(0), (50, 1, 80, 70), dtype)
        for perm in list(itertools.permutations(range(4)))[:: 1 if dtype == np.float32 else 7]:
            model, feeds = models.make_node_model("Transpose", [x], perm=perm)
            session = models.create_session(model)
            np.testing.assert_array_equal(session.run(None, feeds)[0], x.transpose(perm))
            order = [axis for axis in perm if axis != 1]
            is_rotation = order in ([0, 2, 3], [0, 3, 2], [2, 3, 0], [3, 0, 2])
            keeps_lines = order == [2, 0, 3]
            calls = models.count_kernel_calls(models.get_compiled_text(session))
            self.assertEqual(calls, (is_rotation or keeps_lines) and models.ON_CPU, perm)

    def test_padded_input_uses_kernel(self):
        model = models.parse_model(
            "(float[1, 3, H, W] x) => (y) { y = Transpose<perm = [0, 2, 3, 1]>(x) }"
        )
        rng, sizes = np.random.default_rng(0), ((70, 80), (90, 100), (101, 75))
        calls = [{"x": models.sample_array(rng, (1, 3, *each))} for each in sizes]
        padded = models.get_executables(models.assert_agrees_on_all_feeds(model, calls, 0))[-1]
        self.assertEqual(models.count_kernel_calls(padded.as_text()), models.ON_CPU)
