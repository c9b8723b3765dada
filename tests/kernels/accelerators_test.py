"""Tests the GPU and TPU implementations: interpreted, cross-lowered, and on the local device."""

import functools
import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from absl.testing import parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxort
from jaxort.kernels import backends, convolution
from jaxort.kernels.attention import attention
from jaxort.kernels.backends import Gpu, KernelConfig, Tpu
from jaxort.kernels.convolution import weights
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.window import Window
from jaxort.ops import registry
from jaxort.ops.context import LoweringContext
from jaxort.ops.standard import quantization
from jaxort.options import Options
from tests import models
from tests.kernels import convolution_test

PALLAS = KernelConfig(kernels="pallas")
PLATFORMS = ("cuda", "tpu")
MODES = ["gpu_interpreted", "tpu_interpreted", "lowered", "on_device"]

SAME = Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
CONVOLUTIONS = {name: case for name, case in convolution_test.CASES.items() if case[2] == 1} | {
    "batch_fills_the_rows": (
        (64, 3, 4, 64),
        96,
        1,
        Window((3, 2), (2, 1), (1, 2), ((1, 1), (2, 0))),
    ),
    "ragged_batch": ((104, 3, 160), 40, 1, Window((3,), (1,), (1,), ((1, 1),))),
    "lines_fill_the_rows": ((1, 5, 56, 32), 128, 1, SAME),
    "pointwise_with_stride": (
        (64, 3, 2, 128),
        256,
        1,
        Window((1, 1), (2, 2), (1, 1), ((0, 0),) * 2),
    ),
    "volume": ((8, 2, 2, 8, 32), 32, 1, SAME + SAME[:1]),
}


def count_mosaic_calls(function, *arguments, platform):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))
    return len(re.findall(r"custom_call @(mosaic_gpu|tpu_custom_call)", lowered.as_text()))


def add_and_requantize(y, residual, scale, zero_point, y_scale, *, context):
    terms = [quantization.dequantize(x, scale, zero_point) for x in (y, residual)]
    return quantization.quantize(terms[0] + terms[1], y_scale, zero_point, context=context)


def compute_weighted_sum(x, y, z):
    x, y, z = (operand.astype(np.float32) for operand in (x, y, z))
    return x + 2 * y - z


