"""Random nodes for each of ONNX's operators.

An input generator takes a `NodeSampler` and returns a node's inputs and attributes. For one seed,
only the sizes and the contents of the tensors differ between calls.
"""

import numpy as np
import onnx

GENERATORS = {}
I64 = np.int64


class NodeSampler:
    def __init__(self, seed, call_index, schema, dtype):
        self.schema, self.opset, self.dtype = schema, schema.since_version, np.dtype(dtype)
        self._structure_rng = np.random.default_rng(seed)
        self.rng = np.random.default_rng([*seed, call_index])
        self.output_count = 1

    def choose_option(self, *options):
        return options[self._structure_rng.integers(len(options))]

    def draw_int(self, low, high):
        return int(self._structure_rng.integers(low, high + 1))

    def draw_ints(self, count, low, high):
        return [self.draw_int(low, high) for _ in range(count)]

    def draw_flag(self):
        return self.draw_int(0, 1)

    def draw_optional(self, x):
        return x if self.draw_flag() else None

    def draw_size(self, min_size=0):
        """Returns either 0 or 1 in every call, or a size that differs between calls."""
        fixed, varying = (
            self.choose_option(*[None] * 7, 1, 1, 0),
            min_size + int(self.rng.integers(2, 7)),
        )
        return varying if fixed is None else max(fixed, min_size)

    def draw_shape(self, min_rank=0, max_rank=4, min_size=0):
        return tuple(self.draw_size(min_size) for _ in range(self.draw_int(min_rank, max_rank)))

    def draw_axis(self, rank, since=11):
        """Returns an axis, which may be negative from opset `since` on."""
        return self.draw_int(-rank if self.opset >= since else 0, rank - 1)

    def draw_axes(self, rank, min_count=1):
        chosen = self._structure_rng.permutation(rank)[: self.draw_int(min(min_count, rank), rank)]
        return [int(i) - rank * self.draw_flag() * (self.opset >= 11) for i in chosen]

    def draw_tensor(self, shape, dtype=None, low=-3, high=3):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind == "O":
            return np.array(["", "a", "Bc", "é ü"], object)[self.rng.integers(0, 4, shape), ...]
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        if "int" in dtype.name:
            min_value = max(int(np.ceil(low)), 0 if "uint" in dtype.name else -np.inf)
            return self.rng.integers(min_value, max(high, min_value) + 1, shape).astype(dtype)
        return self.rng.uniform(low, high, shape).astype(dtype)

    def draw_indices(self, shape, size, dtype=I64):
        return self.rng.integers(-size * (self.opset >= 11), size, shape).astype(dtype)

    def draw_broadcast_shape(self, shape):
        """Returns a shape that broadcasts to `shape`."""
        return tuple(n if self.draw_int(0, 2) else 1 for n in shape[self.draw_int(0, len(shape)) :])

    def as_attribute_or_input(self, name, value):
        """Returns attributes and inputs, with `value` in the one that this opset's schema uses."""
        if name in self.schema.attributes:
            return {name: value}, []
        return {}, [None if value is None else np.array(value, I64)]


def register_generator(names):
    def register_function(function):
        GENERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return register_function


@register_generator(
    "Abs Atan Asinh BitwiseNot Ceil Cos Cosh Erf Exp Expm1 Floor HardSwish Identity Mish Neg"
)
@register_generator(
    "Not Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Tanh Size NonZero Dropout"
)
@register_generator("Celu Elu HardSigmoid LeakyRelu Selu Shrink Swish ThresholdedRelu Gelu")
def _generate_unary(sampler):
    attributes = {
        name: sampler.draw_optional(sampler.choose_option(0.25, 1.5))
        for name in ("alpha", "beta", "gamma", "lambd")
    }
    min_rank = sampler.schema.name == "NonZero"
    return [sampler.draw_tensor(sampler.draw_shape(min_rank))], attributes | {
        "bias": 1.0,
        "approximate": sampler.choose_option("none", "tanh"),
    }


@register_generator("Acos Asin Atanh Tan Log1p")
def _generate_unit_interval(sampler):
    return [sampler.draw_tensor(sampler.draw_shape(), low=-0.9, high=0.9)], {}


@register_generator("Acosh Log Reciprocal Sqrt")
def _generate_above_one(sampler):
    return [sampler.draw_tensor(sampler.draw_shape(), low=1.1, high=9)], {}


@register_generator("IsInf IsNaN")
def _generate_non_finite(sampler):
    x = np.array([0, 1, np.inf, -np.inf, np.nan])[
        sampler.rng.integers(0, 5, sampler.draw_shape()), ...
    ]
    return [x.astype(sampler.dtype)], {
        "detect_negative": sampler.draw_flag(),
        "detect_positive": sampler.draw_flag(),
    }


@register_generator(
    "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual"
)
@register_generator("Mul Or PRelu StringConcat Sub Xor")
def _generate_binary(sampler):
    return [
        sampler.draw_tensor(shape := sampler.draw_shape()),
        sampler.draw_tensor(sampler.draw_broadcast_shape(shape)),
    ], {}


@register_generator("GeGLU SwiGLU")
def _generate_gated(sampler):
    return [sampler.draw_tensor(shape := sampler.draw_shape()), sampler.draw_tensor(shape)], {
        "alpha": 0.5,
        "approximate": sampler.choose_option("none", "tanh"),
    }


@register_generator("Div Mod")
def _generate_division(sampler):
    divisor = sampler.draw_tensor(
        sampler.draw_broadcast_shape(shape := sampler.draw_shape()), low=1, high=4
    )
    sign = sampler.choose_option(1, -1) if sampler.dtype.kind != "u" else 1
    fmod = sampler.draw_flag() or "float" in sampler.dtype.name
    return [
        sampler.draw_tensor(shape, low=-9, high=9),
        np.asarray(divisor * sign, sampler.dtype),
    ], {"fmod": int(fmod)}


