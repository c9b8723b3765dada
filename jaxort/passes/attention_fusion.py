"""Fuses `MatMul(Softmax(MatMul(q, k) * scale + bias), v)` into Attention.

- There may be up to two biases. The scalar factors of `q`, `k` and their product form the scale.
- PyTorch's guard for fully masked rows, `Where(IsNaN(p), scalar, p)`, may follow the Softmax.
- If Expand and Reshape repeat the heads of `k` and `v`, Attention reads the unrepeated heads.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.ops.registry import INTERNAL
from jaxort.passes import rewriting

_SUPPORTED_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MAX_BIAS_COUNT = 2  # For example, a position bias and a mask.
_Factors = list[tuple[str, ir.Value | None]]


def fuse_attention(graph: ir.Graph) -> None:
    for softmax in rewriting.iter_nodes(graph, "Softmax"):
        (logits,), (weights, nan_fill) = (
            nodes.get_inputs(softmax),
            _match_nan_guard(softmax.outputs[0]),
        )
        flattens = nodes.get_opset(softmax) < 13
        axis = softmax.attributes.get_int("axis", 1 if flattens else -1)
        attributes = {"axis": axis, "flattens": flattens}
        value_matmul = rewriting.match_only_consumer(weights, "MatMul")
        if (
            value_matmul is None
            or value_matmul.inputs[1] is weights
            or logits.dtype not in _SUPPORTED_DTYPES
        ):
            continue
        for scores, biases in _iter_sum_decompositions(logits, _MAX_BIAS_COUNT):
            factors: _Factors = []
            if score_matmul := rewriting.match_producer(
                _extract_scalar_factors(scores, factors), "MatMul"
            ):
                q, k = (
                    _extract_scalar_factors(operand, factors) for operand in score_matmul.inputs
                )
                scale = rewriting.make_literal(np.ones((), np.float32))
                for op_type, factor in factors:
                    float_factor = rewriting.emit_op(
                        value_matmul, "Cast", factor, to=ir.DataType.FLOAT.value
                    )
                    scale = rewriting.emit_op(value_matmul, op_type, scale, float_factor)
                add = functools.partial(rewriting.emit_op, value_matmul, "Add")
                v, bias = value_matmul.inputs[1], functools.reduce(add, biases) if biases else None
                if grouped_heads := _match_repeated_heads(value_matmul, q, k, v):
                    (k, v), attributes["grouped"] = grouped_heads, True
                inputs = [q, k, v, scale, bias, nan_fill]
                fused = rewriting.emit_op(
                    value_matmul, "Attention", *inputs, domain=INTERNAL, **attributes
                )
                rewriting.replace_value(value_matmul.outputs[0], fused)
                break


def _iter_sum_decompositions(
    value: ir.Value, max_addends: int
) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Yields each decomposition of `value` into a term and up to `max_addends` addends."""
    yield value, []
    if max_addends and (add := rewriting.match_producer(value, "Add")):
        for first, second in itertools.permutations(nodes.get_inputs(add)):
            yield from (
                (term, [*addends, second])
                for term, addends in _iter_sum_decompositions(first, max_addends - 1)
            )


def _match_repeated_heads(
    consumer: ir.Node, q: ir.Value | None, k: ir.Value | None, v: ir.Value | None
) -> tuple[ir.Value, ir.Value] | None:
    """Returns `k` and `v` without their repeated heads, or None if the pattern does not match."""
    transpose = rewriting.match_producer(k, "Transpose")
    if transpose is None or tuple(transpose.attributes.get_ints("perm", ())) != (0, 1, 3, 2):
        return None
    unrepeated = []
    for merged in (transpose.inputs[0], v):
        reshape = rewriting.match_producer(merged, "Reshape")
        if not (expand := reshape and rewriting.match_producer(reshape.inputs[0], "Expand")):
            return None
        inputs = expand.inputs[0], expand.outputs[0], merged, q
        unrepeated.append(rewriting.emit_op(consumer, "DistinctHeads", *inputs, domain=INTERNAL))
    return rewriting.emit_op(consumer, "Transpose", unrepeated[0], perm=[0, 1, 3, 2]), unrepeated[1]


def _match_nan_guard(weights: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Returns the guarded weights and the replacement for NaN, or `(weights, None)`."""
    for node in weights.consumers():
        if rewriting.match_op_type(node, "Where") and len(weights.consumers()) == 2:
            condition, nan_fill, false_value = node.inputs
            is_nan = rewriting.match_producer(condition, "IsNaN")
            if (
                is_nan
                and is_nan.inputs[0] is weights is false_value
                and rewriting.is_scalar(nan_fill)
            ):
                return node.outputs[0], nan_fill
    return weights, None


def _extract_scalar_factors(value: ir.Value | None, factors: _Factors) -> ir.Value | None:
    """Returns `value` without its scalar factors, and appends those to `factors`."""
    while node := rewriting.match_producer(value, "Mul", "Div"):
        left, right = node.inputs
        if node.op_type == "Mul" and not rewriting.is_scalar(right):
            left, right = right, left
        if not rewriting.is_scalar(right) or rewriting.is_scalar(left):
            break
        factors.append((node.op_type, right))
        value = left
    return value
