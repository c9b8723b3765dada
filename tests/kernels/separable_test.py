import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels.convolution import separable, weights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.window import Window
from tests import emulators, models
from tests.kernels import harness

SAME_WINDOW = Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
WINDOWS = [
    Window((3, 3), (2, 2), (1, 1), ((0, 1), (0, 1))),
    Window((5, 2), (1, 3), (2, 1), ((7, 3), (0, 2))),
    Window((1, 3), (3, 1), (1, 1), ((2, 2), (1, 0))),
]


def apply_bias_relu(y, shift):
    return jax.nn.relu(y + shift)


def make_block_model(rng, outputs):
    shapes = {"u": (96, 8, 1, 1), "v": (96, 1, 3, 3), "w": (8, 96, 1, 1)}
    return models.parse_model(
        f"""(float[1, 8, ?, ?] x) => ({outputs.replace("b", "m")}) {{
            a = Conv(x, u)  b = Relu(a)  c = Conv<group = 96, pads = [1, 1, 1, 1]>(b, v)
            d = Conv(c, w)  y = Add(d, x)  m = ReduceMax<keepdims = 1>(b, axis)
        }}""",
        axis=np.array([0]),
        **{name: models.sample_array(rng, shape) for name, shape in shapes.items()},
    )


def count_kernel_calls_with_weights(executable):
    """Excludes the transpose kernels, which have a single operand."""
    lines = executable.as_text().splitlines()
    return sum(
        models.count_kernel_calls(line) for line in lines if re.search(r"custom-call\([^)]*,", line)
    )


class SeparableTest(parameterized.TestCase):
    def assert_matches_reference(self, cpu, window, expands=True, projects=True, last=jnp.add):
        rng = np.random.default_rng(0)
        x = models.sample_array(rng, (2, 9, 13, 7 if expands else 70))
        first, second = (
            weights.pack_panels(models.sample_array(rng, (*shape, 1, 1)), 1, cpu.target)
            for shape in ((70, 7), (21, 70))
        )
        shifting = Epilogue.from_function(apply_bias_relu, models.sample_array(rng, 70))
        residual = Epilogue.from_function(
            last, models.sample_array(rng, (*window.get_output_shape(x.shape), 21))
        )
        stages = (
            (first, shifting) if expands else None,
            (models.sample_array(rng, (*window.shape, 70)), shifting),
            (second, residual) if projects else None,
        )
        harness.assert_matches_reference(separable.KERNEL, cpu, x, *stages, window=window)

    @parameterized.named_parameters(emulators.TARGETS)
    def test_matches_reference(self, target):
        self.assert_matches_reference(harness.make_cpu_backend(target), SAME_WINDOW)

    @parameterized.parameters(itertools.product(WINDOWS, [(1, 1), (1, 0), (0, 1)]))
    def test_windows_and_optional_pointwise_stages(self, window, stages):
        self.assert_matches_reference(
            harness.make_cpu_backend(harness.HOST_TARGET), window, *stages
        )

    @parameterized.parameters(itertools.product([SAME_WINDOW, WINDOWS[0]], [True, False]))
    def test_skips_padding(self, window, expands):
        rng, cpu = np.random.default_rng(0), harness.make_cpu_backend(harness.HOST_TARGET)
        x = models.sample_array(rng, (2, 9, 13, 7 if expands else 70))
        first, second = (
            weights.pack_panels(models.sample_array(rng, (*shape, 1, 1)), 1, cpu.target)
            for shape in ((70, 7), (21, 70))
        )
        epilogue = Epilogue.from_function(apply_bias_relu, np.float32(0.5))
        taps = models.sample_array(rng, (*window.shape, 70))
        arguments = x, (first, epilogue) if expands else None, (taps, epilogue), (second, epilogue)
        extents = [(3, 16, 32, x.shape[3])]
        harness.assert_skips_padding(separable.KERNEL, cpu, arguments, extents, window=window)

    def test_epilogue_without_lowering_rule(self):
        self.assert_matches_reference(
            harness.make_cpu_backend(harness.HOST_TARGET), SAME_WINDOW, last=jnp.arctan2
        )

    @parameterized.parameters(("y", 60, 1), ("y, b", 60, 2), ("y", 12, 3))
    def test_large_image_block_fuses_into_one_kernel(self, outputs, side, kernels):
        rng = np.random.default_rng(0)
        model = make_block_model(rng, outputs)
        session = models.assert_agrees(model, {"x": models.sample_array(rng, (1, 8, side, side))})
        # Whether a kernel also transposes the 8 channels depends on the CPU's vector width.
        lines = models.get_compiled_text(session).splitlines()
        calls = sum(models.count_kernel_calls(line) for line in lines if "/Conv" in line)
        self.assertEqual(calls, kernels * models.ON_CPU)

    def test_padded_large_image_block_fuses_into_one_kernel(self):
        rng = np.random.default_rng(0)
        shapes = [(1, 8, 60, 60), (1, 8, 57, 59), (1, 8, 59, 58)]
        calls = [{"x": models.sample_array(rng, shape)} for shape in shapes]
        session = models.assert_agrees_on_all_feeds(make_block_model(rng, "y"), calls)
        # The first shape gets an exact program, and the other two share a padded program.
        exact, padded = map(count_kernel_calls_with_weights, models.get_executables(session))
        self.assertEqual((exact, padded), (models.ON_CPU, models.ON_CPU))
