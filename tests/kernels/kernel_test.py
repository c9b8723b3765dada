"""Tests a kernel under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels import convolution
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.window import Window
from tests import models


def run_dense_layer(kernels, x, w, bias):
    return convolution.convolve(
        KernelConfig(kernels=kernels),
        x,
        w,
        Window(),
        epilogue=Epilogue.from_function(jnp.add, bias),
    )


PALLAS_LAYER, XLA_LAYER = (
    functools.partial(run_dense_layer, "pallas"),
    functools.partial(run_dense_layer, "xla"),
)
ARGUMENTS = [
    models.sample_array(np.random.default_rng(0), shape) for shape in ((4, 6, 8), (5, 8), (5,))
]


class KernelTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("eager", lambda f: f),
        ("jit", jax.jit),
        ("vmap", lambda f: jax.vmap(f, (1, None, None))),
        ("grad", lambda f: jax.grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2))),
        ("scan", lambda f: lambda x, *rest: jax.lax.map(lambda row: f(row, *rest), x)),
    )
    def test_matches_reference(self, transform):
        jax.tree.map(
            models.assert_close,
            transform(PALLAS_LAYER)(*ARGUMENTS),
            transform(XLA_LAYER)(*ARGUMENTS),
        )

    @parameterized.parameters(
        ((1, None, None), [(4, 6, 8), (5, 8), (5,)], 1),
        ((0, None, None), [(4, 8), (5, 8), (5,)], 1),
        ((0, None, None), [(4, 6, 8), (5, 8), (6, 5)], 1),
        ((None, None, 1), [(6, 8), (5, 8), (5, 4)], 1),
        ((0, None, 0), [(4, 8), (5, 8), (4,)], 1),
        ((0, None, None), [(4, 8), (5, 8), (3, 5)], 0),
        ((None, 0, None), [(6, 8), (4, 5, 8), (5,)], 0),
    )
    def test_vmap_keeps_native_kernel_unless_weights_are_mapped(self, axes, shapes, kernel_count):
        rng = np.random.default_rng(0)
        arguments = [models.sample_array(rng, shape) for shape in shapes]
        function = jax.jit(jax.vmap(PALLAS_LAYER, axes))
        models.assert_close(function(*arguments), jax.vmap(XLA_LAYER, axes)(*arguments))
        text = function.lower(*arguments).as_text()
        self.assertEqual(models.count_kernel_calls(text), kernel_count)

    def test_vmap_supports_an_empty_result(self):
        w, window = np.ones((2, 3, 5), np.float32), Window((5,), (1,), (1,), ((0, 0),))
        convolve = jax.vmap(lambda x: convolution.convolve(KernelConfig(), x, w, window))
        self.assertEqual(convolve(np.ones((4, 1, 2, 3), np.float32)).shape, (4, 1, 0, 2))

    def test_export_and_cross_lowering_omit_native_kernel(self):
        traced = jax.jit(PALLAS_LAYER).trace(*ARGUMENTS)
        self.assertEqual(models.count_kernel_calls(traced.lower().as_text()), 1)
        self.assertEqual(
            models.count_kernel_calls(traced.lower(lowering_platforms=("cuda",)).as_text()), 0
        )
        self.assertEqual(
            models.count_kernel_calls(
                jax.export.export(jax.jit(PALLAS_LAYER))(*ARGUMENTS).mlir_module()
            ),
            0,
        )

    def test_kernel_is_used_under_shard_map_but_not_automatic_sharding(self):
        stdout = models.run_python("""
            import jax
            jax.config.update("jax_num_cpu_devices", 2)
            from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
            from tests import models
            from tests.kernels.kernel_test import ARGUMENTS, PALLAS_LAYER, XLA_LAYER
            mesh = Mesh(jax.devices(), "i")
            x = jax.device_put(ARGUMENTS[0], NamedSharding(mesh, P("i")))
            in_specs = P("i"), P(), P()
            manual = jax.shard_map(PALLAS_LAYER, mesh=mesh, in_specs=in_specs, out_specs=P("i"))
            for function in map(jax.jit, (manual, PALLAS_LAYER)):
                models.assert_close(function(x, *ARGUMENTS[1:]), XLA_LAYER(*ARGUMENTS))
                print(models.count_kernel_calls(function.lower(x, *ARGUMENTS[1:]).as_text()))
        """)
        self.assertEqual(stdout.split(), ["1", "0"])