@register_generator("Pow")
def _generate_pow(sampler):
    dtype = (
        sampler.choose_option(sampler.dtype, np.float32, I64)
        if sampler.opset >= 12
        else sampler.dtype
    )
    return [
        sampler.draw_tensor(shape := sampler.draw_shape(), low=1),
        np.floor(sampler.draw_tensor(sampler.draw_broadcast_shape(shape), dtype, 0, 4)).astype(
            dtype
        ),
    ], {}


@register_generator("BitShift")
def _generate_shift(sampler):
    return [
        sampler.draw_tensor(shape := sampler.draw_shape(), high=99),
        sampler.draw_tensor(sampler.draw_broadcast_shape(shape), low=0, high=7),
    ], {"direction": sampler.choose_option("LEFT", "RIGHT")}


@register_generator("Max Mean Min Sum")
def _generate_variadic(sampler):
    shape = sampler.draw_shape()
    rest = [
        sampler.draw_broadcast_shape(shape) if sampler.opset >= 8 else shape
        for _ in range(sampler.draw_int(0, 3))
    ]
    return list(map(sampler.draw_tensor, [shape, *rest])), {}


@register_generator("Where")
def _generate_where(sampler):
    return [
        sampler.draw_tensor(sampler.draw_broadcast_shape(shape := sampler.draw_shape()), bool),
        sampler.draw_tensor(shape),
        sampler.draw_tensor(sampler.draw_broadcast_shape(shape)),
    ], {}


@register_generator("Clip")
def _generate_clip(sampler):
    limits = [sampler.draw_optional(0.0), sampler.draw_optional(2.0)]
    if sampler.opset < 11:
        return [sampler.draw_tensor(sampler.draw_shape())], dict(
            zip(("min", "max"), limits, strict=True)
        )
    return [
        sampler.draw_tensor(sampler.draw_shape()),
        *(None if n is None else np.array(n, sampler.dtype) for n in limits),
    ], {}


@register_generator("Cast CastLike")
def _generate_cast(sampler):
    allowed = parse_tensor_dtypes(sampler.schema.type_constraints[1].allowed_type_strs)
    dtype = sampler.choose_option(*(each for each in allowed if each.kind not in "cO"))
    x = sampler.draw_tensor(
        sampler.draw_shape(), np.int8, "e8m0" in dtype.name + sampler.dtype.name, 1
    )
    x = (
        x.astype(str).astype(object)
        if sampler.dtype.kind == "O"
        else x.astype(float).astype(sampler.dtype)
    )
    like = [np.zeros(1, dtype)] * (sampler.schema.name == "CastLike")
    return [x, *like], {"to": onnx.helper.np_dtype_to_tensor_dtype(dtype)}


@register_generator("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin")
@register_generator("ReduceProd ReduceSum ReduceSumSquare")
def _generate_reduce(sampler):
    allows_empty = "float" in sampler.dtype.name and sampler.schema.name != "ReduceMean"
    shape = sampler.draw_shape(min_size=int(not allows_empty))
    attributes, inputs = sampler.as_attribute_or_input(
        "axes", sampler.draw_optional(sampler.draw_axes(len(shape)) or None)
    )
    low, high = {"ReduceLogSum": (1, 3), "ReduceProd": (-1, 1)}.get(sampler.schema.name, (-3, 3))
    return [sampler.draw_tensor(shape, low=low, high=high), *inputs], attributes | {
        "keepdims": sampler.draw_flag(),
        "noop_with_empty_axes": sampler.draw_flag(),
    }


@register_generator("ArgMax ArgMin Hardmax LogSoftmax Softmax LpNormalization LogCumSumExp")
def _generate_axis_operator(sampler):
    shape = sampler.draw_shape(1, min_size=1)
    x = np.round(sampler.draw_tensor(shape).astype(float) * 2).astype(sampler.dtype)  # For ties.
    return [x], {
        "axis": sampler.draw_axis(len(shape)),
        "keepdims": sampler.draw_flag(),
        "select_last_index": sampler.draw_flag(),
        "p": sampler.draw_int(1, 2),
    }


@register_generator("CumProd CumSum")
def _generate_cumulative(sampler):
    shape = sampler.draw_shape(1)
    return [sampler.draw_tensor(shape, low=-1, high=2), np.array(sampler.draw_axis(len(shape)))], {
        "exclusive": sampler.draw_flag(),
        "reverse": sampler.draw_flag(),
    }


@register_generator("TopK")
def _generate_top_k(sampler):
    shape = sampler.draw_shape(1, min_size=1)
    axis = sampler.draw_axis(len(shape))
    k = [shape[axis] - sampler.draw_flag()] if sampler.opset >= 10 else 1
    attributes, inputs = sampler.as_attribute_or_input("k", k)
    sampler.output_count = 2
    return [
        np.round(sampler.draw_tensor(shape).astype(float)).astype(sampler.dtype),
        *inputs,
    ], attributes | {
        "axis": axis,
        "largest": sampler.draw_flag(),
    }


@register_generator("Unique")
def _generate_unique(sampler):
    shape, sampler.output_count = sampler.draw_shape(1, 3, min_size=1), 4
    x = (
        sampler.draw_tensor(shape)
        if sampler.dtype.kind == "O"
        else sampler.draw_tensor(shape, np.int8, 0, 1).astype(sampler.dtype)
    )
    return [x], {
        "axis": sampler.draw_optional(sampler.draw_axis(len(shape))),
        "sorted": sampler.draw_flag(),
    }


@register_generator("Compress")
def _generate_compress(sampler):
    shape = sampler.draw_shape(1)
    axis = sampler.draw_optional(sampler.draw_axis(len(shape)))
    return [
        sampler.draw_tensor(shape),
        sampler.draw_tensor([np.prod(shape) if axis is None else shape[axis]], bool),
    ], {"axis": axis}


