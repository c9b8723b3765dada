"""Cases for floating-point neural network layers."""

from typing import Any

import numpy as np

from jaxort.opperf.cases import (
    Shape,
    TensorSpec,
    as_initializer,
    make_case,
    make_cases,
    make_fixed_feed,
    make_floats,
    make_integers,
    make_weight,
)
from jaxort.opperf.families import Cases, SizeSelector, register_family, with_microsoft_domain

POOL_ATTRIBUTES: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}


def get_image_shape(select_size: SizeSelector) -> Shape:
    """Returns an NCHW shape. The large one is the input of ResNet's first pooling layer."""
    return select_size((1, 8, 16, 16), (1, 64, 112, 112))


def get_matmul_sizes(select_size: SizeSelector) -> Shape:
    """Returns M, K and N. The large sizes are those of BERT's feed-forward layer."""
    return select_size((8, 64, 64), (128, 768, 3072))


def get_attention_sizes(select_size: SizeSelector) -> Shape:
    """Returns the sequence length, the head count and the head size."""
    return select_size((16, 2, 16), (384, 12, 64))


def get_recurrent_sizes(select_size: SizeSelector) -> Shape:
    """Returns the sequence length, the batch size and the hidden size."""
    return select_size((4, 1, 16), (64, 8, 256))


@register_family
def convolution(select_size: SizeSelector) -> Cases:
    channels, side = select_size((8, 16), (128, 56))
    x, b, pads = make_floats(1, channels, side, side), make_weight(channels), [1] * 4
    w = make_weight(channels, channels, 3, 3)
    yield make_case("Conv", x, w, b, pads=pads)
    yield make_case("Conv", x, make_weight(4 * channels, channels, 1, 1)).with_fields(
        variant="pointwise"
    )
    depthwise = make_case("Conv", x, make_weight(channels, 1, 3, 3), b, pads=pads, group=channels)
    yield depthwise.with_fields(variant="depthwise")
    yield make_case(with_microsoft_domain("FusedConv"), x, w, b, pads=pads, activation="Relu")
    half = side // 2
    yield make_case(
        "DeformConv",
        make_floats(1, channels, half, half),
        w,
        make_floats(1, 18, half, half),
        pads=pads,
    )
    sequence = make_floats(1, 16 * channels, 8 * side)
    yield make_case("CausalConvWithState", sequence, make_weight(16 * channels, 1, 4)).with_fields(
        outputs=2
    )


@register_family
def transposed_convolution(select_size: SizeSelector) -> Cases:
    """The shapes are those of MXNet's opperf."""
    for rank in 1, 2:
        x, w = make_floats(32, 3, *[select_size(64, 256)] * rank), make_weight(3, 64, *[3] * rank)
        yield make_case("ConvTranspose", x, w, make_weight(64)).with_fields(variant=f"{rank}-D")


@register_family
def pooling(select_size: SizeSelector) -> Cases:
    _, channels, side, _ = shape = get_image_shape(select_size)
    yield from make_cases("AveragePool LpPool MaxPool", make_floats(*shape), **POOL_ATTRIBUTES)
    yield from make_cases("GlobalAveragePool GlobalLpPool GlobalMaxPool", make_floats(*shape))
    pooled = 1, channels, side // 2, side // 2
    indices = make_fixed_feed(4 * np.arange(np.prod(pooled)).reshape(pooled))
    yield make_case("MaxUnpool", make_floats(*pooled), indices, kernel_shape=[2, 2], strides=[2, 2])


@register_family
def normalization(select_size: SizeSelector) -> Cases:
    image, rows = (
        make_floats(*get_image_shape(select_size)),
        make_floats(*select_size((1, 16, 64), (1, 1024, 1024))),
    )
    per_channel, per_column = (
        make_weight(n, within=(0.5, 2)) for n in (image.shape[1], rows.shape[2])
    )
    yield make_case("BatchNormalization", image, *[per_channel] * 4)
    yield make_case("InstanceNormalization", image, per_channel, per_channel)
    yield make_case("GroupNormalization", image, per_channel, per_channel, num_groups=4)
    yield make_case("MeanVarianceNormalization", image, axes=[0, 2, 3])
    yield make_case("LRN", image, size=5)
    yield make_case("LpNormalization", rows)
    yield make_case("LayerNormalization", rows, per_column, per_column)
    yield make_case("RMSNormalization", rows, per_column)
    skip_operators = with_microsoft_domain(
        "SkipLayerNormalization SkipSimplifiedLayerNormalization"
    )
    yield from make_cases(skip_operators, rows, rows, per_column)
    nhwc_image = make_floats(1, *image.shape[2:], image.shape[1])
    inputs = nhwc_image, per_channel, per_channel
    yield make_case(with_microsoft_domain("GroupNorm"), *inputs, groups=4, activation=1)
    yield make_case(
        with_microsoft_domain("SkipGroupNorm"), *inputs, nhwc_image, groups=4, activation=1
    )