class ImplementationsTest(parameterized.TestCase):
    def assert_matches_reference(self, mode, kernel, *arguments, **keywords):
        """Compares bit for bit with the reference implementation on the CPU."""
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.jit(functools.partial(kernel.reference, None, **keywords))(*arguments)
        run = functools.partial(kernel, PALLAS, **keywords)
        if mode == "lowered":
            for platform in PLATFORMS:
                self.assertEqual(count_mosaic_calls(run, *arguments, platform=platform), 1)
            return
        if (mode == "on_device") == models.ON_CPU:
            self.skipTest("An accelerator runs the kernels, and a CPU interprets them.")
        if mode == "tpu_interpreted":
            run = functools.partial(kernel.tpu, Tpu(interpret=True), **keywords)
        if mode == "gpu_interpreted":
            gpu = Gpu(interpret=plgpu.InterpretGPUParams())
            run = functools.partial(kernel.gpu, gpu, **keywords)
        np.testing.assert_array_equal(jax.jit(run)(*arguments), expected, strict=True)

    @parameterized.named_parameters(
        (f"{form}_{case}", form, *CONVOLUTIONS[case])
        for form, case in itertools.product(MODES, CONVOLUTIONS)
    )
    def test_requantized_convolution_with_residual(self, mode, shape, outputs, groups, window):
        rng, dtype = np.random.default_rng(0), np.int8 if len(shape) % 2 else np.uint8
        result = (*(window.get_output_shape(shape) if window.shape else shape[:-1]), outputs)
        w = models.sample_array(rng, (outputs, shape[-1], *window.shape), dtype)
        bias = rng.integers(-9999, 9999, outputs, np.int32)
        scales = rng.uniform(0.5, 1.5, outputs).astype(np.float32) / np.float32(
            150 * w[0].size ** 0.5
        )
        # Products with 1/8 are exact, fused with a sum or not. Dividing by 1.75 makes ties.
        parameters = np.float32(0.125), dtype(101), np.float32(1.75)
        epilogue = quantization.make_rescale_epilogue(
            LoweringContext(), bias, scales, np.float32(1), dtype(101)
        ) + Epilogue.from_function(
            LoweringContext().make_stage(add_and_requantize),
            models.sample_array(rng, result, dtype),
            *parameters,
        )
        x = models.sample_array(rng, shape, dtype)
        self.assert_matches_reference(
            mode, convolution.KERNEL, x, weights.pack_rows(w), dtype(77), epilogue,
            window=window, groups=groups,
        )  # fmt: skip

    @parameterized.product(mode=MODES, shape=[(), (40,), (3, 5, 1), (3, 1, 40), (2, 3, 5, 40)])
    def test_epilogue_operand_broadcasts(self, mode, shape):
        rng = np.random.default_rng(0)
        x, w = (
            models.sample_array(rng, (3, 5, 70), np.int8),
            models.sample_array(rng, (40, 70), np.int8),
        )
        epilogue = Epilogue.from_function(jnp.subtract, rng.integers(-999, 999, shape, np.int32))
        self.assert_matches_reference(
            mode, convolution.KERNEL, x, w, np.int8(-3), epilogue, window=Window(), groups=1
        )

    @parameterized.parameters(MODES)
    def test_accumulation_is_exact_beyond_float32_precision(self, mode):
        x, w = np.full((9, 1101), 255, np.uint8), np.full((8, 1101), -127, np.int8)
        self.assert_matches_reference(
            mode, convolution.KERNEL, x, w, np.uint8(0), IDENTITY, window=Window(), groups=1
        )

    @parameterized.product(
        mode=MODES,
        case=[
            (np.float32, (1031,), (), (1031,)),
            (np.float32, (2, 2048), (2, 2048), (2, 2048)),
            (jnp.bfloat16, (2, 1, 1030), (2, 2, 1), (2, 1030)),
            (np.int8, (19, 1), (1, 41), (19, 41)),
            (np.int32, (), (300,), ()),
        ],
    )
    def test_elementwise(self, mode, case):
        dtype, *shapes = case
        rng = np.random.default_rng(0)
        x, *others = (models.sample_array(rng, shape, dtype) for shape in shapes)
        self.assert_matches_reference(
            mode, elementwise, x, Epilogue.from_function(compute_weighted_sum, *others)
        )


class DispatchTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.x, self.w = np.ones((16384, 64), np.int8), np.ones((32, 64), np.int8)

    def make_matmul(self, kernels):
        config = KernelConfig(kernels=kernels)
        return lambda x, w: convolution.convolve(config, x, w, Window(), zero_point=np.int8(1))

    def patch_local_device(self, **device):
        devices = [mock.Mock(**device)] if device else []
        self.enter_context(mock.patch.object(backends, "get_local_devices", return_value=devices))
        jax.clear_caches()

    @parameterized.parameters(
        ("auto", "cuda", {}, 0),
        ("auto", "cuda", {"compute_capability": "9.0"}, 1),
        ("auto", "cuda", {"compute_capability": "8.0"}, 0),
        ("pallas", "cuda", {"compute_capability": "9.0"}, 1),
        ("xla", "cuda", {"compute_capability": "9.0"}, 0),
        ("pallas", "cuda", {}, 1),
        ("pallas", "cuda", {"compute_capability": "8.0"}, 0),
        ("pallas", "cuda", {"compute_capability": "10.0"}, 0),
        ("auto", "tpu", {"device_kind": "TPU v5 lite"}, 0),
        ("pallas", "tpu", {"device_kind": "TPU v5 lite"}, 1),
        ("pallas", "tpu", {"device_kind": "TPU v4"}, 0),
        ("pallas", "tpu", {}, 1),
    )
    def test_dispatch_depends_on_option_and_device(self, kernels, platform, device, expected):
        self.patch_local_device(**device)
        calls = count_mosaic_calls(self.make_matmul(kernels), self.x, self.w, platform=platform)
        self.assertEqual(calls, expected)

    def test_auto_selects_integer_matmul_but_not_elementwise_kernel(self):
        self.patch_local_device(compute_capability="9.0")

        def convolve_with_residual(x, w):
            residual = Epilogue.from_function(jnp.subtract, x[:, :32].astype(np.int32))
            return convolution.convolve(
                KernelConfig(), x, w, Window(), zero_point=np.int8(1), epilogue=residual
            )

        def add_to_self(x, _):
            return elementwise(KernelConfig(), x, Epilogue.from_function(jnp.add, x))

        cases = (
            (convolve_with_residual, self.x),
            (self.make_matmul("auto"), self.x[:64]),
            (add_to_self, self.x / 2),
        )
        calls = [count_mosaic_calls(function, x, self.w, platform="cuda") for function, x in cases]
        self.assertEqual(calls, [1, 1, 0])

    @parameterized.product(kernels=["auto", "pallas"], platform=PLATFORMS)
    def test_export_contains_kernel_only_if_requested(self, kernels, platform):
        self.patch_local_device(compute_capability="9.0", device_kind="TPU v5")
        exported = jax.export.export(jax.jit(self.make_matmul(kernels)), platforms=[platform])
        self.assertEqual("custom_call" in exported(self.x, self.w).mlir_module(), kernels != "auto")

    def test_xla_fallback_emits_no_integer_convolution(self):
        """XLA:GPU cannot compile an integer convolution."""
        x, w = np.ones((1, 5, 5, 4), np.int8), np.ones((6, 2, 3, 3), np.int8)
        convolve = functools.partial(convolution.convolve, PALLAS, window=SAME, groups=2)
        traced = jax.jit(convolve).trace(x, w, zero_point=np.int8(1))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        self.assertNotIn("stablehlo.convolution", text)
        self.assertRegex(text, r"dot_general.*xi8>, tensor<.*xi8>\) -> tensor<.*xi32>")


