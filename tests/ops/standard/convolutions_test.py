import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models


def generate_case(seed):
    """Returns an RNG, the shapes of an input and its weights, and the node's attributes."""
    rng = np.random.default_rng(seed)
    rank = rng.choice([1, 2, 2, 2, 3])
    group, inputs, outputs = [
        (1, 3, 20),
        (1, 17, 33),
        (1, 64, 8),
        (3, 5, 2),
        (21, 1, 1),
        (4, 1, 2),
    ][seed % 6]
    kernel, strides, dilations = (rng.integers(1, limit, rank) for limit in (4, 4, 3))
    sizes = (kernel - 1) * dilations + rng.integers(1, 9, rank)
    attributes = {
        "group": group,
        "strides": strides.tolist(),
        "dilations": dilations.tolist(),
        "pads": rng.integers(0, 4, 2 * rank).tolist(),
    }
    return (
        rng,
        (rng.integers(1, 3), group * inputs, *sizes),
        (group * outputs, inputs, *kernel),
        attributes,
    )


def compute_exact_convolution(x, w, x_zero_point, w_zero_point, *, group, strides, dilations, pads):
    """Convolves in int64 NumPy. onnxruntime saturates without VNNI, so it cannot be the oracle."""
    rank = x.ndim - 2
    x = np.pad(x.astype(np.int64) - x_zero_point, [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T])
    w = (w.astype(np.int64).T - w_zero_point).T
    spans = (np.array(w.shape[2:]) - 1) * dilations + 1
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    windows = windows[:, :, *(slice(None, None, step) for step in (*strides, *dilations))]
    axes = ([1, *range(2 + rank, 2 + 2 * rank)], range(1, w.ndim))
    parts = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, axes) for a, b in parts], -1), -1, 1)


def requantize_sums(sums, bias, x_scale, w_scale, y_scale, y_zero_point):
    scale = (x_scale * w_scale) / y_scale
    y = np.rint((np.moveaxis(sums, 1, -1) + bias).astype(np.float32) * scale) + y_zero_point
    limits = np.iinfo(y_zero_point.dtype)
    return np.moveaxis(y.clip(limits.min, limits.max).astype(y_zero_point.dtype), -1, 1)


