"""Random graphs, chained from fragments that each map a float [batch, 4, length] to another.

A fragment reads `X` and writes `Y`. It may use the second input `b`, the lengths `n` and `m` of the
two inputs, the integer input `k`, its own input's length `L`, and integer vectors such as `[0,
-1]`.
"""

import re

import numpy as np

from tests import models

_TO_IMAGE = "I = Unsqueeze(X, [2])  J = Tile(I, [1, 1, 5, 1])"
_FROM_IMAGE = "Y = ReduceSum<keepdims = 0>(K, [2])"

FRAGMENTS = {
    "sum": "S = ReduceSum(X, [0, 2])  Y = Add(X, S)",
    "mean": "S = ReduceMean(X, [2])  Y = Sub(X, S)",
    "extremes": "S = ReduceMax(X, [2])  T = ReduceMin(X, [0])  U = Add(S, T)  Y = Mul(X, U)",
    "product": "S = Tanh(X)  T = ReduceProd(S, [2])  Y = Add(X, T)",
    "softmax": "Y = Softmax<axis = 2>(X)",
    "argmax": "S = ArgMax<axis = 2, select_last_index = 1>(X)  T = Cast<to = 1>(S)  Y = Add(X, T)",
    "integers": """S = Cast<to = 7>(X)  T = ReduceMax(S, [2])  U = Mul(S, S)  V = Add(U, [1])
        W = Div(T, V)  Y = Cast<to = 1>(W)""",
    "cumsum": "S = Squeeze([2])  Y = CumSum<reverse = 1, exclusive = 1>(X, S)",
    "quantize": "Q, S, Z = DynamicQuantizeLinear(b)  Y = Mul(X, S)",
    "concat": "Y = Concat<axis = 2>(X, b, X)",
    "concat_batch": "S = Concat<axis = 0>(X, X)  T = Neg(B)  Y = Slice(S, T, [999], [0])",
    "tail": "S = Neg(m)  Y = Slice(X, S, [999], [2])",
    "last_three": "Y = Slice(X, [-3], [999], [2])",
    "difference": "S = Sub(n, m)  Y = Slice(X, [0], S, [2])",
    "thirty_seconds": "S = Div(n, [32])  Y = Slice(X, S, [999], [2])",
    "stride": "Y = Slice(X, [1], [-1], [2], [3])",
    "reverse": "Y = Slice(X, [-1], [-999], [2], [-1])",
    "fed_slice": "Y = Slice(X, k, [999], [2])",
    "fed_expand": """S = Concat<axis = 0>(k, [1, 1, 1])  T = Expand(X, S)
        Y = ReduceSum<keepdims = 0>(T, [0])""",
    "to_multiple": """S = Neg(L)  T = Mod(S, [8])  U = Concat<axis = 0>([0, 0, 0, 0, 0], T)
        V = Pad(X, U)  W = Concat<axis = 0>(B, [4, -1, 8])  Z = Reshape(V, W)
        Y = ReduceMax<keepdims = 0>(Z, [3])""",
    "pad_before": "S = Concat<axis = 0>([0, 0], m, [0, 0, 2])  Y = Pad(X, S, half)",
    "pad_edge": 'Y = Pad<mode = "edge">(X, [0, 0, 2, 0, 0, 3])',
    "tile": "Y = Tile(X, [1, 1, 2])",
    "shuffle": """S = Transpose<perm = [2, 0, 1]>(X)  T = Shape(X)
        Y = Reshape<allowzero = 1>(S, T)""",
    "split": "S, T = Split<axis = 2, num_outputs = 2>(X)  Y = Concat<axis = 2>(T, S)",
    "range": """S = Squeeze(L)  T = Squeeze([0])  U = Squeeze([1])  V = Range(T, S, U)
        W = Cast<to = 1>(V)  Y = Add(X, W)""",
    "root_of_size": "S = Cast<to = 1>(L)  T = Sqrt(S)  Y = Mul(X, T)",
    "float_size": """S = Cast<to = 1>(L)  T = Mul(S, half)  U = Ceil(T)  V = Cast<to = 7>(U)
        Y = Slice(X, [0], V, [2])""",
    "compare_sizes": """S = Equal(n, m)  T = Where(S, [1], [2])  U = Concat<axis = 0>([1, 1], T)
        Y = Tile(X, U)""",
    "gather_last": "S = Gather<axis = 2>(X, [-1])  Y = Add(X, S)",
    "gram": "S = Transpose<perm = [0, 2, 1]>(X)  T = MatMul(X, S)  U = Tanh(T)  Y = MatMul(U, b)",
    "triangle": """S = Transpose<perm = [0, 2, 1]>(X)  T = MatMul(S, b)  U = Trilu(T, k)
        Y = MatMul(X, U)""",
    "linear": """S = Transpose<perm = [0, 2, 1]>(X)  T = MatMul(S, matrix)
        U = LayerNormalization(T, vector)  Y = Transpose<perm = [0, 2, 1]>(U)""",
    "attention": """S = Unsqueeze(X, [1])  Q = Transpose<perm = [0, 1, 3, 2]>(S)
        K = Unsqueeze(b, [1])  V = Transpose<perm = [0, 1, 3, 2]>(K)  T = MatMul(Q, K)
        U = Softmax(T)  W = MatMul(U, V)  Z = Squeeze(W, [1])
        Y = Transpose<perm = [0, 2, 1]>(Z)""",
    "conv": "S = Conv<pads = [2, 3], dilations = [2]>(X, filter, vector)  Y = Add(S, half)",
    "conv_same": 'Y = Conv<auto_pad = "SAME_LOWER", strides = [2]>(X, filter)',
    "depthwise": "Y = Conv<pads = [1, 2], group = 4, strides = [2]>(X, taps)",
    "conv_2d": f"{_TO_IMAGE}  K = Conv<pads = [1, 1, 1, 1]>(J, square)  {_FROM_IMAGE}",
    "conv_transpose": "Y = ConvTranspose<strides = [2], pads = [1, 0]>(X, filter, vector)",
    "instance_norm": """S = Conv<pads = [2, 2]>(X, filter)
        Y = InstanceNormalization(S, vector, vector)""",
    "global_pool": "S = Conv<pads = [2, 2]>(X, filter)  T = GlobalAveragePool(S)  Y = Mul(S, T)",
    "max_pool": "Y = MaxPool<kernel_shape = [3], pads = [1, 1], strides = [2], ceil_mode = 1>(X)",
    "average_pool": "Y = AveragePool<kernel_shape = [3], pads = [2, 1]>(X)",
    "resize": 'Y = Resize<mode = "linear">(X, , scales)',
    "resize_to": 'S = Concat<axis = 0>(B, [4], m)  Y = Resize<mode = "linear">(X, , , S)',
    "gru": """S = Transpose<perm = [2, 0, 1]>(X)
        T = GRU<direction = "reverse", hidden_size = 4>(S, gates, gates)
        U = Squeeze(T, [1])  Y = Transpose<perm = [1, 2, 0]>(U)""",
    "masked": """S = Greater(X, half)  T = NonZero(S)  U = Transpose(T)  V = GatherND(X, U)
        W = Neg(V)  Y = ScatterND(X, U, W)""",
    "compress": """S = ReduceMax<keepdims = 0>(X, [0, 1])  T = Greater(S, half)
        Y = Compress<axis = 2>(X, T)""",
    "branch": """S = ReduceSum<keepdims = 0>(X)  T = Greater(S, half)
        Y = If(T) <then_branch = yes () => (U) { U = Softmax<axis = 2>(X) },
                   else_branch = no () => (V) { V = Neg(X) }>""",
}