def _iterate_elementwise_operators():
    """Yields the elementwise operators that accept floats and have no required attribute."""
    for (domain, name), (operator, *_) in registry.OPERATORS.items():
        if operator.elementwise and not domain:
            schema = onnx.defs.get_schema(name)
            needs_attribute = any(attribute.required for attribute in schema.attributes.values())
            if (
                "tensor(float)" in schema.inputs[0].types
                and not needs_attribute
                and name != "CastLike"
            ):
                yield name, name, schema.min_input


class ModelsTest(parameterized.TestCase):
    def assert_lowers_and_matches(self, model, feeds, calls=1, *, is_new=False):
        """If `is_new`, onnxruntime may lack the operator, so the baseline is `kernels="xla"`."""
        function = jaxort.load(model, kernels="pallas")
        for platform in PLATFORMS:
            call_count = count_mosaic_calls(lambda m, x: m(**x), function, feeds, platform=platform)
            self.assertEqual(call_count, calls)
        xla_session = models.create_session(model, kernels="xla")
        (expected,) = (
            xla_session.run(None, feeds) if is_new else models.run_onnxruntime(model, feeds)
        )
        models.assert_close(
            models.create_session(model, kernels="pallas").run(None, feeds)[0], expected
        )

    @parameterized.named_parameters(_iterate_elementwise_operators())
    def test_elementwise_operator_fuses_as_epilogue(self, name, arity):
        rng = np.random.default_rng(0)
        model = models.parse_model(
            f"""(int8[9, 32] x, float[9, 32] other) => (y) {{
                a = MatMulInteger(x, w)  b = Cast<to = 1>(a)  c = Mul(b, scale)
                y = {name}({", ".join(["c", "other"][:arity])})
            }}""",
            29 if (is_new := not onnx.defs.has(name, 21)) else 21,
            w=models.sample_array(rng, (32, 32), np.int8),
            scale=np.float32(2**-14),
        )
        feeds = {
            "x": models.sample_array(rng, (9, 32), np.int8),
            "other": models.sample_array(rng, (9, 32)),
        }
        feeds["other"][0, :2] = np.inf, 0
        self.assert_lowers_and_matches(model, feeds, is_new=is_new)

    @parameterized.product(name=["Sum", "Mean", "Min", "Max"], shape=[(33, 200), (200,), (33, 1)])
    def test_variadic_operators(self, name, shape):
        rng = np.random.default_rng(0)
        arrays = [models.sample_array(rng, s) for s in ((33, 200), shape, (33, 200))]
        arrays[2][3, 4] = np.nan
        self.assert_lowers_and_matches(*models.make_node_model(name, arrays))

    @parameterized.parameters(np.int8, np.uint8)
    def test_quantized_convolution_and_matmul(self, dtype):
        rng, scale = np.random.default_rng(0), np.float32(0.125)
        x, w = (
            models.sample_array(rng, (2, 8, 9, 9), dtype),
            models.sample_array(rng, (5, 8, 9, 3), np.int8) >> 1,
        )
        for name, matrix in {"QLinearConv": w, "QLinearMatMul": w[0, 0]}.items():
            operands = [x, scale, dtype(9), matrix, scale, np.int8(0), np.float32(8), dtype(99)]
            self.assert_lowers_and_matches(*models.make_node_model(name, operands, fed=[0]))


