import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxort.kernels import convolution
from jaxort.kernels.convolution import weights, winograd_1d, winograd_2d
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.kernels.window import Window
from jaxort.pallas_cpu.codegen import targets
from tests import emulators, models
from tests.kernels import harness

# The input shape, the output channel count, the group count and the window.
CASES = {
    "vector": ((37,), 5, 1, Window()),
    "matrix": ((2, 25, 64), 100, 1, Window()),
    "deep": ((13, 1400), 70, 1, Window()),
    "padded": ((2, 7, 6, 19), 24, 1, Window((3, 3), (1, 1), (1, 1), ((1, 1), (2, 0)))),
    "stem": ((1, 15, 14, 3), 16, 1, Window((5, 5), (2, 2), (1, 1), ((2, 2), (2, 1)))),
    "grouped": ((1, 30, 102), 9, 3, Window((4,), (3,), (2,), ((5, 1),))),
}
# These multiply in float32 at any precision.
NARROW_GROUP_CASES = {
    "narrow": ((2, 5, 11, 76), 76, 19, Window((3, 2), (1, 2), (1, 1), ((1, 1), (1, 0))))
}


def apply_residual_relu(y, bias, residual):
    return jax.nn.relu(y + bias + residual)


class ConvolutionTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{name}_{case}", target, *(CASES | NARROW_GROUP_CASES)[case])
        for (name, target), case in itertools.product(harness.TARGETS, CASES | NARROW_GROUP_CASES)
    )
    def test_matches_reference(self, target, shape, outputs, groups, window):
        rng, cpu = np.random.default_rng(0), harness.make_cpu_backend(target)
        result = (*(window.get_output_shape(shape) if window.shape else shape[:-1]), outputs)
        for dtype in (np.float32, np.int8 if len(shape) % 2 else np.uint8):
            is_float = dtype == np.float32
            w = models.sample_array(rng, (outputs, shape[-1] // groups, *window.shape), dtype)
            w = w >> 1 if w.dtype == np.int8 and groups == 1 else w  # Seven bits.
            terms = [
                models.sample_array(rng, s, dtype).astype(dtype if is_float else np.int32)
                for s in (outputs, result)
            ]
            harness.assert_matches_reference(
                convolution.KERNEL,
                cpu,
                models.sample_array(rng, shape, dtype),
                weights.pack_panels(w, groups, cpu.target),
                None if is_float else dtype(77),
                Epilogue.from_function(apply_residual_relu, *terms),
                window=window,
                groups=groups,
            )

    @parameterized.named_parameters(
        (f"{name}_{np.dtype(dtype)}", target, dtype)
        for (name, target), dtype in itertools.product(harness.TARGETS, (np.float16, jnp.bfloat16))
    )
    def test_exactly_representable_weights_are_packed_in_16_bits(self, target, dtype):
        rng, cpu = np.random.default_rng(0), harness.make_cpu_backend(target, threads=1)
        w = models.sample_array(rng, (70, 200)).astype(dtype).astype(np.float32)
        packed = weights.pack_panels(w, 1, cpu.target, compress=True)
        self.assertEqual(packed.data.dtype, dtype)
        np.testing.assert_array_equal(weights.to_hwio(packed), w.T, strict=True)
        for rows in (1, 60):
            arguments = models.sample_array(rng, (rows, 200)), packed, None, IDENTITY
            harness.assert_matches_reference(
                convolution.KERNEL, cpu, *arguments, window=Window(), groups=1
            )

    @parameterized.parameters(1 + 2**-23, 65536 + 64, 2**-30 + 2**-40)
    def test_one_inexact_weight_forces_32_bit_packing(self, inexact_weight):
        w = np.ones((20, 30), np.float32)
        w[-1, -1] = inexact_weight
        packed = weights.pack_panels(w, 1, targets.AVX2, compress=True)
        np.testing.assert_array_equal(weights.to_hwio(packed), w.T, strict=True)

    @parameterized.product(case=list(CASES), is_native=[False, True])
    def test_bfloat16(self, case, is_native):
        if is_native and targets.AVX512_BF16 not in targets.detect_host_targets():
            self.skipTest("This CPU does not multiply bfloat16.")
        rng, (shape, outputs, groups, window) = np.random.default_rng(0), CASES[case]
        cpu = harness.make_cpu_backend(targets.AVX512_BF16 if is_native else None)
        x = models.sample_array(rng, shape)
        w = models.sample_array(rng, (outputs, shape[-1] // groups, *window.shape))
        packed = weights.pack_panels(w, groups, targets.AVX512_BF16, round_to_bfloat16=True)
        rounded = (operand.astype(jnp.bfloat16).astype(np.float32) for operand in (x, w))
        keywords = {"zero_point": None, "epilogue": IDENTITY, "window": window, "groups": groups}
        actual = convolution.KERNEL.cpu(cpu, jnp.asarray(x), packed, **keywords)
        models.assert_close(actual, convolution.KERNEL.reference(None, *rounded, **keywords))

    @parameterized.named_parameters(harness.TARGETS)
    def test_winograd_2d(self, target):
        rng, cpu = np.random.default_rng(0), harness.make_cpu_backend(target)
        window = Window((3, 3), (1, 1), (1, 1), ((1, 0), (2, 1)))
        x, w = models.sample_array(rng, (2, 10, 8, 75)), models.sample_array(rng, (70, 75, 3, 3))
        x[0, 4, 4, 70], x[1, 9, 0, 0] = np.nan, np.inf
        result = jax.ShapeDtypeStruct((2, 9, 9, 70), np.float32)
        epilogue = Epilogue.from_function(jnp.add, models.sample_array(rng, result.shape))
        packed = weights.pack_panels(w, 1, cpu.target)
        expected = convolution.KERNEL.reference(None, x, w, None, epilogue, window=window, groups=1)
        for side in (2, 4):
            plan = winograd_2d.Plan(
                side, squares=(side // 2, 2, 2), tile_height=3, padding=(1, 2), panels_per_step=2
            )
            sizes = RuntimeShape(x.shape[1:3]), RuntimeShape(result.shape[:3])
            actual = winograd_2d.compute_convolution(cpu, plan, x, packed, epilogue, result, *sizes)
            models.assert_close(actual, expected)

    @parameterized.named_parameters(
        *((name, target, 7, 3) for name, target in harness.TARGETS),
        *(
            (f"{taps}_taps", harness.HOST_TARGET, taps, taps % 2 + 1)
            for taps in (2, 3, 4, 5, 6, 8, 9, 11)
        ),
    )
    def test_winograd_1d(self, target, taps, dilation):
        rng, cpu = np.random.default_rng(0), harness.make_cpu_backend(target)
        window = Window((taps,), (1,), (dilation,), ((5, 2),))
        x, w = models.sample_array(rng, (2, 83, 75)), models.sample_array(rng, (70, 75, taps))
        x[0, 40, 70], x[1, 82, 0] = np.nan, np.inf
        result = jax.ShapeDtypeStruct((*window.get_output_shape(x.shape), 70), np.float32)
        epilogue = Epilogue.from_function(jnp.add, models.sample_array(rng, result.shape))
        expected = convolution.KERNEL.reference(None, x, w, None, epilogue, window=window, groups=1)
        plan = winograd_1d.Plan(window, tile_height=3, tiles_per_step=3, panels_per_step=2)
        packed, sizes = weights.pack_panels(w, 1, cpu.target), (x.shape[1:2], result.shape[:2])
        actual = winograd_1d.compute_convolution(
            cpu, plan, x, packed, epilogue, result, *map(RuntimeShape, sizes)
        )
        models.assert_close(actual, expected)

    def test_winograd_1d_skips_padding(self):
        rng, cpu = np.random.default_rng(0), harness.make_cpu_backend(harness.HOST_TARGET)
        window = Window((7,), (1,), (2,), ((6, 6),))
        x, w = models.sample_array(rng, (2, 1001, 64)), models.sample_array(rng, (64, 64, 7))
        packed = weights.pack_panels(w, 1, cpu.target)
        self.assertIsNotNone(winograd_1d.choose_plan(cpu, RuntimeShape((3, 1500)), packed, window))
        arguments, extents = [x, packed, None, IDENTITY], [(3, 1500, 64)]
        harness.assert_skips_padding(
            convolution.KERNEL, cpu, arguments, extents, window=window, groups=1
        )

    @parameterized.parameters(
        (28, 64, 1, True), (28, 64, 2, False), (28, 3, 1, False), (2, 512, 1, False)
    )
    def test_cost_model_selects_winograd(self, size, channels, stride, expected):
        cpu, window = (
            harness.make_cpu_backend(None),
            Window((3, 3), (stride,) * 2, (1, 1), ((1, 1),) * 2),
        )
        w = weights.pack_panels(np.zeros((64, channels, 3, 3), np.float32), 1, cpu.target)
        self.assertEqual(
            winograd_2d.choose_plan(cpu, RuntimeShape((1, size, size)), w, window) is not None,
            expected,
        )

    @parameterized.named_parameters(emulators.TARGETS)
    def test_8_bit_limits_do_not_saturate(self, target):
        x, cpu = jnp.full((7, 300), 255, np.uint8), harness.make_cpu_backend(target)
        for weight in (-128, -65, -64, 64, 65):
            w = weights.pack_panels(np.full((20, 300), weight, np.int8), 1, target)
            self.assertEqual(w.target, target.with_seven_bit_dot() if abs(weight) == 64 else target)
            y = convolution.KERNEL.cpu(cpu, x, w, jnp.uint8(0), IDENTITY, window=Window(), groups=1)
            np.testing.assert_array_equal(y, np.full((7, 20), weight * 255 * 300))

    @parameterized.parameters(
        (jnp.add, (3, 9, 20)),  # Larger than the result.
        (jnp.arctan2, (20,)),  # Has no CPU lowering rule.
    )
    def test_unfusible_epilogue_runs_after_kernel(self, function, operand_shape):
        rng = np.random.default_rng(0)
        x, w, bias, operand = (
            models.sample_array(rng, s) for s in ((9, 8), (20, 8), (20,), operand_shape)
        )
        epilogue = Epilogue.from_function(jnp.add, bias) + Epilogue.from_function(function, operand)
        cpu = harness.make_cpu_backend(targets.detect_host_targets()[0])
        harness.assert_matches_reference(
            convolution.KERNEL, cpu, x, w, None, epilogue, window=Window(), groups=1
        )

    @parameterized.product(target=targets.TARGETS, dtype=[np.float32, np.int8, np.uint8])
    def test_weight_packing_round_trips(self, target, dtype):
        for shape, groups in [
            ((70, 333, 3), 1),
            ((12, 5, 2, 3), 4),
            ((6, 1, 3, 3), 6),
            ((24, 8, 3), 3),
        ]:
            w = models.sample_array(np.random.default_rng(0), shape, dtype)
            np.testing.assert_array_equal(
                weights.to_hwio(weights.pack_panels(w, groups, target)), weights.to_hwio(w)
            )