@register_generator("Shape Flatten")
def _generate_shape(sampler):
    shape = sampler.draw_shape(1)
    return [sampler.draw_tensor(shape)], {
        "start": sampler.draw_optional(sampler.draw_int(-5, 5)),
        "end": sampler.draw_optional(sampler.draw_int(-5, 5)),
        "axis": sampler.draw_axis(len(shape)),
    }


@register_generator("Reshape")
def _generate_reshape(sampler):
    a, b, c = sampler.draw_shape(3, 3, min_size=1)
    return [
        sampler.draw_tensor((a, b, c)),
        np.array(sampler.choose_option([0, -1], [b, 1, -1], [c * a, b], [-1], [0, 0, c, 1])),
    ], {}


@register_generator("Squeeze Unsqueeze")
def _generate_squeeze(sampler):
    shape = sampler.draw_shape(1)
    axes = sampler.draw_axes(len(shape))
    attributes, inputs = sampler.as_attribute_or_input("axes", axes)
    if sampler.schema.name == "Squeeze":
        shape = [1 if {i, i - len(shape)} & set(axes) else n for i, n in enumerate(shape)]
    else:
        shape = shape[len(axes) :]
    return [sampler.draw_tensor(shape), *inputs], attributes


@register_generator("Transpose")
def _generate_transpose(sampler):
    shape = sampler.draw_shape(1)
    return [sampler.draw_tensor(shape)], {
        "perm": sampler.draw_optional(
            [i % len(shape) for i in sampler.draw_axes(len(shape), len(shape))]
        )
    }


@register_generator("Concat")
def _generate_concat(sampler):
    shape = list(sampler.draw_shape(1, min_size=1))
    axis, inputs = sampler.draw_axis(len(shape)), []
    for _ in range(sampler.draw_int(1, 3)):
        shape[axis] = sampler.draw_size()
        inputs.append(sampler.draw_tensor(shape))
    return inputs, {"axis": axis}


@register_generator("Split")
def _generate_split(sampler):
    shape, sampler.output_count = list(sampler.draw_shape(1)), sampler.draw_int(1, 3)
    axis = sampler.draw_axis(len(shape))
    parts = sampler.draw_optional(sampler.draw_ints(sampler.output_count, 0, 3))
    shape[axis] = sum(parts) if parts else sampler.output_count * sampler.draw_size(1)
    attributes, inputs = sampler.as_attribute_or_input("split", parts)
    return [sampler.draw_tensor(shape), *inputs], attributes | {
        "axis": axis,
        "num_outputs": None if parts else sampler.output_count,
    }


@register_generator("Slice")
def _generate_slice(sampler):
    shape = sampler.draw_shape(1)
    axes = sampler.draw_axes(len(shape))
    starts, ends = (
        [sampler.choose_option(0, 1, 2, -1, -3, 2**63 - 1, -(2**63)) for _ in axes]
        for _ in range(2)
    )
    if sampler.opset < 10:
        return [sampler.draw_tensor(shape)], {"starts": starts, "ends": ends, "axes": axes}
    steps = [sampler.choose_option(1, 1, 2, -1, -2) for _ in axes]
    return [sampler.draw_tensor(shape), *map(np.array, (starts, ends, axes, steps))], {}


@register_generator("Expand Tile")
def _generate_expand(sampler):
    shape = sampler.draw_shape(1, 3)
    if sampler.schema.name == "Tile":
        return [sampler.draw_tensor(shape), np.array(sampler.draw_ints(len(shape), 0, 3))], {}
    return [sampler.draw_tensor(sampler.draw_broadcast_shape(shape)), np.array(shape)], {}


@register_generator("Pad")
def _generate_pad(sampler):
    mode = sampler.choose_option("constant", "edge", "reflect", *["wrap"] * (sampler.opset >= 19))
    shape = sampler.draw_shape(1, min_size=3)
    axes = sampler.draw_optional(sampler.draw_axes(len(shape))) if sampler.opset >= 18 else None
    pads = sampler.draw_ints(2 * len(axes or shape), -(mode == "constant"), 2)
    if sampler.opset < 11:
        return [sampler.draw_tensor(shape)], {"pads": pads, "mode": mode, "value": 1.5}
    return [
        sampler.draw_tensor(shape),
        np.array(pads),
        sampler.draw_optional(sampler.draw_tensor(())),
        axes and np.array(axes),
    ], {"mode": mode}


@register_generator("CenterCropPad")
def _generate_center_crop_pad(sampler):
    shape = sampler.draw_shape(1, min_size=1)
    axes = sampler.draw_optional(sampler.draw_axes(len(shape)))
    return [sampler.draw_tensor(shape), np.array(sampler.draw_ints(len(axes or shape), 1, 8))], {
        "axes": axes
    }


@register_generator("DepthToSpace SpaceToDepth")
def _generate_depth_space(sampler):
    (n, c, h, w), b = sampler.draw_shape(4, 4, min_size=1), sampler.draw_int(1, 3)
    shape = (n, c * b * b, h, w) if sampler.schema.name == "DepthToSpace" else (n, c, h * b, w * b)
    return [sampler.draw_tensor(shape)], {
        "blocksize": b,
        "mode": sampler.choose_option("DCR", "CRD"),
    }


@register_generator("Trilu EyeLike")
def _generate_diagonals(sampler):
    attributes, inputs = sampler.as_attribute_or_input(
        "k", sampler.draw_optional(sampler.draw_int(-4, 4))
    )
    shape = sampler.draw_shape(2, 2 if sampler.schema.name == "EyeLike" else 4)
    return [sampler.draw_tensor(shape), *inputs], attributes | {
        "upper": sampler.draw_flag(),
        "dtype": sampler.draw_optional(7),
    }


@register_generator("Range")
def _generate_range(sampler):
    start, step = sampler.draw_int(-3, 3), sampler.choose_option(1, 2, -1, -3)
    return [
        np.array(n, sampler.dtype)
        for n in (start, start + step * sampler.draw_size() - sampler.draw_flag(), step)
    ], {}


