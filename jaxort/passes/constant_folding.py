"""Folds host nodes whose inputs are all constants, so that later passes can read their results.

- Float weights are never folded. Weight preparation computes what depends only on them.
- Nodes that read or write strings or graph outputs are not folded.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.passes import rewriting

# Returns a host node's outputs for its inputs. It is a parameter, since passes import no lowering.
type NodeEvaluator = Callable[[ir.Node, Sequence[np.ndarray | None]], Sequence[np.ndarray]]


def fold_constants(graph: ir.Graph, evaluate_node: NodeEvaluator) -> None:
    for node in list(graph):
        if not placement.is_on_host(node) or placement.is_run_per_call(node):
            continue
        inputs = nodes.get_inputs(node)
        prevents_folding = (
            v.is_graph_output() or v.dtype == ir.DataType.STRING for v in (*inputs, *node.outputs)
        )
        if any(prevents_folding) or not all(map(nodes.is_constant, inputs)):
            continue
        arguments = [nodes.get_constant(value) for value in node.inputs]
        results = evaluate_node(node, arguments)
        for output, result in zip(node.outputs, results, strict=False):
            output.replace_all_uses_with(rewriting.make_literal(result))
