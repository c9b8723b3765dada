"""Bugs that users have reported in ONNX runtimes, with the expected values written out."""

import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

NAN, LARGE_INT, INT64_MIN, INT64_MAX = np.nan, 2**53 + 1, -(2**63), 2**63 - 1
F = np.float32


def make_signal(*values):
    return F([[values]])


def make_resize_case(x, scale, **attributes):
    return (
        "Resize",
        [F(x), None, F([scale])],
        {"coordinate_transformation_mode": "asymmetric", **attributes},
    )


def make_pool_case(op_type, x, kernel, stride, **attributes):
    return op_type, [make_signal(*x)], {"kernel_shape": [kernel], "strides": [stride], **attributes}


def make_conv_transpose_case(stride, **attributes):
    return (
        "ConvTranspose",
        [make_signal(1, 10), make_signal(1, 2, 3)],
        {"strides": [stride], **attributes},
    )


def make_slice_case(start, end, step):
    return "Slice", [[0, 1, 2, 3], [start], [end], [0], [step]], {}


# The attributes of an RNN whose state is the sum of its inputs so far.
SUMMING_RNN = {"hidden_size": 1, "activations": ["Relu"], "direction": "reverse", "outputs": 2}

CASES = {
    "resize_tie_down": (
        *make_resize_case([1, 2, 3], 2, nearest_mode="round_prefer_floor"),
        [1, 1, 2, 2, 3, 3],
    ),
    "resize_tie_up": (
        *make_resize_case([1, 2, 3], 2, nearest_mode="round_prefer_ceil"),
        [1, 2, 2, 3, 3, 3],
    ),
    "resize_by_the_scale_not_the_sizes": (
        *make_resize_case([0, 6, 12, 18], 0.6, mode="linear"),
        [0, 10],
    ),
    "resize_clamps": ("Resize", [F([0, 4]), None, F([2])], {"mode": "linear"}, [0, 1, 3, 4]),
    "pool_last_divisor": (
        *make_pool_case("AveragePool", [1, 2, 3, 4, 5], 2, 2, ceil_mode=1),
        [[[1.5, 3.5, 5]]],
    ),
    "pool_last_divisor_with_padding": (
        *make_pool_case(
            "AveragePool", [3, 3, 3, 3], 3, 2, ceil_mode=1, pads=[1, 1], count_include_pad=1
        ),
        [[[2, 3, 1.5]]],
    ),
    "pool_window_in_the_padding": (
        *make_pool_case("MaxPool", [1, 2, 3, 4], 2, 2, ceil_mode=1, pads=[0, 1]),
        [[[2, 4]]],
    ),
    "same_pool_with_dilation": (
        *make_pool_case("MaxPool", [5, 1, 2, 0], 2, 1, auto_pad="SAME_UPPER", dilations=[2]),
        [[[1, 5, 1, 2]]],
    ),
    "same_conv_with_dilation": (
        "Conv",
        [make_signal(1, 2, 3, 4), make_signal(1, 10)],
        {"auto_pad": "SAME_LOWER", "dilations": [3]},
        [[[20, 30, 41, 2]]],
    ),
    "transposed_same_upper": (
        *make_conv_transpose_case(2, auto_pad="SAME_UPPER"),
        [[[1, 2, 13, 20]]],
    ),
    "transposed_same_lower": (
        *make_conv_transpose_case(2, auto_pad="SAME_LOWER"),
        [[[2, 13, 20, 30]]],
    ),
    "transposed_output_shape": (*make_conv_transpose_case(2, output_shape=[3]), [[[2, 13, 20]]]),
    "transposed_groups": (
        "ConvTranspose",
        [F([[[1], [10]]]), F([[[1], [2]], [[3], [4]]]), F([0, 0, 0, 5])],
        {"group": 2},
        [[[1], [2], [30], [45]]],
    ),
    "softmax_11_flattens": ("Softmax", [np.zeros((1, 2, 2), F)], {"opset": 11}, [[[0.25] * 2] * 2]),
    "softmax_13_does_not": (
        "Softmax",
        [np.zeros((1, 2, 2), F)],
        {"opset": 13, "axis": 1},
        [[[0.5] * 2] * 2],
    ),
    "hardmax_11_flattens": ("Hardmax", [F([[[0, 1], [3, 2]]])], {"opset": 11}, [[[0, 0], [1, 0]]]),
    "batch_norm_9_trains": (
        "BatchNormalization",
        [F([[1], [5]]), *F([[1]] * 4)],
        {"opset": 9, "outputs": 5},
        [4],
    ),
    "div_truncates": ("Div", [[7, -7, 7, -7], [2, 2, -2, -2]], {}, [3, -3, -3, 3]),
    "slice_all_backwards": (*make_slice_case(INT64_MAX, INT64_MIN, -1), [3, 2, 1, 0]),
    "slice_backwards_to_the_last": (*make_slice_case(-1, INT64_MAX, -1), []),
    "slice_backwards_from_before": (*make_slice_case(INT64_MIN, INT64_MIN, -2), [0]),
    "slice_by_a_huge_step": (*make_slice_case(1, INT64_MAX, INT64_MAX), [1]),
    "quantize_half_to_even": (
        "QuantizeLinear",
        [F([0.5, 1.5, 2.5, -0.5]), F(1), np.int8(1)],
        {},
        [1, 3, 3, 1],
    ),
    "quantize_axis_0": (
        "QuantizeLinear",
        [F([[4, 4], [4, 4]]), F([1, 2])],
        {"axis": 0},
        [[4, 4], [2, 2]],
    ),
    "quantize_divides": ("QuantizeLinear", [F([45.5] * 200), F(7)], {}, [6] * 200),
    "top_k_ties": ("TopK", [F([1, 2, 2, -0.0, 0, 2]), [5]], {"outputs": 2}, [1, 2, 5, 0, 3]),
    "top_k_smallest_ties": (
        "TopK",
        [[INT64_MIN, 1, INT64_MIN, 1], [3]],
        {"outputs": 2, "largest": 0},
        [0, 2, 1],
    ),
    "top_k_nan": ("TopK", [F([1, -NAN, np.inf]), [3]], {"outputs": 2}, [1, 2, 0]),
    "gather_negative": ("Gather", [[5, 6, 7], [-1, -3]], {}, [7, 5]),
    "gather_elements_negative": ("GatherElements", [[[5, 6], [7, 8]], [[-1, -2]]], {}, [[7, 6]]),
    "gather_nd_negative": ("GatherND", [[[5, 6], [7, 8]], [[-1, -2]]], {}, [7]),
    "scatter_elements_negative": ("ScatterElements", [[0, 0, 0], [-1, -3], [8, 9]], {}, [9, 0, 8]),
    "scatter_nd_negative": ("ScatterND", [[[0, 0], [0, 0]], [[-1, -2]], [9]], {}, [[0, 0], [9, 0]]),
    "one_hot_negative": ("OneHot", [[-1, -4], 3, [0, 1]], {}, [[0, 0, 1], [0, 0, 0]]),
    "one_hot_9_negative": ("OneHot", [[-1], 3, [0, 1]], {"opset": 9}, [[0, 0, 0]]),
    "reverse_rnn_starts_at_the_length": (
        "RNN",
        [F([1, 10, 100]).reshape(3, 1, 1), make_signal(1), make_signal(1), None, np.int32([2])],
        SUMMING_RNN,
        [[[11]]],
    ),
    "nan_to_bool": ("Cast", [F([NAN, 0])], {"to": 9}, [True, False]),
    "nan_to_float16": ("Cast", [F([NAN])], {"to": 10}, [NAN]),
    "nan_to_float8": ("Cast", [F([NAN, np.inf])], {"to": 17}, [NAN, 448]),
    "nan_to_text": ("Cast", [F([NAN])], {"to": 8}, ["NaN"]),
    "int64_add": ("Add", [[LARGE_INT], [2]], {}, [LARGE_INT + 2]),
    "int64_div": ("Div", [[3 * LARGE_INT], [3]], {}, [LARGE_INT]),
    "int64_mod": ("Mod", [[LARGE_INT], [2]], {}, [1]),
    "int64_pow": ("Pow", [[3], [35]], {}, [3**35]),
    "int64_equal": ("Equal", [[LARGE_INT], [LARGE_INT - 1]], {}, [False]),
    "int64_clip": ("Clip", [[INT64_MAX], 0, LARGE_INT], {}, [LARGE_INT]),
    "int64_max": ("Max", [[LARGE_INT - 1], [LARGE_INT]], {}, [LARGE_INT]),
    "int64_matmul": ("MatMul", [[[LARGE_INT, 1]], [[1], [2]]], {}, [[LARGE_INT + 2]]),
    "int64_mean": ("ReduceMean", [[LARGE_INT, LARGE_INT]], {}, [LARGE_INT]),
    "int64_cumsum": ("CumSum", [[LARGE_INT, 2], 0], {}, [LARGE_INT, LARGE_INT + 2]),
    "int64_top_k": ("TopK", [[LARGE_INT - 1, LARGE_INT], [1]], {"outputs": 2}, [1]),
    "int64_range": ("Range", [LARGE_INT, LARGE_INT + 3, 2], {}, [LARGE_INT, LARGE_INT + 2]),
    "resize_tie_that_float32_misses": (
        "Resize",
        [np.arange(20, dtype=F), None, None, [6]],
        {"nearest_mode": "round_prefer_ceil"},
        [1, 5, 8, 11, 15, 18],
    ),
    "transposed_infinity_stays_in_its_window": (
        "ConvTranspose",
        [make_signal(1, np.inf, 2), make_signal(1, 1, 1)],
        {"strides": [2]},
        make_signal(1, 1, np.inf, np.inf, np.inf, 2, 2),
    ),
    "transposed_nan_skips_dilation_gaps": (
        "ConvTranspose",
        [make_signal(NAN, 2), make_signal(1, 3)],
        {"strides": [2], "dilations": [3]},
        make_signal(NAN, 0, 2, NAN, 0, 6),
    ),
    "nan_relu": ("Relu", [F([NAN, -1])], {}, [NAN, 0]),
    "nan_clip": ("Clip", [F([NAN, 9]), F(0), F(6)], {}, [NAN, 6]),
    **{
        f"nan_{name}": (name, [F([NAN, 1]), F([1, NAN])], {}, [NAN, NAN]) for name in ("Max", "Min")
    },
    **{
        f"nan_reduce_{name}": (f"Reduce{name}", [F([1, NAN, 2])], {}, [NAN])
        for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()  # noqa: SIM905
    },
    **{
        f"nan_{name}": (name, [F([NAN])], {}, [NAN])
        for name in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Mish", "Selu", "Softplus")
    },
}


