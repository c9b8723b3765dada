"""Cases for general array operators."""

import numpy as np
import onnx

from jaxort.opperf.cases import (
    Case,
    Shape,
    TensorSpec,
    make_booleans,
    make_case,
    make_cases,
    make_fixed_feed,
    make_floats,
    make_integers,
    make_weight,
)
from jaxort.opperf.families import Cases, SizeSelector, register_family, with_microsoft_domain


def _get_matrix_shape(select_size: SizeSelector) -> Shape:
    return select_size((32, 32), (1024, 1024))


@register_family
def unary(select_size: SizeSelector) -> Cases:
    shape = _get_matrix_shape(select_size)
    x = make_floats(*shape)
    yield from make_cases("Abs Asinh Atan Ceil Cos Cosh Erf Exp Expm1 Floor IsInf IsNaN Neg", x)
    yield from make_cases("Round Sign Sin Sinh", x)
    yield from make_cases("Acos Asin Atanh Tan", make_floats(*shape, within=(-0.9, 0.9)))
    yield from make_cases("Acosh Log Log1p Reciprocal Sqrt", make_floats(*shape, within=(1, 10)))
    yield make_case("Clip", x, -1.0, 1.0)
    yield make_case("Not", make_booleans(*shape))
    yield make_case("BitwiseNot", make_integers(*shape, dtype=np.int32))


@register_family
def activation(select_size: SizeSelector) -> Cases:
    shape = _get_matrix_shape(select_size)
    x, bias = make_floats(*shape), make_weight(shape[1])
    yield from make_cases("Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Shrink", x)
    yield from make_cases("Sigmoid Softplus Softsign Swish Tanh ThresholdedRelu", x)
    yield from make_cases("Hardmax LogSoftmax Softmax", x)
    yield from make_cases("GeGLU SwiGLU", x, x)
    yield make_case("PRelu", x, bias)
    yield from make_cases(with_microsoft_domain("Gelu QuickGelu"), x)
    yield from make_cases(with_microsoft_domain("BiasGelu FastGelu"), x, bias)
    yield make_case(with_microsoft_domain("BiasSplitGelu"), make_floats(1, *shape), bias)


@register_family
def binary(select_size: SizeSelector) -> Cases:
    shape = _get_matrix_shape(select_size)
    x, positive = make_floats(*shape), make_floats(*shape, within=(1, 10))
    bits, mask = make_integers(*shape, dtype=np.uint32), make_booleans(*shape)
    yield from make_cases("Add Mul Sub Greater GreaterOrEqual Less LessOrEqual Equal", x, x)
    yield make_case("Div", x, positive)
    yield make_case("Pow", positive, x)
    yield make_case("Mod", x, positive, fmod=1)
    yield from make_cases("And Or Xor", mask, mask)
    yield from make_cases("BitwiseAnd BitwiseOr BitwiseXor", bits, bits)
    shifts = make_integers(*shape, dtype=np.uint32, within=(0, 32))
    yield make_case("BitShift", bits, shifts, direction="LEFT")
    yield make_case("Where", mask, x, x)
    yield make_case(
        with_microsoft_domain("BiasAdd"),
        make_floats(1, *shape),
        make_weight(shape[1]),
        make_floats(1, *shape),
    )


@register_family
def variadic(select_size: SizeSelector) -> Cases:
    yield from make_cases("Sum Mean Min Max", *[make_floats(*_get_matrix_shape(select_size))] * 8)