@register_family
def product(select_size: SizeSelector) -> Cases:
    rows, depth, columns = get_matmul_sizes(select_size)
    a, b, bias = make_floats(rows, depth), make_weight(depth, columns), make_weight(columns)
    yield from make_cases(f"MatMul {with_microsoft_domain('FusedMatMul')}", a, b)
    yield make_case("Gemm", a, b, bias)
    yield make_case(with_microsoft_domain("FusedGemm"), a, b, bias, activation="Relu")
    yield make_case("Einsum", a, b, equation="ik,kj->ij")
    experts = make_weight(8, depth, columns // 8)
    yield make_case("GroupedMatMul", a, experts, make_integers(rows, 2, within=(0, 8)))
    routed, shape = (a, make_floats(rows, 8)), (8, depth, depth)
    layer = make_weight(*shape, within=(-0.05, 0.05)), None
    yield make_case(with_microsoft_domain("MoE"), *routed, *layer, *layer[:1], k=2)
    codes = as_initializer(make_integers(*shape[:2], depth // 2, dtype=np.uint8))
    scales = make_weight(*shape[:2], within=(0.001, 0.01))
    yield make_case(with_microsoft_domain("QMoE"), *routed, codes, scales, None, codes, scales, k=2)
    yield make_case("Det", make_floats(select_size(4, 4096), 8, 8))
    yield make_case(
        with_microsoft_domain("CDist"), a, make_weight(columns, depth), metric="sqeuclidean"
    )


@register_family
def attention(select_size: SizeSelector) -> Cases:
    tokens, heads, head_size = get_attention_sizes(select_size)
    width = heads * head_size
    x, by_head = make_floats(1, tokens, width), make_floats(1, heads, tokens, head_size)
    yield from make_cases("Attention ai.onnx.preview.FlexAttention", by_head, by_head, by_head)
    yield make_case(with_microsoft_domain("MultiHeadAttention"), x, x, x, num_heads=heads)
    projection = make_weight(width, 3 * width), make_weight(3 * width)
    yield make_case(with_microsoft_domain("Attention"), x, *projection, num_heads=heads)
    key_value, lengths = (
        make_floats(1, tokens, width // 2),
        (np.array([tokens - 1], np.int32), np.int32(tokens)),
    )
    grouped = (
        with_microsoft_domain("GroupQueryAttention"),
        x,
        key_value,
        key_value,
        None,
        None,
        *lengths,
    )
    yield make_case(*grouped, num_heads=heads, kv_num_heads=heads // 2).with_fields(outputs=3)
    linear = {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": "linear"}
    yield make_case("LinearAttention", x, x, x, **linear).with_fields(outputs=2)
    table, positions = (
        make_weight(tokens, head_size // 2, within=(-1, 1)),
        make_fixed_feed([range(tokens)]),
    )
    yield make_case("RotaryEmbedding", by_head, table, table, positions)
    yield make_case(with_microsoft_domain("RotaryEmbedding"), by_head, positions, table, table)
    ids, embedding_table = (
        make_integers(1, tokens, dtype=np.int32, within=(0, tokens)),
        make_weight(tokens, width),
    )
    embedding = (
        ids,
        None,
        embedding_table,
        embedding_table,
        None,
        make_weight(width),
        make_weight(width),
    )
    yield make_case(with_microsoft_domain("EmbedLayerNormalization"), *embedding).with_fields(
        outputs=2
    )


@register_family
def recurrent(select_size: SizeSelector) -> Cases:
    steps, batch, width = get_recurrent_sizes(select_size)
    for name, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
        w, b = make_weight(1, gates * width, width), make_weight(1, 2 * gates * width)
        yield make_case(name, make_floats(steps, batch, width), w, w, b, hidden_size=width)


def _make_boxes(*shape: int, side: int, with_batch_index: bool = False) -> TensorSpec:
    """Returns box corners. With `with_batch_index`, each box starts with the index of its image."""

    def draw_boxes(rng: np.random.Generator, shape: Shape) -> np.ndarray:
        start, extent = rng.uniform(0, side / 2, (2, *shape[:-1], 2))
        return np.concatenate([np.zeros((*shape[:-1], shape[-1] - 4)), start, start + extent], -1)

    return TensorSpec((*shape, 4 + with_batch_index), np.dtype(np.float32), draw_boxes)


@register_family
def vision(select_size: SizeSelector) -> Cases:
    _, channels, side, _ = shape = get_image_shape(select_size)
    x, count = make_floats(*shape), select_size(8, 128)
    scales = np.array([1, 1, 2, 2], np.float32)
    for mode in "nearest", "linear":
        yield make_case("Resize", x, None, scales, mode=mode).with_fields(variant=mode)
    yield make_case("GridSample", x, make_floats(1, side, side, 2, within=(-1, 1)))
    yield make_case("AffineGrid", make_floats(32, 2, 3), [32, 3, side, side])
    blocks = make_floats(1, channels * 9, side * side // 4)
    yield make_case("Col2Im", blocks, [side // 2] * 2, [3, 3], pads=[1] * 4)
    bins = {"output_height": 7, "output_width": 7, "sampling_ratio": 2}
    yield make_case(
        "RoiAlign", x, _make_boxes(count, side=side), make_integers(count, within=(0, 1)), **bins
    )
    yield make_case(
        "MaxRoiPool", x, _make_boxes(count, side=side, with_batch_index=True), pooled_shape=[7, 7]
    )
    boxes, scores = (
        _make_boxes(1, 32 * count, side=side),
        make_floats(1, 4, 32 * count, within=(0, 1)),
    )
    yield make_case("NonMaxSuppression", boxes, scores, 100, np.float32(0.5), np.float32(0.1))