class AttentionTest(parameterized.TestCase):
    @parameterized.product(
        dtype=[np.float16, jnp.bfloat16], size=[64, 20], bias=[None, (2, 1, 1, 7), (3, 5, 7)]
    )
    def test_half_precision_matches_reference(self, dtype, size, bias):
        rng = np.random.default_rng(0)
        q, k, v = (models.sample_array(rng, (2, n, 3, size), dtype) for n in (5, 7, 7))
        if bias:
            bias = models.sample_array(rng, bias, dtype)
            bias[0, ..., 4:], bias[1] = jnp.finfo(dtype).min, -np.inf
        arguments = q, k, v, np.float32(0.2), bias, None if bias is None else dtype(0)
        with jax.default_device(jax.devices("cpu")[0]):
            wide = jax.tree.map(np.float32, arguments)
            expected = attention.reference(jax.lax.Precision.HIGHEST, *wide)
        compiled = jax.jit(functools.partial(attention, KernelConfig())).lower(*arguments).compile()
        models.assert_close(
            np.float32(compiled(*arguments)), expected, 2 * jnp.finfo(dtype).eps.item()
        )
        has_cudnn = jax.default_backend() == "gpu" and size == 64
        self.assertEqual("__cudnn$fmha" in compiled.as_text(), has_cudnn)

    @parameterized.parameters(None, 0.0, 0.5)
    def test_masked_rows_do_not_depend_on_cudnn(self, substitute):
        rng = np.random.default_rng(0)
        q, k, v = (models.sample_array(rng, (4, n, 3, 8)) for n in (5, 7, 7))
        bias, min_float = models.sample_array(rng, (4, 1, 5, 7)), np.finfo(np.float32).min
        bias[0, ..., 4:], bias[1, :, 2:], bias[2, :, 1:], bias[2, ..., 0] = (min_float, -np.inf) * 2
        arguments = q, k, v, np.float32(0.2), bias, substitute and np.float32(substitute)
        xla_attention = jax.nn.dot_product_attention

        def run_fake_cudnn(*operands, scale, implementation):
            self.assertTrue(jnp.isfinite(operands[3]).all())
            return xla_attention(*operands, scale=scale)

        with mock.patch.object(jax.nn, "dot_product_attention", run_fake_cudnn):
            gpu = Gpu(is_present=True, precision=jax.lax.Precision.DEFAULT)
            actual = attention.gpu(gpu, *jax.device_put(arguments))
        models.assert_close(
            actual, attention.reference(jax.lax.Precision.HIGHEST, *arguments), 2e-2
        )

    def test_float16_attention_pattern_is_fused(self):
        rng = np.random.default_rng(0)
        model = models.parse_model(
            """(float16[2, 3, 5, 8] q, float16[2, 3, 8, 7] k, float16[2, 3, 7, 8] v) => (y) {
                scores = MatMul(q, k)  weights = Softmax(scores)  y = MatMul(weights, v)
            }"""
        )
        shapes = {"q": (2, 3, 5, 8), "k": (2, 3, 8, 7), "v": (2, 3, 7, 8)}
        feeds = {
            name: models.sample_array(rng, shape, np.float16) for name, shape in shapes.items()
        }
        self.assertNotIn(
            "Softmax", models.count_device_steps(models.assert_agrees(model, feeds, 5e-3))
        )


class PrecisionTest(parameterized.TestCase):
    @parameterized.parameters(
        ("float32", "f32", "HIGHEST"), (None, "f32", "HIGH"), ("bfloat16", "bf16", "DEFAULT")
    )
    def test_precision_option_sets_gpu_operand_dtype(self, precision, dtype, mode):
        config = Options(precision=precision).make_context("cuda").config
        x, w = (
            np.ones((1, 5, 5, 4), np.float32),
            weights.pack_rows(np.ones((6, 4, 3, 3), np.float32)),
        )
        traced = jax.jit(functools.partial(convolution.convolve, config, window=SAME)).trace(x, w)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        self.assertRegex(text, rf"convolution.*precision {mode}>.*\(tensor<1x5x5x4x{dtype}>")
        self.assertEqual(traced.out_info.dtype, np.float32)