class ConvolutionsTest(parameterized.TestCase):
    @parameterized.parameters(range(18))
    def test_float32_matches_baseline(self, seed):
        rng, x_shape, w_shape, attributes = generate_case(seed)
        inputs = [models.sample_array(rng, shape) for shape in (x_shape, w_shape, w_shape[0])]
        models.assert_agrees(
            *models.make_node_model("Conv", inputs, fed=[0] if seed % 5 else None, **attributes)
        )

    @parameterized.parameters(range(12))
    def test_conv_transpose_matches_baseline(self, seed):
        rng, x_shape, w_shape, attributes = generate_case(seed)
        group, (outputs, inputs, *window) = attributes["group"], w_shape
        attributes["output_padding"] = rng.integers(attributes["strides"]).tolist()
        shapes = (
            (*x_shape[:2], *(n + 7 for n in x_shape[2:])),
            (group * inputs, outputs // group, *window),
        )
        arrays = [models.sample_array(rng, shape) for shape in (*shapes, outputs)]
        models.assert_node_agrees("ConvTranspose", arrays, **attributes)

    @parameterized.parameters(range(24))
    def test_quantized_is_bit_exact(self, seed):
        rng, x_shape, w_shape, attributes = generate_case(seed)
        x_type, w_type = rng.choice([np.int8, np.uint8], 2)
        x, w = models.sample_array(rng, x_shape, x_type), models.sample_array(rng, w_shape, w_type)
        x_zero, y_zero = models.sample_array(rng, (), x_type), models.sample_array(rng, (), x_type)
        symmetric = np.full(len(w), 128 if w_type == np.uint8 else 0, w_type)
        w_zero = symmetric if seed % 4 else models.sample_array(rng, len(w), w_type)
        x_scale, w_scale = np.float32(0.03), rng.uniform(0.001, 0.01, len(w)).astype(np.float32)
        y_scale, bias = (
            np.float32(0.02 * w[0].size ** 0.5),
            rng.integers(-9999, 9999, len(w), np.int32),
        )
        sums = compute_exact_convolution(x, w, x_zero, w_zero, **attributes)
        expected = requantize_sums(sums, bias, x_scale, w_scale, y_scale, y_zero)

        fed = [0] if seed % 5 else None
        actual = models.run_node("ConvInteger", [x, w, x_zero, w_zero], fed=fed, **attributes)
        models.assert_close(actual, sums.astype(np.int32))
        inputs = [x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias]
        model, feeds = models.make_node_model("QLinearConv", inputs, fed=fed, **attributes)
        for kernels in ("pallas", "xla"):
            models.assert_close(
                jaxort.InferenceSession(model, kernels=kernels).run(None, feeds)[0], expected
            )

        # The same convolution in the QDQ format that quantizers emit.
        attribute_text = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        name = np.dtype(x_type).name
        graph = f"""({name}[{",".join("?" * x.ndim)}] x) => (y) {{
            a = DequantizeLinear(x, xs, xz)
            b = DequantizeLinear<axis = 0>(w, ws, wz)
            c = DequantizeLinear<axis = 0>(bias, bs)
            d = Conv<{attribute_text}>(a, b, c)
            y = QuantizeLinear(d, ys, yz)
        }}"""
        constants = dict(
            zip(["xs", "xz", "w", "ws", "wz", "ys", "yz", "bias"], inputs[1:], strict=True)
        )
        session = jaxort.InferenceSession(
            models.parse_model(graph, bs=x_scale * w_scale, **constants)
        )
        models.assert_close(session.run(None, {"x": x})[0], expected)
        self.assertEqual(
            models.count_kernel_calls(models.get_compiled_text(session)) > 0, models.ON_CPU
        )

    def test_ties_round_to_even_before_the_zero_point_is_added(self):
        x, w = np.array([[[1, 3, 5, 7]]], np.uint8), np.ones((1, 1, 1), np.int8)
        one, two = np.float32(1), np.float32(2)
        y = models.run_node(
            "QLinearConv", [x, one, np.uint8(0), w, one, np.int8(0), two, np.uint8(1)], fed=[0]
        )
        self.assertEqual(y.tolist(), [[[1, 3, 3, 5]]])

    @parameterized.parameters("SAME_UPPER", "SAME_LOWER", "VALID")
    def test_auto_pad(self, auto_pad):
        rng = np.random.default_rng(0)
        inputs = [models.sample_array(rng, (1, 2, 8, 7)), models.sample_array(rng, (3, 2, 2, 3))]
        models.assert_node_agrees("Conv", inputs, auto_pad=auto_pad, strides=[1, 2])

    def test_same_padding_includes_dilation(self):
        x, w = np.array([[[1, 2, 3, 4]]], np.float32), np.ones((1, 1, 2), np.float32)
        y = models.run_node("Conv", [x, w], auto_pad="SAME_UPPER", dilations=[3])
        self.assertEqual(y.tolist(), [[[3, 5, 2, 3]]])

    @parameterized.parameters(np.float16, np.float64)
    def test_float16_and_float64(self, dtype):
        y = models.run_node(
            "Conv", [np.full((1, 2, 3), 1 + 2**-9, dtype), np.ones((1, 2, 2), dtype)], fed=[0]
        )
        models.assert_close(y, np.full((1, 1, 2), 4 + 2**-7, dtype), 0)

    def test_empty_batch(self):
        y = models.run_node(
            "Conv", [np.ones((0, 8, 5, 5), np.float32), np.ones((4, 8, 3, 3), np.float32)], fed=[0]
        )
        self.assertEqual(y.shape, (0, 4, 3, 3))

    @parameterized.parameters(
        ({"group": 2}, "do not fit 8 input channels"),
        ({"strides": [0, 1]}, "must be positive"),
        ({"pads": [1, 1]}, "do not fit 2 spatial axes"),
        ({"dilations": [9, 9]}, "does not fit in the padded image"),
    )
    def test_invalid_window_attributes_raise(self, attributes, message):
        inputs = [np.ones((1, 8, 5, 5), np.float32), np.ones((4, 8, 3, 3), np.float32)]
        with self.assertRaisesRegex(jaxort.errors.Fail, f"Node 'node' .*{message}"):
            models.run_node("Conv", inputs, fed=[0], **attributes)
