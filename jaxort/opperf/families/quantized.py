"""Cases for 8-bit activations and low-bit weights, in onnxruntime's fastest dtypes."""

import math

import numpy as np

from jaxort.opperf.cases import (
    Case,
    TensorSpec,
    as_initializer,
    make_booleans,
    make_case,
    make_cases,
    make_floats,
    make_integers,
    make_weight,
)
from jaxort.opperf.families import (
    Cases,
    SizeSelector,
    networks,
    register_family,
    with_microsoft_domain,
)

# Pairs of a scale and a zero point.
_X = np.float32(0.02), np.uint8(128)
_W = np.float32(0.001), np.int8(0)
_Y = np.float32(0.037), np.uint8(120)


def _make_uint8_input(*shape: int) -> TensorSpec:
    return make_integers(*shape, dtype=np.uint8)


def _make_int8_weight(*shape: int) -> TensorSpec:
    return as_initializer(make_integers(*shape, dtype=np.int8, within=(-127, 128)))


def _make_bias(size: int) -> TensorSpec:
    return as_initializer(make_integers(size, dtype=np.int32, within=(-5000, 5000)))


def _get_output_quantization(term_count: int) -> tuple[np.float32, np.uint8]:
    """Returns the scale and zero point with which sums of `term_count` products fill uint8."""
    return np.float32(0.0035 * math.sqrt(term_count)), np.uint8(128)


def _with_rounding_tolerance(*cases: Case) -> list[Case]:
    """Raises the tolerance, since a last-bit difference can change a result by a whole step."""
    return [rounded_case.with_fields(tolerance=0.01) for rounded_case in cases]


@register_family
def quantized_convolution(select_size: SizeSelector) -> Cases:
    """The large cases are layers of ResNet-50 at batch size 8."""
    batch, channels, side = select_size((1, 8, 14), (8, 64, 56))
    layers = {
        "3x3": (channels, channels, side, 3),
        "1x1": (4 * channels, channels, side, 1),
        "deep 3x3": (4 * channels, 4 * channels, side // 4, 3),
    }
    for name, (inputs, outputs, extent, kernel_size) in layers.items():
        x, w = (
            _make_uint8_input(batch, inputs, extent, extent),
            _make_int8_weight(outputs, inputs, kernel_size, kernel_size),
        )
        operands, pads = (
            (*_X, w, *_W, *_get_output_quantization(inputs * kernel_size**2), _make_bias(outputs)),
            [kernel_size // 2] * 4,
        )
        yield from _with_rounding_tolerance(
            make_case("QLinearConv", x, *operands, pads=pads).with_fields(variant=name)
        )
        yield make_case("ConvInteger", x, w, _X[1], pads=pads).with_fields(variant=name)


@register_family
def quantized_product(select_size: SizeSelector) -> Cases:
    rows, depth, columns = networks.get_matmul_sizes(select_size)
    a, floats, b = (
        _make_uint8_input(rows, depth),
        make_floats(rows, depth),
        _make_int8_weight(depth, columns),
    )
    yield make_case("MatMulInteger", a, b, _X[1])
    yield make_case(with_microsoft_domain("MatMulIntegerToFloat"), a, b, _X[0], _W[0], _X[1])
    blocks = depth // 32
    packed = as_initializer(_make_uint8_input(columns, blocks, 16)), make_weight(columns, blocks)
    yield make_case(
        with_microsoft_domain("MatMulNBits"), floats, *packed, K=depth, N=columns, block_size=32
    )
    yield from _with_rounding_tolerance(
        make_case("QLinearMatMul", a, *_X, b, *_W, *_get_output_quantization(depth)),
        make_case(
            with_microsoft_domain("QGemm"),
            a,
            *_X,
            b,
            *_W,
            _make_bias(columns),
            *_get_output_quantization(depth),
        ),
        make_case(with_microsoft_domain("DynamicQuantizeMatMul"), floats, b, *_W),
    )
    tokens, heads, size = networks.get_attention_sizes(select_size)
    x, w = (
        _make_uint8_input(1, tokens, heads * size),
        _make_int8_weight(heads * size, 3 * heads * size),
    )
    operands = make_weight(w.shape[1]), _X[0], _W[0], None, _X[1], _W[1]
    yield make_case(with_microsoft_domain("QAttention"), x, w, *operands, num_heads=heads)
    steps, batch, width = networks.get_recurrent_sizes(select_size)
    x, w = make_floats(steps, batch, width), _make_int8_weight(1, width, 4 * width)
    scaled = x, w, w, *[None] * 5, *[np.array([term]) for term in _W] * 2
    # onnxruntime rounds the activations to 8 bits, and jaxort does not.
    yield make_case(
        with_microsoft_domain("DynamicQuantizeLSTM"), *scaled, hidden_size=width
    ).with_fields(tolerance=0.05)


@register_family
def quantization(select_size: SizeSelector) -> Cases:
    _, channels, side, _ = shape = networks.get_image_shape(select_size)
    x, operands = _make_uint8_input(*shape), (_make_uint8_input(*shape), *_X)
    yield make_case("DequantizeLinear", *operands)
    yield make_case(
        with_microsoft_domain("NhwcMaxPool"),
        _make_uint8_input(1, side, side, channels),
        **networks.POOL_ATTRIBUTES,
    )
    rows = channels * side
    table = (
        as_initializer(_make_uint8_input(rows, 512)),
        make_integers(rows // 8, within=(0, rows)),
        make_weight(rows, 32),
    )
    yield make_case(with_microsoft_domain("GatherBlockQuantized"), *table, block_size=32)
    yield from _with_rounding_tolerance(
        make_case("QuantizeLinear", make_floats(*shape), *_X),
        make_case("DynamicQuantizeLinear", make_floats(*shape)).with_fields(outputs=3),
        *make_cases(with_microsoft_domain("QLinearAdd QLinearMul"), *operands, *operands, *_Y),
        make_case(with_microsoft_domain("QLinearLeakyRelu"), *operands, *_Y),
        make_case(
            with_microsoft_domain("QLinearSigmoid"), *operands, np.float32(1 / 256), np.uint8(0)
        ),
        make_case(
            with_microsoft_domain("QLinearSoftmax"),
            *operands,
            np.float32(1 / 256),
            np.uint8(128),
            opset=13,
        ),
        make_case(with_microsoft_domain("QLinearGlobalAveragePool"), *operands, *_Y),
        make_case(
            with_microsoft_domain("QLinearAveragePool"), *operands, *_Y, **networks.POOL_ATTRIBUTES
        ),
        make_case(with_microsoft_domain("QLinearConcat"), *_Y, *operands, *operands, axis=1),
        make_case(
            with_microsoft_domain("QLinearWhere"),
            make_booleans(*x.shape),
            *operands,
            *operands,
            *_Y,
        ),
    )
