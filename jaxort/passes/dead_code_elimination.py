"""Eliminates dead code and Identity nodes.

- The consumers of an Identity read its input, unless it is on the host, is pinned, or produces a
  graph output.
- A node is removed if none of its outputs has a consumer or is a graph output.
"""

import onnx_ir as ir

from jaxort.graph import nodes, placement


def eliminate_dead_code(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if (
            node.op_type == "Identity"
            and placement.is_rewritable(node)
            and not node.outputs[0].is_graph_output()
        ):
            node.outputs[0].replace_all_uses_with(nodes.get_inputs(node)[0])
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
