"""Finds the values that are the same in every call: constants, weights, and functions of them."""

from collections.abc import Callable

import onnx_ir as ir

from jaxort.graph import nodes, placement

type ValuePredicate = Callable[[ir.Value], bool]


def find_invariant_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Returns the device nodes that depend only on weights and constants, and so run only once."""
    invariant_nodes: set[ir.Node] = set()
    for node in graph:
        operator = nodes.get_operator(node)
        runs_per_call = (
            operator.unbounded_output or operator.speculative or operator.has_keyword("rng_state")
        )
        may_run_once = placement.is_rewritable(node) and not runs_per_call
        if may_run_once and all(is_invariant(v, invariant_nodes) for v in nodes.get_inputs(node)):
            invariant_nodes.add(node)
    return invariant_nodes


def is_invariant(value: ir.Value, invariant_nodes: set[ir.Node]) -> bool:
    return value.const_value is not None or value.producer() in invariant_nodes


def analyze_invariance(graph: ir.Graph) -> ValuePredicate:
    """Returns `is_invariant` for the values of `graph` as it is now."""
    invariant_nodes = find_invariant_nodes(graph)
    return lambda value: is_invariant(value, invariant_nodes)
