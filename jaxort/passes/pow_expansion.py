"""Expands `Pow(x, 2)` and `Pow(x, 3)` into Mul nodes, which are faster and can join an epilogue.

`x` must be float32, and the exponent a one-element constant that does not increase the rank.
"""

import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.passes import rewriting


def expand_powers(graph: ir.Graph) -> None:
    for node in rewriting.iter_nodes(graph, "Pow"):
        x, exponent = node.inputs[0], nodes.get_constant(node.inputs[1])
        if x is None or x.dtype != ir.DataType.FLOAT or exponent is None:
            continue
        if (
            exponent.size == 1
            and exponent.ndim <= (nodes.get_rank(x) or 0)
            and exponent.item() in (2, 3)
        ):
            square = rewriting.emit_op(node, "Mul", x, x)
            rewriting.replace_value(
                node.outputs[0],
                rewriting.emit_op(node, "Mul", square, x) if exponent.item() == 3 else square,
            )
