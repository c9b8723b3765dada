"""Helpers with which the passes match and create nodes."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.graph.annotations import annotate
from jaxort.ops import registry

QDQ_OP_TYPES = ("QuantizeLinear", "DequantizeLinear")


def match_op_type(node: ir.Node | None, *op_types: str) -> bool:
    """Returns whether `node` has one of `op_types`, and a pass may rewrite it."""
    return node is not None and node.op_type in op_types and placement.is_rewritable(node)


def iter_nodes(graph: ir.Graph, *op_types: str) -> Iterator[ir.Node]:
    return (node for node in list(graph) if match_op_type(node, *op_types))


def match_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if match_op_type(node, *op_types) else None


def match_only_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    consumers = value.consumers()
    has_single_consumer = len(consumers) == 1 and not value.is_graph_output()
    return consumers[0] if has_single_consumer and match_op_type(consumers[0], *op_types) else None


def get_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def get_weights(node: ir.Node) -> ir.Value:
    weights = node.inputs[nodes.get_operator(node).weight_index]
    assert weights is not None
    return weights


def is_scalar(value: ir.Value | None) -> bool:
    """Returns whether `value` is known to have one element and a rank of at most 1."""
    return (
        value is not None
        and nodes.get_element_count(value) == 1
        and nodes.get_rank(value) in (0, 1)
    )


def is_elementwise(node: ir.Node) -> bool:
    if not placement.is_rewritable(node):
        return False
    if node.op_type in QDQ_OP_TYPES:
        return all(map(is_scalar, nodes.get_inputs(node)[1:]))
    if node.op_type == "Div":  # Integer division checks its divisor, which a kernel cannot report.
        return nodes.is_float(node.outputs[0])
    return nodes.get_operator(node).elementwise


def insert_node(
    before: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    *,
    domain: str = "",
    outputs: int = 1,
    **attributes: object,
) -> ir.Node:
    """Inserts a device node, in its operator's oldest version, before and named after `before`."""
    min_version = min(each.since for each in registry.OPERATORS[domain, op_type])
    node = ir.node(
        op_type,
        inputs,
        cast("dict[str, Any]", attributes),
        domain=domain,
        num_outputs=outputs,
        version=min_version,
        name=before.name,
    )
    before.prepend(node)
    return node


def emit_op(
    before: ir.Node, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: object
) -> ir.Value:
    """Inserts a node as `insert_node` does, and returns its output."""
    return insert_node(before, op_type, inputs, domain=domain, outputs=1, **attributes).outputs[0]


def emit_unsqueeze(before: ir.Node, value: ir.Value, axes: Sequence[int]) -> ir.Value:
    if not axes:
        return value
    result = emit_op(before, "Unsqueeze", value, axes=list(axes))
    result.shape = (
        None if value.shape is None else ir.Shape([None] * (len(value.shape) + len(axes)))
    )
    return result


def make_literal(value: np.ndarray) -> ir.Value:
    result = nodes.set_constant(ir.Value(), ir.tensor(value))
    annotate(result, is_host_constant=True, is_static=True)
    return result


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Replaces all uses of `old` with the equal value `new`, which inherits a missing type or
    shape.
    """
    new.type = new.type or old.type
    new.shape = old.shape if new.shape is None else new.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