@register_generator("ConstantOfShape")
def _generate_constant_of_shape(sampler):
    value = onnx.numpy_helper.from_array(
        np.array([3], sampler.choose_option(np.int8, np.float16, I64, bool))
    )
    return [np.array(sampler.draw_shape(), I64)], {"value": sampler.draw_optional(value)}


@register_generator("Gather")
def _generate_gather(sampler):
    shape = sampler.draw_shape(1, 3, min_size=1)
    axis = sampler.draw_axis(len(shape), since=1)
    return [
        sampler.draw_tensor(shape),
        sampler.draw_indices(
            sampler.draw_shape(0, 2), shape[axis], sampler.choose_option(np.int32, I64)
        ),
    ], {"axis": axis}


def _draw_reduction(sampler):
    known = {16: ["add", "mul"], 18: ["max", "min"], 29: ["mean"]}
    names = [name for since, each in known.items() if sampler.opset >= since for name in each]
    return sampler.choose_option("none", *names * (sampler.dtype.kind not in "Ob"))


@register_generator("GatherElements Scatter ScatterElements")
def _generate_gather_scatter_elements(sampler):
    shape = sampler.draw_shape(1, 3, min_size=1)
    axis, reduction = sampler.draw_axis(len(shape), since=1), _draw_reduction(sampler)
    indices = sampler.draw_indices(shape, shape[axis])
    if reduction == "none":  # No element is written twice.
        indices = sampler.rng.random(shape).argsort(axis) - shape[axis] * sampler.draw_flag() * (
            sampler.opset >= 11
        )
    indices = indices[tuple(slice(sampler.draw_flag(), None) for _ in shape)]
    updates = [sampler.draw_tensor(indices.shape, high=2)] * (
        sampler.schema.name != "GatherElements"
    )
    return [sampler.draw_tensor(shape), indices, *updates], {"axis": axis, "reduction": reduction}


@register_generator("GatherND ScatterND")
def _generate_gather_scatter_nd(sampler):
    shape, count, reduction = (
        sampler.draw_shape(2, min_size=1),
        sampler.draw_size(1),
        _draw_reduction(sampler),
    )
    batch = sampler.draw_flag() * ("batch_dims" in sampler.schema.attributes)
    depth = sampler.draw_int(1, len(shape) - batch)
    all_indices = np.argwhere(np.ones(shape[batch:][:depth]))
    indices = sampler.rng.choice(
        all_indices,
        (*shape[:batch], count if reduction != "none" or batch else min(count, len(all_indices))),
        reduction != "none" or bool(batch),
    )
    indices -= sampler.draw_flag() * np.array(shape[batch:][:depth])
    updates = [sampler.draw_tensor((len(indices), *shape[depth:]), high=2)] * (
        sampler.schema.name == "ScatterND"
    )
    return [sampler.draw_tensor(shape), indices, *updates], {
        "batch_dims": batch,
        "reduction": reduction,
    }


@register_generator("TensorScatter")
def _generate_tensor_scatter(sampler):
    shape, mode = (
        list(sampler.draw_shape(2, min_size=1)),
        sampler.choose_option("linear", "circular"),
    )
    axis, update = sampler.draw_int(1, len(shape) - 1), sampler.draw_tensor(shape)
    shape[axis] += 3
    starts = sampler.draw_tensor(shape[:1], I64, 0, 3 if mode == "linear" else 20)
    return [sampler.draw_tensor(shape), update, sampler.draw_optional(starts)], {
        "axis": axis,
        "mode": mode,
    }


@register_generator("OneHot")
def _generate_one_hot(sampler):
    shape, depth = sampler.draw_shape(1, 3), sampler.draw_int(1, 5)
    indices = sampler.draw_tensor(shape, low=-7 * (sampler.opset >= 11), high=7)
    values = sampler.draw_tensor([2], sampler.choose_option(np.float32, I64, object))
    return [indices, np.array(depth), values], {"axis": sampler.draw_axis(len(shape) + 1)}


@register_generator("ReverseSequence")
def _generate_reverse_sequence(sampler):
    shape, batch = sampler.draw_shape(2, min_size=1), sampler.draw_flag()
    return [
        sampler.draw_tensor(shape),
        sampler.draw_tensor([shape[batch]], I64, 0, shape[1 - batch]),
    ], {
        "batch_axis": batch,
        "time_axis": 1 - batch,
    }


@register_generator("MatMul MatMulInteger")
def _generate_matmul(sampler):
    batch, (m, k, n) = sampler.draw_shape(0, 2), sampler.draw_shape(3, 3)
    a, b = (
        sampler.choose_option((*batch, m, k), (k,)),
        sampler.choose_option((*sampler.draw_broadcast_shape(batch), k, n), (k, n), (k,)),
    )
    zeros = [sampler.draw_tensor(()), sampler.draw_optional(sampler.draw_tensor(()))] * (
        sampler.schema.name == "MatMulInteger"
    )
    return [sampler.draw_tensor(a), sampler.draw_tensor(b), *zeros], {}


@register_generator("Gemm")
def _generate_gemm(sampler):
    (m, k, n), ta, tb = (
        sampler.draw_shape(3, 3, min_size=1),
        sampler.draw_flag(),
        sampler.draw_flag(),
    )
    c = sampler.draw_tensor(sampler.draw_broadcast_shape((m, n)))
    inputs = [
        sampler.draw_tensor((m, k)[:: 1 - 2 * ta]),
        sampler.draw_tensor((k, n)[:: 1 - 2 * tb]),
        sampler.draw_optional(c) if sampler.opset >= 11 else c,
    ]
    return inputs, {
        "transA": ta,
        "transB": tb,
        "alpha": sampler.draw_optional(2.0),
        "beta": sampler.draw_optional(3.0),
    }


@register_generator("Einsum")
def _generate_einsum(sampler):
    equation = sampler.choose_option(
        "ij,jk->ik",
        "bij, bkj -> bki",
        "ii->i",
        "ij->",
        "i,j",
        "...ij,...j->...i",
        "ba",
        "ij,jk,kl->li",
    )
    sizes = {letter: sampler.draw_size(1) for letter in "abijkl."}
    terms = equation.split("->")[0].replace("...", ".").replace(" ", "").split(",")
    return [sampler.draw_tensor([sizes[letter] for letter in term]) for term in terms], {
        "equation": equation
    }