@register_family
def casting(select_size: SizeSelector) -> Cases:
    rows, columns = shape = _get_matrix_shape(select_size)
    x = make_floats(*shape)
    yield make_case("Cast", x, to=onnx.TensorProto.FLOAT16)
    yield make_case("CastLike", x, np.int32(0))
    yield make_case("BitCast", x, to=onnx.TensorProto.INT32)
    yield make_case("Pack", make_integers(*shape, dtype=np.uint8, within=(0, 16)), bits=4)
    yield make_case("Unpack", make_integers(rows, columns // 2, dtype=np.uint8), columns, bits=4)


@register_family
def reduction(select_size: SizeSelector) -> Cases:
    shape = _get_matrix_shape(select_size)
    x, near_one = make_floats(*shape), make_floats(*shape, within=(0.95, 1.05))
    yield from make_cases(
        "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin", x, [-1]
    )
    yield from make_cases("ReduceSum ReduceSumSquare", x, [-1])
    yield from make_cases("ReduceLogSum ReduceProd", near_one, [-1])
    yield from make_cases("CumSum CumProd", near_one, -1)
    yield make_case("LogCumSumExp", x, axis=-1)


def _get_axis_size(node: Case) -> list[int]:
    x = node.inputs[0]
    assert isinstance(x, TensorSpec)
    return [x.shape[node.attributes.get("axis", -1)]]


@register_family
def sorting(select_size: SizeSelector) -> Cases:
    """The shapes are those of MXNet's opperf."""
    for shape in select_size([(10000, 1)], [(1024, 1024), (10000, 100)]):
        x = make_floats(*shape)
        yield make_case("TopK", x, [1], axis=0).with_fields(outputs=2)
        yield make_case("TopK", x, _get_axis_size, axis=0, largest=0).with_fields(
            outputs=2, variant="sort"
        )
        yield from make_cases("ArgMax ArgMin", x, axis=0)


@register_family
def layout(select_size: SizeSelector) -> Cases:
    rows, columns = shape = _get_matrix_shape(select_size)
    x, image = make_floats(*shape), make_floats(*select_size((1, 4, 16, 16), (1, 64, 128, 128)))
    yield from make_cases("Identity Shape Size Transpose", x)
    yield make_case("Flatten", image)
    yield make_case("Reshape", x, [-1, 16])
    yield make_case("Squeeze", image, [0])
    yield make_case("Unsqueeze", x, [0])
    yield make_case("Concat", x, x, axis=1)
    yield make_case("Split", x, axis=1, num_outputs=2).with_fields(outputs=2)
    yield make_case("Expand", make_floats(rows, 1), shape)
    yield make_case("Tile", make_floats(rows // 2, columns // 2), [2, 2])
    yield make_case("Pad", image, [0, 0, 1, 1] * 2)
    yield make_case("CenterCropPad", x, [rows - 8, columns + 8])
    yield from make_cases("DepthToSpace SpaceToDepth", image, blocksize=2)


def _make_permutations(*shape: int) -> TensorSpec:
    """Returns permutations along axis 0, because writes to a duplicate index are unordered."""
    return TensorSpec(shape, np.dtype(np.int64), lambda rng, shape: rng.random(shape).argsort(0))


@register_family
def indexing(select_size: SizeSelector) -> Cases:
    rows, columns = shape = _get_matrix_shape(select_size)
    x, within = make_floats(*shape), (0, rows)
    yield make_case(
        "Gather", make_weight(8 * rows, columns), make_integers(rows, within=(0, 8 * rows))
    )
    yield make_case("GatherElements", x, make_integers(*shape, within=within), axis=1)
    yield make_case("GatherND", x, make_integers(rows, 1, within=within))
    yield make_case("Slice", x, [1, 1], [-1, -1])
    yield make_case("ScatterElements", x, _make_permutations(*shape), x)
    yield make_case(
        "ScatterND", x, _make_permutations(rows // 2, 1), make_floats(rows // 2, columns)
    )
    yield make_case(
        "TensorScatter",
        make_floats(1, 8, rows, 128),
        make_floats(1, 8, 1, 128),
        make_fixed_feed([rows // 2]),
    )
    yield make_case("Trilu", x)
    yield make_case("OneHot", make_integers(rows, within=within), columns, [0.0, 1.0])
    yield make_case(
        "ReverseSequence", make_floats(rows, 16, 64), make_integers(16, within=(1, rows))
    )


@register_family
def selection(select_size: SizeSelector) -> Cases:
    shape = _get_matrix_shape(select_size)
    yield make_case("NonZero", make_booleans(*shape))
    yield make_case("Compress", make_floats(*shape), make_booleans(shape[0]), axis=0).with_fields(
        has_gradient=False
    )
    yield make_case(
        "Unique", make_integers(select_size(1000, 100_000), within=(0, 1000))
    ).with_fields(outputs=4)


@register_family
def creation(select_size: SizeSelector) -> Cases:
    rows, columns = shape = _get_matrix_shape(select_size)
    yield make_case("ConstantOfShape", make_fixed_feed(shape))
    yield make_case("Range", 0, make_fixed_feed(rows * columns), 1)
    yield make_case("EyeLike", make_floats(*shape)).with_fields(has_gradient=False)


@register_family
def random(select_size: SizeSelector) -> Cases:
    shape = _get_matrix_shape(select_size)
    x = make_floats(*shape, within=(0, 1))
    for random_case in (
        *make_cases("RandomNormal RandomUniform", shape=shape),
        *make_cases("Bernoulli RandomNormalLike RandomUniformLike", x),
        make_case("Multinomial", x, sample_size=16),
    ):
        yield random_case.with_fields(is_random=True, has_gradient=False)
    yield make_case("Dropout", x, np.float32(0.5), True).with_fields(is_random=True)


@register_family
def signal(select_size: SizeSelector) -> Cases:
    frames, length = select_size((4, 64), (256, 512))
    yield make_case("DFT", make_floats(frames, length, 1))
    yield make_case(
        "STFT", make_floats(1, frames * length // 4, 1), length // 4, make_weight(length)
    )
    yield from make_cases(
        "BlackmanWindow HammingWindow HannWindow", make_fixed_feed(frames * length)
    )
    yield make_case(
        "MelWeightMatrix", select_size(8, 80), make_fixed_feed(4 * length), 16000, 0.0, 8000.0
    )


@register_family
def training(select_size: SizeSelector) -> Cases:
    shape = _get_matrix_shape(select_size)
    x, squares = make_floats(*shape), make_floats(*shape, within=(0.1, 1))
    labels = make_integers(shape[0], within=(0, shape[1]))
    yield from make_cases("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", x, labels)
    domain, step = "ai.onnx.preview.training", (0.1, 1, x, x)
    yield make_case(f"{domain}.Adagrad", *step, squares).with_fields(outputs=2)
    yield make_case(f"{domain}.Adam", *step, x, squares).with_fields(outputs=3)
    momentum = {"alpha": 0.9, "beta": 1.0, "mode": "standard", "norm_coefficient": 0.0}
    yield make_case(f"{domain}.Momentum", *step, x, **momentum).with_fields(outputs=2)
