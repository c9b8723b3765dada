"""Fuses the decomposed forms of layer normalization and RMS normalization, in float32.

- `(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon)` over the last axis becomes Standardize.
- `x / sqrt(mean(x^2) + epsilon)` over the last axis becomes DivideByRms.
- Either division may be a multiplication by the reciprocal.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.ops.registry import INTERNAL
from jaxort.passes import rewriting


def fuse_layer_norms(graph: ir.Graph) -> None:
    for node in rewriting.iter_nodes(graph, "Div", "Mul"):
        for x, root in _iter_quotients(node):
            if x.dtype == ir.DataType.FLOAT and (match := _match_root_mean_square(root)):
                squared, epsilon = match
                if (source := _match_centering(x)) is not None and source is _match_centering(
                    squared
                ):
                    y = rewriting.emit_op(node, "Standardize", source, epsilon, domain=INTERNAL)
                    rewriting.replace_value(node.outputs[0], y)
                elif x is squared:
                    y = rewriting.emit_op(node, "DivideByRms", x, epsilon, domain=INTERNAL)
                    rewriting.replace_value(node.outputs[0], y)


def _iter_quotients(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yields each `(dividend, divisor)` whose quotient `node` computes."""
    left, right = nodes.get_inputs(node)
    if node.op_type == "Div":
        yield left, right
        return
    for x, factor in (left, right), (right, left):
        if inverse := rewriting.match_producer(factor, "Reciprocal", "Div"):
            *dividend, divisor = nodes.get_inputs(inverse)
            if all(rewriting.is_scalar(one) and nodes.get_constant(one) == 1 for one in dividend):
                yield x, divisor


def _match_root_mean_square(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """Returns `(x, epsilon)` if `value` is `sqrt(mean(x * x) + epsilon)`, or None."""
    root = rewriting.match_producer(value, "Sqrt")
    add = root and rewriting.match_producer(root.inputs[0], "Add")
    for mean, epsilon in itertools.permutations(nodes.get_inputs(add)) if add else ():
        if (square := rewriting.match_producer(_match_mean(mean), "Mul")) and rewriting.is_scalar(
            epsilon
        ):
            a, b = nodes.get_inputs(square)
            if a is b or _match_centering(a) is _match_centering(b) is not None:
                return a, epsilon
    return None


def _match_mean(value: ir.Value | None) -> ir.Value | None:
    """Returns `x` if `value` is `mean(x, axis=-1, keepdims=True)`, or None."""
    node = rewriting.match_producer(value, "ReduceMean")
    if node is None or not node.attributes.get_int("keepdims", 1):
        return None
    x = nodes.get_inputs(node)[0]
    axes = node.attributes.get_ints("axes") or nodes.get_constant(rewriting.get_input(node, 1))
    return (
        x
        if axes is not None and np.size(axes) == 1 and nodes.is_last_axis(np.ravel(axes)[0], x)
        else None
    )


def _match_centering(value: ir.Value | None) -> ir.Value | None:
    """Returns `x` if `value` is `x - mean(x)`, or None."""
    node = rewriting.match_producer(value, "Sub")
    return node.inputs[0] if node and _match_mean(node.inputs[1]) is node.inputs[0] else None