class KnownBugsTest(parameterized.TestCase):
    @parameterized.named_parameters((name, *case) for name, case in CASES.items())
    def test_last_output(self, op_type, inputs, node_options, expected):
        for fed in (None, (0,), ()):
            model, feeds = models.make_node_model(op_type, inputs, fed=fed, **node_options)
            y = models.create_session(model).run(None, feeds)[-1]
            self.assertEqual(y.shape, np.shape(expected))
            if "float" in y.dtype.name:
                np.testing.assert_allclose(y.astype(float), expected, rtol=1e-6)
            else:
                self.assertEqual(y.tolist(), expected)

    def test_multiply_by_mask_propagates_nan(self):
        graph = "(float[3] x, bool[3] mask) => (y) { f = Cast<to = 1>(mask)  y = Mul(x, f) }"
        feeds = {"x": F([NAN, np.inf, 2]), "mask": np.array([False, False, True])}
        (y,) = models.create_session(models.parse_model(graph)).run(None, feeds)
        np.testing.assert_array_equal(y, [NAN, NAN, 2])

    def test_feed_overrides_initializer(self):
        graph = """(float[1, 2] x, float[2, 1] w, int64[1] shape) => (y) {
            a = MatMul(x, w)  y = Expand(a, shape)
        }"""
        session = jaxort.InferenceSession(models.parse_model(graph, w=F([[1], [2]]), shape=[1]))
        for feeds, expected in (
            ({}, [[21]]),
            ({"w": F([[3], [4]])}, [[43]]),
            ({"shape": np.array([2])}, [[21, 21]]),
            ({}, [[21]]),
        ):
            self.assertEqual(session.run(None, {"x": F([[1, 10]]), **feeds})[0].tolist(), expected)