_PROLOGUE = "n = Shape<start = 2>(a)  m = Shape<start = 2>(b)  B = Shape<end = 1>(a)"
_WEIGHTS = {
    "matrix": (4, 4),
    "vector": (4,),
    "filter": (4, 4, 3),
    "taps": (4, 1, 3),
    "square": (4, 4, 3, 3),
    "gates": (1, 12, 4),
}


def build_model(names):
    rng = np.random.default_rng(0)
    constants = {name: 0.5 * models.sample_array(rng, shape) for name, shape in _WEIGHTS.items()}
    constants |= {"half": np.float32(0.5), "scales": np.array([1, 1, 1.7], np.float32)}

    def add_constant(match):
        constants[name := f"c{len(constants)}"] = np.array(match[1].split(","), np.int64)
        return name

    lines = [_PROLOGUE, "Y0 = Identity(a)"]
    for i, name in enumerate(names, 1):
        text = f"L = Shape<start = 2>(X)  {FRAGMENTS[name]}"
        text = re.sub(r"\b([I-Z])\b", rf"\g<1>{i}", text).replace(f"X{i}", f"Y{i - 1}")
        lines.append(re.sub(r"(?<!= )\[([-\d, ]+)\]", add_constant, text))
    body = "\n".join(lines)
    inputs = "float[?, 4, ?] a, float[?, 4, ?] b, int64[1] k"
    return models.parse_model(f"({inputs}) => (Y{len(names)}) {{ {body} }}", **constants)


def draw_feeds(rng, batch, n, m, k):
    a, b = (models.sample_array(rng, (batch, 4, length)) for length in (n, m))
    return {"a": a, "b": b, "k": np.array([k])}
