"""Turns a node into a step."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.graph.annotations import get_annotations
from jaxort.lowering.steps import Slot, Step


def build_step(
    node: ir.Node, get_slot: Callable[[ir.Value], Slot], subgraphs: Mapping[str, Any] = {}
) -> Step:
    return Step(
        name=node.name or node.op_type,
        op_type=nodes.get_reported_op_type(node),
        label=nodes.describe_node(node),
        operator=nodes.get_operator(node),
        attributes=nodes.get_attributes(node),
        inputs=tuple(None if value is None else get_slot(value) for value in node.inputs),
        outputs=tuple(map(get_slot, node.outputs)),
        epilogue=get_annotations(node).epilogue,
        on_host=placement.is_on_host(node),
        subgraphs=subgraphs,
        fused_node_names=get_annotations(node).fused_node_names,
    )
