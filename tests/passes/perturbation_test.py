"""Compares optimized and unoptimized runs of each pass's pattern, with random shapes and values.

`PERTURBATION_ROUNDS` is the number of graphs that are generated for each pattern.
"""

import collections
import os
import zlib

import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

ROUND_COUNT = int(os.environ.get("PERTURBATION_ROUNDS", 16))
F = np.float32


class RandomChoices:
    """Random choices that are biased toward the first option, with which the pattern matches."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def choose_option(self, default, *alternatives):
        return (
            default
            if self.rng.random() < 0.7
            else alternatives[self.rng.integers(len(alternatives))]
        )

    def sample_feed(self, *shape):
        x = models.sample_array(self.rng, shape)
        x.flat[self.rng.integers(x.size)] *= self.choose_option(1, 1, np.inf, np.nan)
        return x

    def sample_weights(self, *shape, dtype=F):
        return models.sample_array(self.rng, shape, dtype)

    def sample_operand(self, *shape):
        """Returns weights that broadcast against `shape`, and may add an axis to it."""
        sizes = [self.choose_option(size, 1) for size in shape]
        return self.sample_weights(
            *self.choose_option(sizes, sizes[1:], sizes[-1:], [], [1, *sizes], [2, *sizes])
        )

    def sample_scalar(self, value):
        return np.full(self.choose_option((), (1,), (1, 1), (1,) * 5), value, F)


def draw_attention(draw):
    heads, queries = draw.choose_option(6, 1), draw.choose_option(4, 1)
    repeats, merged = draw.choose_option(
        ([1, 1, 3, 1, 1], [1, 6, 5, 8]), ([3, 1, 1, 1, 1], [1, 6, 5, 8])
    )
    body = f"""e = Expand(k, repeats)  f = Expand(v, repeats)  g = Reshape(e, merged)
        h = Reshape(f, merged)  t = Transpose<perm = [0, 1, 3, 2]>(g)  s = MatMul(q, t)
        u = {draw.choose_option("Mul(s, scale)", "Div(s, scale)", "Div(scale, s)")}
        b = Add(u, bias)
        p = Softmax<axis = {draw.choose_option(-1, 3, 2, 1)}>(b)  y = MatMul(p, h)"""
    q = draw.sample_feed(
        *draw.choose_option((1, heads, queries, 8), (2, heads, queries, 8), (queries, 8))
    )
    feeds = {
        "q": q,
        "k": draw.sample_weights(1, 2, 1, 5, 8),
        "v": draw.sample_weights(1, 2, 1, 5, 8),
    }
    bias = draw.sample_operand(1, 6, queries, 5)
    return (
        body,
        feeds,
        {"repeats": repeats, "merged": merged, "scale": draw.sample_scalar(0.3), "bias": bias},
    )


def draw_layer_norm(draw):
    def format_mean(name):
        keepdims, axes = draw.choose_option(1, 0), draw.choose_option("last", "other")
        return f"ReduceMean<keepdims = {keepdims}>({name}, {axes})"

    centered = draw.choose_option("d", "x")
    body = f"""m = {format_mean("x")}  d = {draw.choose_option("Sub(x, m)", "Sub(m, x)")}
        s = Pow({centered}, two)  v = {format_mean("s")}
        e = Add(v, epsilon)  r = Sqrt(e)  y = Div({draw.choose_option(centered, "x")}, r)"""
    other = draw.choose_option([0], [-2], [-1, -2], [])
    weights = {"two": draw.sample_scalar(2), "epsilon": draw.sample_scalar(0.1), "last": [-1]}
    return (
        body,
        {"x": draw.sample_feed(*draw.choose_option((4, 4), (4, 4, 4)))},
        weights | {"other": np.int64(other)},
    )


def draw_group_norm(draw):
    groups = draw.choose_option(2, 4, 8)
    body = "g = Reshape(x, into)  n = InstanceNormalization(g, scale, bias)  y = Reshape(n, back)"
    shape = draw.choose_option((2, 4, 2, 3), (2, 2, 4, 3), (2, 3, 8), (2, 24))
    weights = {
        "scale": draw.sample_weights(groups),
        "bias": draw.sample_weights(groups),
        "back": list(shape),
    }
    return (
        body,
        {"x": draw.sample_feed(*shape)},
        weights | {"into": [draw.choose_option(0, 2, 1), groups, -1]},
    )


def draw_padded_convolution(draw):
    pads = [
        0,
        draw.choose_option(0, 1),
        draw.choose_option(1, -1),
        2,
        draw.choose_option(0, 1),
        0,
        0,
        draw.choose_option(1, -1),
    ]
    mode = draw.choose_option("constant", "edge")
    attribute = draw.choose_option(
        "pads = [1, 0, 0, 1]", 'auto_pad = "SAME_UPPER"', "strides = [2, 1]"
    )
    body = f'p = Pad<mode = "{mode}">(x, pads, fill)  y = Conv<{attribute}>(p, w)'
    weights = {
        "pads": pads,
        "fill": F(draw.choose_option(0, 1)),
        "w": draw.sample_weights(3, 2 + pads[1], 3, 3),
    }
    return body, {"x": draw.sample_feed(1, 2, 6, 6)}, weights


def draw_channels_last(draw):
    consumer = draw.choose_option(
        f"Concat<axis = {draw.choose_option(1, -1, -3, 0)}>(b, b)",
        f"Softmax<axis = {draw.choose_option(1, -1, 2)}>(b)",
        f"ReduceMax<keepdims = {draw.choose_option(1, 0)}>(b, axes)",
        "Slice(b, starts, ends, axes)",
        "MaxPool<kernel_shape = [2, 1]>(b)",
        "BatchNormalization(b, vector, vector, vector, positive)",
    )
    combine = draw.choose_option(
        "Add(a, operand)", "Mul(operand, a)", "PRelu(a, operand)", "Max(a, operand)"
    )
    weights = {
        "w": draw.sample_weights(4, 4, 1, 1),
        "operand": draw.sample_operand(1, 4, 4, 4),
        "starts": [1],
    }
    weights |= {
        "ends": [3],
        "axes": [draw.choose_option(1, -1, 0)],
        "vector": draw.sample_weights(4),
    }
    body = f"a = Conv(x, w)  b = {combine}  y = {consumer}"
    return (
        body,
        {"x": draw.sample_feed(1, 4, 4, 4)},
        weights | {"positive": abs(draw.sample_weights(4))},
    )


def draw_transposed_convolution(draw):
    stride, dilation, group = (
        draw.choose_option(2, 1, 3, 4),
        draw.choose_option(1, 2, 3),
        draw.choose_option(1, 2),
    )
    attributes = f"strides = [{stride}, 2], dilations = [{dilation}, 1], group = {group}"
    w = draw.sample_weights(4, 3, draw.choose_option(3, 1, 2, 4), draw.choose_option(3, 2))
    output_padding = [0, draw.choose_option(0, 1)]
    body = f"y = ConvTranspose<{attributes}, output_padding = {output_padding}>(x, w, b)"
    return body, {"x": draw.sample_feed(1, 4, 3, 3)}, {"w": w, "b": draw.sample_weights(3 * group)}


def draw_reshaped_gemm(draw):
    shape = draw.choose_option([2, 3, 4], [0, -1], [4, 6], [-1], [3, 2, 1, 4])
    body = "g = Gemm(x, w, c)  r = Reshape(g, shape)  a = Add(r, operand)  y = Relu(a)"
    c, result = draw.sample_weights(*draw.choose_option((4,), (6, 4), (6, 1), ())), np.empty((6, 4))
    operand = draw.sample_operand(*result.reshape([n or 6 for n in shape]).shape)
    return (
        body,
        {"x": draw.sample_feed(6, 5)},
        {"w": draw.sample_weights(5, 4), "c": c, "shape": shape, "operand": operand},
    )


def draw_quantized_product(draw):
    depth, axis = draw.choose_option(4, 40000), draw.choose_option(1, 0)
    scale = F(draw.choose_option(0.01, -0.01))
    w_scale = abs(
        draw.sample_weights(*draw.choose_option((), (4 if axis or depth == 4 else depth,)))
    ) + F(0.1)
    bias = draw.choose_option(
        draw.sample_weights(4, dtype=np.int8).astype(np.int32), np.int32([2**31 - 1] * 4)
    )
    body = f"""a = DequantizeLinear(x, scale)  b = DequantizeLinear<axis = {axis}>(w, w_scale)
        c = DequantizeLinear<axis = 0>(bias, unit)
        y = {draw.choose_option("Gemm(a, b, c)", "Gemm<alpha = 2.0>(a, b, c)", "MatMul(a, b)")}"""
    unit = scale * (w_scale if w_scale.size in (1, 4) else F(1)) * F(draw.choose_option(1, 2))
    weights = {"scale": scale, "w_scale": w_scale, "unit": unit, "bias": bias}
    w = draw.sample_weights(depth, 4, dtype=np.uint8) | 240
    return body, {"x": draw.sample_weights(3, depth, dtype=np.uint8) | 240}, weights | {"w": w}


def draw_requantized_pool(draw):
    scale = draw.choose_option(0.5, -0.5)
    body = """a = DequantizeLinear(x, scale, zero)
        b = MaxPool<kernel_shape = [2], pads = [1, 0]>(a)
        y = QuantizeLinear(b, other_scale, other_zero)"""
    weights = {
        "scale": F(scale),
        "other_scale": F(draw.choose_option(scale, 1)),
        "zero": np.int8(3),
    }
    other_zero = draw.choose_option(np.int8(3), np.int8(0), np.uint8(3))
    return (
        body,
        {"x": draw.sample_weights(1, 2, 6, dtype=np.int8)},
        weights | {"other_zero": other_zero},
    )


PATTERNS = [function for name, function in list(globals().items()) if name.startswith("draw_")]


class PerturbationTest(parameterized.TestCase):
    @parameterized.named_parameters((each.__name__.removeprefix("draw"), each) for each in PATTERNS)
    def test_optimized_result_matches_unoptimized(self, draw_graph):
        unoptimized, outcomes = jaxort.SessionOptions(), collections.Counter()
        unoptimized.graph_optimization_level = jaxort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for index in range(ROUND_COUNT):
            body, feeds, weights = draw_graph(
                RandomChoices([zlib.crc32(draw_graph.__name__.encode()), index])
            )
            types = {name: x.dtype.name.removesuffix("32") for name, x in feeds.items()}
            ports = ", ".join(f"{types[name]}{list(x.shape)} {name}" for name, x in feeds.items())
            model = models.parse_model(f"({ports}) => (y) {{ {body} }}", **weights)
            try:
                unoptimized_session = models.create_session(model, sess_options=unoptimized)
                (expected,) = unoptimized_session.run(None, feeds)
            except jaxort.errors.Error:  # The perturbation made the graph invalid.
                outcomes["invalid"] += 1
                continue
            with self.subTest(index=index, body=body):
                session = models.create_session(model)
                models.assert_close(session.run(None, feeds)[0], expected, 2e-4)
                outcomes["rewritten"] += models.count_device_steps(
                    session
                ) != models.count_device_steps(unoptimized_session)
        self.assertLessEqual(outcomes["invalid"], ROUND_COUNT // 2)
        self.assertGreater(outcomes["rewritten"], 0)
