"""Inlines model-local functions, and gives every node a unique name.

Recursive functions, and models that would exceed the limits on nesting or node count, are rejected.
"""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from jaxort import errors, limits
from jaxort.graph import nodes


def inline_functions(model: ir.Model) -> None:
    _validate_inlined_size(model)
    if model.functions:
        try:
            InlinePass()(model)
        except (ir.passes.PassError, ir.passes.InvariantError, ValueError, RecursionError) as error:
            raise errors.InvalidGraph(
                f"The model's functions cannot be inlined: {error.__cause__ or error}"
            ) from None
    for graph in model.graph.subgraphs():
        graph.opset_imports.update(model.graph.opset_imports)
    used_names = set()
    for index, node in enumerate(model.graph.all_nodes()):
        while not node.name or node.name in used_names:
            node.name = f"{node.name or node.op_type}_{index}"
        used_names.add(node.name)


def _validate_inlined_size(model: ir.Model) -> None:
    """Validates the inlined size, since a few nested functions can expand to exhaust memory."""
    measured: dict[ir.Graph, tuple[int, int]] = {}

    def measure_graph(graph: ir.Graph, path: tuple[ir.Graph, ...]) -> tuple[int, int]:
        """Returns the inlined node count, and the nesting depth of subgraphs and calls."""
        if graph in path:
            (name,) = (each.name for each in model.functions.values() if each.graph is graph)
            raise errors.InvalidGraph(f"The function {name!r} is recursive.")
        if graph not in measured and len(path) <= limits.MAX_NESTING_DEPTH:
            callees = (model.functions.get(node.op_identifier()) for node in graph)
            children = [f.graph for f in callees if f is not None]
            children += [each for node in graph for each in nodes.get_subgraphs(node).values()]
            child_sizes = [measure_graph(each, (*path, graph)) for each in children]
            measured[graph] = (
                len(graph) + sum(n for n, _ in child_sizes),
                max((d + 1 for _, d in child_sizes), default=0),
            )
        count, depth = measured.get(graph, (0, 0))
        if len(path) + depth > limits.MAX_NESTING_DEPTH:
            raise errors.InvalidGraph(
                f"Subgraphs and functions nest more than {limits.MAX_NESTING_DEPTH} deep."
            )
        if count > limits.MAX_NODE_COUNT:
            raise errors.InvalidGraph(f"The model comes to over {limits.MAX_NODE_COUNT:,} nodes.")
        return count, depth

    measure_graph(model.graph, ())