@register_generator("GroupedMatMul")
def _generate_grouped_matmul(sampler):
    (m, s), (g, k, n), transposed = (
        sampler.draw_shape(2, 2),
        sampler.draw_shape(3, 3, min_size=1),
        sampler.draw_flag(),
    )
    w = sampler.draw_tensor((g, n, k) if transposed else (g, k, n))
    return [
        sampler.draw_tensor((m, k)),
        w,
        sampler.draw_tensor((m, s), I64, 0, g - 1),
        sampler.draw_optional(sampler.draw_tensor((g, n))),
    ], {"transB": transposed}


@register_generator("Det")
def _generate_det(sampler):
    return [
        sampler.draw_tensor(
            (*sampler.draw_shape(0, 2, min_size=1), n := sampler.draw_int(1, 5), n), low=-1, high=1
        )
    ], {}


def _draw_window(sampler, rank, *, with_dilations=True):
    kernel, auto_pad = (
        sampler.draw_ints(rank, 1, 3),
        sampler.choose_option("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    )
    with_dilations = with_dilations and "dilations" in sampler.schema.attributes
    return {
        "kernel_shape": kernel,
        "auto_pad": auto_pad,
        "pads": [sampler.draw_int(0, n - 1) for n in kernel * 2]
        if auto_pad == "NOTSET" or "auto_pad" not in sampler.schema.attributes
        else None,
        "strides": sampler.draw_ints(rank, 1, 3),
        "dilations": sampler.draw_ints(rank, 1, 2) if with_dilations else None,
    }


@register_generator("Conv ConvInteger ConvTranspose")
def _generate_conv(sampler):
    rank, (group, inputs, outputs) = sampler.draw_int(1, 3), sampler.draw_ints(3, 1, 3)
    window = _draw_window(sampler, rank)
    x = sampler.draw_tensor(
        (sampler.draw_size(1), group * inputs, *sampler.draw_shape(rank, rank, min_size=5))
    )
    w = (
        (group * inputs, outputs)
        if sampler.schema.name == "ConvTranspose"
        else (group * outputs, inputs)
    )
    third_input = sampler.draw_tensor(
        () if sampler.schema.name == "ConvInteger" else [group * outputs]
    )
    output_padding = sampler.draw_optional([sampler.draw_int(0, n - 1) for n in window["strides"]])
    return [
        x,
        sampler.draw_tensor((*w, *window["kernel_shape"])),
        sampler.draw_optional(third_input),
    ], window | {
        "group": group,
        "output_padding": output_padding,
    }


@register_generator("AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool GlobalMaxPool")
def _generate_pool(sampler):
    rank = sampler.draw_int(1, 3)
    window = _draw_window(sampler, rank)
    sampler.output_count = sampler.draw_int(1, len(sampler.schema.outputs))
    ceil_mode = sampler.draw_flag() * (window["auto_pad"] == "NOTSET")
    attributes = {
        "ceil_mode": ceil_mode,
        "count_include_pad": sampler.draw_flag(),
        "p": sampler.draw_int(1, 3),
        "storage_order": sampler.draw_flag(),
    }
    return [
        sampler.draw_tensor(
            (
                sampler.draw_size(1),
                sampler.draw_int(1, 3),
                *sampler.draw_shape(rank, rank, min_size=5),
            )
        )
    ], window | attributes


@register_generator("MaxUnpool")
def _generate_unpool(sampler):
    shape = sampler.draw_shape(3, 4, min_size=1)
    kernel = [2] * (len(shape) - 2)
    indices = sampler.rng.permutation(np.prod(shape) * np.prod(kernel))[: np.prod(shape)].reshape(
        shape
    )
    return [sampler.draw_tensor(shape), indices], {"kernel_shape": kernel, "strides": kernel}


def _count_windows(image, window):
    pads = np.reshape(window["pads"], (2, -1)).sum(0)
    spans = (np.array(window["kernel_shape"]) - 1) * window["dilations"] + 1
    return (np.add(image, pads) - spans) // window["strides"] + 1


@register_generator("Col2Im")
def _generate_col2im(sampler):
    image = sampler.draw_ints(sampler.draw_int(2, 3), 5, 7)
    window = _draw_window(sampler, len(image))
    shape = (
        sampler.draw_size(1),
        sampler.draw_int(1, 2) * np.prod(window["kernel_shape"]),
        np.prod(_count_windows(image, window)),
    )
    return [sampler.draw_tensor(shape), np.array(image), np.array(window["kernel_shape"])], window


@register_generator("DeformConv")
def _generate_deform_conv(sampler):
    window, image, (group, offset_groups) = (
        _draw_window(sampler, 2),
        sampler.draw_shape(2, 2, min_size=5),
        sampler.draw_ints(2, 1, 2),
    )
    batch, taps, counts = (
        sampler.draw_int(1, 2),
        np.prod(window["kernel_shape"]),
        _count_windows(image, window),
    )
    offset, mask = (sampler.draw_tensor((batch, offset_groups * taps * n, *counts)) for n in (2, 1))
    w = sampler.draw_tensor((2, 4 // group, *window["kernel_shape"]))
    return [
        sampler.draw_tensor((batch, 4, *image)),
        w,
        offset,
        sampler.draw_optional(sampler.draw_tensor([2])),
        sampler.draw_optional(mask),
    ], window | {"group": group, "offset_group": offset_groups}


@register_generator("Resize Upsample")
def _generate_resize(sampler):
    x, mode = (
        sampler.draw_tensor(
            (
                sampler.draw_size(1),
                sampler.draw_int(1, 2),
                sampler.draw_size(2),
                sampler.draw_size(2),
            ),
            np.float32,
        ),
        sampler.choose_option("nearest", "linear", *["cubic"] * (sampler.opset >= 11)),
    )
    if mode == "nearest":
        x = sampler.draw_tensor(x.shape)
    choices = [1, 1.5, 2, 3] + [0.5, 0.6] * (sampler.schema.name == "Resize")
    scales = np.float32([1, 1, sampler.choose_option(*choices), sampler.choose_option(*choices)])
    if sampler.opset < 11:
        return (
            ([x], {"scales": scales.tolist(), "mode": mode})
            if sampler.opset < 9
            else ([x, scales], {"mode": mode})
        )
    modes = (
        "half_pixel",
        "asymmetric",
        "align_corners",
        "pytorch_half_pixel",
        *["half_pixel_symmetric"] * (sampler.opset >= 19),
    )
    empty = np.zeros(0, np.float32)
    inputs = sampler.choose_option(
        [scales],
        [
            empty if sampler.opset < 13 else None,
            np.array([*x.shape[:2], *sampler.draw_ints(2, 1, 8)]),
        ],
    )
    return [x, empty if sampler.opset < 13 else None, *inputs], {
        "mode": mode,
        "coordinate_transformation_mode": sampler.choose_option(*modes),
        "nearest_mode": sampler.choose_option(
            "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        ),
        "exclude_outside": sampler.draw_flag() * (mode == "cubic"),
        "antialias": sampler.draw_flag() * (mode != "nearest"),
    }


@register_generator("GridSample")
def _generate_grid_sample(sampler):
    mode = sampler.choose_option("nearest", "linear", "cubic")
    rank, batch = (
        sampler.draw_int(1, 3) if sampler.opset >= 20 and mode != "cubic" else 2,
        sampler.draw_size(1),
    )
    x = sampler.draw_tensor(
        (batch, 2, *sampler.draw_shape(rank, rank, min_size=2)),
        None if "float" in sampler.dtype.name else np.float32,
    )
    points = sampler.draw_tensor(
        (batch, *[sampler.draw_int(1, 3)] * rank, rank),
        x.dtype if x.itemsize > 2 else np.float32,
        -2,
        2,
    )
    return [x, points], {
        "mode": "bi" * (sampler.opset < 20 and mode != "nearest") + mode,
        "padding_mode": sampler.choose_option("zeros", "border", "reflection"),
        "align_corners": sampler.draw_flag(),
    }


@register_generator("AffineGrid")
def _generate_affine_grid(sampler):
    rank, batch = sampler.draw_int(2, 3), sampler.draw_size(1)
    return [
        sampler.draw_tensor((batch, rank, rank + 1)),
        np.array([batch, 1, *sampler.draw_shape(rank, rank, min_size=2)]),
    ], {"align_corners": sampler.draw_flag()}


@register_generator("RoiAlign MaxRoiPool")
def _generate_roi_pool(sampler):
    x, count = sampler.draw_tensor(sampler.draw_shape(4, 4, min_size=2)), sampler.draw_size(1)
    corners = (
        np.sort(sampler.draw_tensor((count, 2, 2), np.float32, -2, 9), 1)
        .reshape(count, 4)
        .astype(sampler.dtype)
    )
    images = sampler.draw_tensor([count], I64, 0, len(x) - 1)
    height, width = sampler.draw_ints(2, 1, 3)
    inputs = (
        [corners, images]
        if sampler.schema.name == "RoiAlign"
        else [np.c_[images, corners].astype(sampler.dtype)]
    )
    return [x, *inputs], {
        "coordinate_transformation_mode": sampler.choose_option("half_pixel", "output_half_pixel"),
        "mode": sampler.choose_option("avg", "max"),
        "output_height": height,
        "output_width": width,
        "pooled_shape": [height, width],
        "sampling_ratio": sampler.draw_int(0, 2),
        "spatial_scale": sampler.choose_option(1.0, 0.5),
    }


@register_generator("BatchNormalization InstanceNormalization GroupNormalization")
def _generate_channel_norms(sampler):
    channels, count = 2 * sampler.draw_int(1, 3), len(sampler.schema.inputs) - 1
    x = sampler.draw_tensor((sampler.draw_size(1), channels, *sampler.draw_shape(1, 2, min_size=2)))
    parameters = [
        sampler.draw_tensor([2 if sampler.opset == 18 else channels], low=0.5) for _ in range(count)
    ]
    return [x, *parameters], {"epsilon": sampler.draw_optional(0.1), "num_groups": 2}


@register_generator("LayerNormalization RMSNormalization")
def _generate_layer_norms(sampler):
    shape = sampler.draw_shape(1, min_size=2)
    axis, sampler.output_count = (
        sampler.draw_axis(len(shape)),
        sampler.draw_int(1, len(sampler.schema.outputs)),
    )
    parameters = [sampler.draw_tensor(shape[axis:]) for _ in sampler.schema.inputs[1:]]
    return [sampler.draw_tensor(shape), *parameters], {
        "axis": axis,
        "epsilon": sampler.draw_optional(0.1),
    }


@register_generator("LRN MeanVarianceNormalization")
def _generate_lrn_mvn(sampler):
    attributes = {
        "size": sampler.choose_option(1, 3, 5),
        "alpha": 0.5,
        "beta": sampler.draw_optional(0.5),
        "axes": sampler.draw_optional([1, 3]),
    }
    return [sampler.draw_tensor(sampler.draw_shape(4, 4, min_size=2))], attributes


@register_generator("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _generate_loss(sampler):
    batch, classes, *rest = shape = sampler.draw_shape(2, min_size=2)
    sampler.output_count = sampler.draw_int(1, len(sampler.schema.outputs))
    target = sampler.draw_tensor((batch, *rest), I64, 0, classes - 1)
    target.flat[0] = 0
    return [
        sampler.draw_tensor(shape),
        target,
        sampler.draw_optional(sampler.draw_tensor([classes], low=0.5)),
    ], {
        "ignore_index": sampler.draw_optional(1),
        "reduction": sampler.choose_option("none", "sum", "mean"),
    }


@register_generator("RNN GRU LSTM")
def _generate_recurrent(sampler):
    gates, direction = (
        {"RNN": 1, "GRU": 3, "LSTM": 4}[sampler.schema.name],
        sampler.choose_option("forward", "reverse", "bidirectional"),
    )
    direction_count, (steps, batch), (inputs, hidden) = (
        1 + (direction == "bidirectional"),
        sampler.draw_shape(2, 2, min_size=1),
        sampler.draw_ints(2, 1, 3),
    )
    sampler.output_count = len(sampler.schema.outputs)
    w, r, b = (
        sampler.draw_tensor(s, low=-1, high=1)
        for s in (
            (direction_count, gates * hidden, inputs),
            (direction_count, gates * hidden, hidden),
            (direction_count, 2 * gates * hidden),
        )
    )
    lengths = (
        sampler.draw_optional(sampler.draw_tensor([batch], np.int32, 1, steps))
        if sampler.dtype == np.float32
        else None
    )
    inputs = [
        sampler.draw_tensor((steps, batch, inputs)),
        w,
        r,
        sampler.draw_optional(b),
        lengths,
        sampler.draw_optional(sampler.draw_tensor((direction_count, batch, hidden))),
    ]
    return inputs, {
        "hidden_size": hidden,
        "direction": direction,
        "linear_before_reset": sampler.draw_flag(),
    }


@register_generator("DFT")
def _generate_dft(sampler):
    shape, inverse, onesided = (
        sampler.draw_shape(2, 3, min_size=2),
        sampler.draw_flag(),
        sampler.draw_flag(),
    )
    component_count = 1 + inverse if onesided else sampler.draw_int(1, 2)
    attributes, inputs = sampler.as_attribute_or_input("axis", sampler.draw_int(1, len(shape) - 1))
    return [
        sampler.draw_tensor((*shape, component_count)),
        sampler.draw_optional(np.array(sampler.draw_int(2, 9))),
        *inputs,
    ], attributes | {
        "inverse": inverse,
        "onesided": onesided,
    }


@register_generator("STFT")
def _generate_stft(sampler):
    length = sampler.draw_int(2, 6)
    return [
        sampler.draw_tensor((sampler.draw_size(1), sampler.draw_size(6), 1)),
        np.array(sampler.draw_int(1, 3)),
        sampler.draw_tensor([length]),
        np.array(length),
    ], {"onesided": sampler.draw_flag()}


@register_generator("BlackmanWindow HammingWindow HannWindow")
def _generate_window(sampler):
    return [np.array(sampler.draw_size(2), sampler.dtype)], {"periodic": sampler.draw_flag()}


@register_generator("MelWeightMatrix")
def _generate_mel(sampler):
    integer_inputs = [
        np.array(n, sampler.dtype) for n in (sampler.draw_size(1), 16 * sampler.draw_size(1), 8000)
    ]
    return [*integer_inputs, np.float32(sampler.choose_option(0, 125)), np.float32(3800)], {}


@register_generator("QuantizeLinear DequantizeLinear")
def _generate_quantize(sampler):
    shape, quantized_dtype = (
        sampler.draw_shape(1, min_size=1),
        sampler.choose_option(np.int8, np.uint8, *[np.int16] * (sampler.opset >= 21)),
    )
    axis, block = sampler.draw_axis(len(shape)), sampler.choose_option(0, 2) * (sampler.opset >= 21)
    blocked = [-(-n // 2) if i == axis % len(shape) else n for i, n in enumerate(shape)]
    scale_shape = (
        blocked if block else sampler.choose_option((), *[[shape[axis]]] * (sampler.opset >= 13))
    )
    x = sampler.draw_tensor(
        shape, np.float32 if sampler.schema.name == "QuantizeLinear" else quantized_dtype, -99, 99
    )
    return [
        x,
        sampler.draw_tensor(scale_shape, np.float32, 0.2, 2),
        sampler.draw_tensor(scale_shape, quantized_dtype),
    ], {
        "axis": axis,
        "block_size": block,
    }


@register_generator("DynamicQuantizeLinear")
def _generate_dynamic_quantize(sampler):
    sampler.output_count = 3
    return [
        sampler.draw_tensor(sampler.draw_shape(1, min_size=1), low=sampler.choose_option(-3, 1))
    ], {}


@register_generator("Pack Unpack")
def _generate_pack(sampler):
    shape, bits = list(sampler.draw_shape(1, 3)), sampler.draw_optional(sampler.draw_int(1, 8))
    radix, size = (2**bits, 1) if bits else (sampler.draw_int(2, 9), sampler.draw_int(1, 12))
    axis, word = sampler.draw_axis(len(shape)), sampler.choose_option(8, 32)
    attributes = {"bits": bits} if bits else {"radix": radix, "group_size": size}
    attributes |= {"axis": axis, "output_type": {8: 2, 32: 12}[word]}
    if sampler.schema.name == "Pack":
        return [sampler.draw_tensor(shape, np.uint8, 0, radix - 1)], attributes
    count, shape[axis] = (
        shape[axis],
        -(-(-(-shape[axis] // size) * (radix**size - 1).bit_length()) // word),
    )
    return [
        sampler.draw_tensor(shape, f"uint{word}", 0, 255 if bits else 0),
        np.array(count),
    ], attributes


@register_generator("Attention")
def _generate_attention(sampler):
    (batch, queries, keys, past), groups = (
        sampler.draw_shape(4, 4, min_size=1),
        sampler.draw_int(1, 2),
    )
    heads, size, has_past, is_flat = (
        groups * sampler.draw_int(1, 2),
        sampler.choose_option(4, 16),
        sampler.draw_flag(),
        sampler.draw_flag(),
    )
    shapes = (heads, queries), (groups, keys), (groups, keys)
    qkv = [
        sampler.draw_tensor(
            (batch, n, h * size) if is_flat else (batch, h, n, size), low=-1, high=1
        )
        for h, n in shapes
    ]
    caches = [
        sampler.draw_tensor((batch, groups, past, size)) if has_past else None for _ in range(2)
    ]
    mask = sampler.draw_optional(
        sampler.draw_tensor(
            (*sampler.choose_option((), (batch, 1), (1, heads)), queries, keys + past * has_past),
            sampler.choose_option(bool, sampler.dtype),
        )
    )
    lengths = (
        sampler.draw_optional(sampler.draw_tensor([batch], I64, 1, keys))
        if sampler.opset >= 24 and not has_past
        else None
    )
    sampler.output_count = sampler.choose_option(3, 4) if has_past else 1
    return [*qkv, mask, *caches, lengths], {
        "is_causal": sampler.draw_flag(),
        "left_window_size": sampler.draw_optional(1),
        "right_window_size": sampler.draw_optional(0),
        "q_num_heads": heads if is_flat else None,
        "kv_num_heads": groups if is_flat else None,
        "qk_matmul_output_mode": sampler.draw_int(0, 3),
        "scale": sampler.draw_optional(0.3),
        "softcap": sampler.choose_option(0.0, 0.0, 1.5),
    }


@register_generator("RotaryEmbedding")
def _generate_rotary(sampler):
    (batch, length), heads, rotary_dim = (
        sampler.draw_shape(2, 2, min_size=1),
        sampler.draw_int(1, 3),
        sampler.choose_option(0, 4),
    )
    positions = sampler.draw_optional(sampler.draw_tensor((batch, length), I64, 0, 19))
    cache = ((batch, length) if positions is None else (20,)) + ((rotary_dim or 8) // 2,)
    x = sampler.draw_tensor(
        sampler.choose_option((batch, heads, length, 8), (batch, length, heads * 8))
    )
    return [x, sampler.draw_tensor(cache), sampler.draw_tensor(cache), positions], {
        "interleaved": sampler.draw_flag(),
        "num_heads": heads,
        "rotary_embedding_dim": rotary_dim,
    }


@register_generator("LinearAttention")
def _generate_linear_attention(sampler):
    (batch, length), groups, rule = (
        sampler.draw_shape(2, 2, min_size=1),
        sampler.draw_int(1, 2),
        sampler.choose_option("linear", "gated", "delta", "gated_delta"),
    )
    heads, sampler.output_count = (
        groups * sampler.draw_int(1, 2),
        sampler.draw_int(2, len(sampler.schema.outputs)),
    )
    q, k, v, decay, beta = (
        sampler.draw_tensor((batch, length, n), low=-0.5, high=0.5)
        for n in (
            heads * 3,
            groups * 3,
            groups * 2,
            groups * sampler.choose_option(1, 3),
            sampler.choose_option(1, groups),
        )
    )
    inputs = [
        q,
        k,
        v,
        sampler.draw_optional(sampler.draw_tensor((batch, groups, 3, 2))),
        decay if "gated" in rule else None,
        beta if "delta" in rule else None,
    ]
    return inputs, {"q_num_heads": heads, "kv_num_heads": groups, "update_rule": rule}


@register_generator("CausalConvWithState")
def _generate_causal_conv(sampler):
    (batch, length), (channels, taps), sampler.output_count = (
        sampler.draw_shape(2, 2, min_size=1),
        sampler.draw_ints(2, 1, 4),
        2,
    )
    dilation = sampler.draw_int(1, 2) if sampler.opset >= 29 else 1
    past = sampler.draw_optional(sampler.draw_tensor((batch, channels, (taps - 1) * dilation)))
    inputs = [
        sampler.draw_tensor((batch, channels, length)),
        sampler.draw_tensor((channels, 1, taps)),
        sampler.draw_optional(sampler.draw_tensor([channels])),
        past,
    ]
    return inputs, {"activation": sampler.choose_option("none", "silu"), "dilation": dilation}


@register_generator("TfIdfVectorizer")
def _generate_tf_idf(sampler):
    pool, min_length = [0, 1, 2, 0, 1, 2, 2, 1, 0, 1, 1], sampler.draw_int(1, 2)
    x = sampler.draw_tensor(sampler.draw_shape(1, 2, min_size=3), I64, 0, 2)
    is_text = sampler.dtype.kind == "O"
    return [x.astype(str).astype(object) if is_text else x.astype(sampler.dtype)], {
        "pool_strings" if is_text else "pool_int64s": list(map(str if is_text else int, pool)),
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [5, 0, 1, 3, 2, 4],
        "min_gram_length": min_length,
        "max_gram_length": sampler.draw_int(min_length, 3),
        "max_skip_count": sampler.draw_int(0, 2),
        "mode": sampler.choose_option("TF", "IDF", "TFIDF"),
        "weights": sampler.draw_optional([0.5, 1.0, 1.5, 2.0, 2.5, 3.0]),
    }


@register_generator("RegexFullMatch StringNormalizer StringSplit")
def _generate_string_operator(sampler):
    sampler.output_count = len(sampler.schema.outputs)
    words = np.array(["a b", " a  Bc ", "", "bc", "a,b,,c", "A"], object)
    return [words[sampler.rng.integers(0, 6, sampler.draw_size(1))]], {
        "pattern": sampler.choose_option(r"\w+", r"a.*", r"(?i)[a-c ]*"),
        "delimiter": sampler.draw_optional(","),
        "maxsplit": sampler.draw_optional(1),
        "case_change_action": sampler.choose_option("NONE", "LOWER", "UPPER"),
        "is_case_sensitive": sampler.draw_flag(),
        "stopwords": sampler.draw_optional(["a", "bc"]),
        "locale": "C",
    }


def parse_tensor_dtypes(type_names):
    names = sorted(name[7:-1].upper() for name in type_names if name.startswith("tensor("))
    kinds = (getattr(onnx.TensorProto, name) for name in names)
    return list(map(onnx.helper.tensor_dtype_to_np_dtype, kinds))
