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

PADDED = Window((3, 2), (1, 1), (1, 2), ((1, 0), (2, 1)))


def compute_loss(kernels, window, x, w):
    if kernels == "xla":  # In jax 0.11, XLA's gradient is wrong if the padding exceeds the window.
        x, window = window.materialize_padding(x, 0)
    config, epilogue = KernelConfig(kernels=kernels), Epilogue.from_function(jnp.tanh)
    return jnp.sin(convolution.convolve(config, x, w, window, epilogue=epilogue)).sum()


def make_arguments(window):
    rng = np.random.default_rng(0)
    x = models.sample_array(rng, (2, *(9, 8)[: len(window.shape)], 3))
    return x, 0.2 * models.sample_array(rng, (5, 3, *window.shape))


class ConvolutionGradientsTest(parameterized.TestCase):
    def assert_matches_xla(self, transform, window):
        """Returns the number of kernel calls."""
        actual, expected = (
            jax.jit(transform(functools.partial(compute_loss, kernels, window)))
            for kernels in ("pallas", "xla")
        )
        arguments = make_arguments(window)
        jax.tree.map(models.assert_close, actual(*arguments), expected(*arguments))
        return models.count_kernel_calls(actual.lower(*arguments).as_text())

    @parameterized.parameters(
        PADDED,
        Window((3, 3), (2, 3), (1, 1), ((1, 1), (0, 0))),
        Window((2,), (1,), (1,), ((3, 0),)),
        Window.make_pointwise(2),
    )
    def test_forward_and_both_gradients_use_the_kernel(self, window):
        self.assertEqual(self.assert_matches_xla(lambda f: jax.grad(f, (0, 1)), window), 3)

    @parameterized.named_parameters(
        ("jvp", lambda f: lambda *xs: jax.jvp(f, xs, xs)),
        (
            "second_order",
            lambda f: jax.grad(
                lambda *xs: sum((g**2).sum() for g in jax.grad(f, (0, 1))(*xs)), (0, 1)
            ),
        ),
        ("per_example", lambda f: lambda x, w: jax.vmap(jax.grad(f, 1), (0, None))(x[:, None], w)),
    )
    def test_other_transformations_match_xla(self, transform):
        self.assert_matches_xla(transform, PADDED)
