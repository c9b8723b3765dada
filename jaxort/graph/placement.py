"""Decides which nodes run on the host, in NumPy, and which on the device.

There are two kinds of host node. Most are shape arithmetic, which runs once during tracing and adds
no operation to the program. The others need values that change with each call, so they run between
compiled stages.
"""

from collections.abc import Mapping
from typing import Literal

import onnx_ir as ir

from jaxort import errors
from jaxort.graph import nodes
from jaxort.graph.annotations import annotate, get_annotations
from jaxort.graph.host_values import MAX_SMALL_TENSOR_SIZE, SHAPE_QUERY_OP_TYPES
from jaxort.graph.interface import Placement


def get_placement(node: ir.Node) -> Placement | None:
    return get_annotations(node).placement


def is_on_host(node: ir.Node) -> bool:
    node_placement = get_placement(node)
    return node_placement is not None and node_placement.where == "host"


def is_run_per_call(node: ir.Node) -> bool:
    """Returns whether a host node runs between stages, instead of during tracing."""
    return get_annotations(node).runs_each_call


def is_rewritable(node: ir.Node) -> bool:
    """Returns whether a pass may rewrite `node`: it is on the device, and is not pinned."""
    return not is_on_host(node) and not get_annotations(node).is_pinned


def assign_placements(graph: ir.Graph, pins: Mapping[str, Literal["host", "device"]]) -> None:
    """Annotates every node, and marks the initializers that stay parameters."""
    static_values = {
        value for value in graph.initializers.values() if _is_static_initializer(value)
    }
    static_values.update(filter(nodes.is_static, graph.inputs))
    for node in graph:
        _assign_initial_placement(node, static_values, pins.get(node.name or ""))
    for node in graph:
        for value in nodes.get_shape_operands(node):
            if value not in static_values and not is_run_per_call(node):
                _try_move_to_host(value, node, static_values)
        for value in nodes.get_control_operands(node):
            if (dependencies := _find_movable_dependencies(value, static_values)) and all(
                map(_can_specialize_on, dependencies)
            ):
                _move_to_host(
                    dependencies, f"decides the control flow of node {node.name!r}", static_values
                )
    for value in static_values:
        annotate(value, is_static=True)
    for value in graph.initializers.values():
        is_parameter = _is_float_weight(value) and value not in static_values
        annotate(value, is_host_constant=value in static_values, is_parameter=is_parameter)


def _is_static_initializer(value: ir.Value) -> bool:
    """Returns whether an initializer is static regardless of how its consumers are placed."""
    if any(index in nodes.get_operator(node).static_indices for node, index in value.uses()):
        return True
    is_quantized = any(node.op_type == "DequantizeLinear" for node in value.consumers())
    is_weight = is_quantized or _is_float_weight(value)
    return value.dtype in nodes.HOST_ONLY_DTYPES or not (is_weight or _is_large(value))


def _is_float_weight(value: ir.Value) -> bool:
    return nodes.is_float(value) and not get_annotations(value).is_lifted


def _is_integer_weight(value: ir.Value) -> bool:
    return value.const_value is not None and not nodes.is_float(value)


def _is_large(value: ir.Value) -> bool:
    return (nodes.get_element_count(value) or 0) > MAX_SMALL_TENSOR_SIZE


def _is_narrow_float(value: ir.Value) -> bool:
    return value.dtype is not None and nodes.is_float(value) and value.dtype.bitwidth < 32


def _assign_initial_placement(node: ir.Node, static_values: set[ir.Value], pin: str | None) -> None:
    """Places `node` according to its operator and inputs, and adds static outputs to the set."""
    operator, inputs = nodes.get_operator(node), nodes.get_inputs(node)
    values = [*inputs, *node.outputs]
    has_strings = any(value.dtype == ir.DataType.STRING for value in values)
    subgraph_nodes = [
        each for graph in nodes.get_subgraphs(node).values() for each in graph.all_nodes()
    ]
    # A host-only operator on integer weights runs once, during weight preparation.
    runs_once = operator.host_only and all(map(_is_integer_weight, inputs))
    needs_host = (
        any(map(nodes.is_host_only, values))
        or (operator.host_only and not runs_once)
        or any(nodes.get_operator(each).host_only for each in subgraph_nodes)
    )
    reads_shape = node.op_type in SHAPE_QUERY_OP_TYPES and not has_strings
    is_static = reads_shape or (
        operator.numpy and not operator.host_only and static_values.issuperset(inputs)
    )
    if needs_host and pin == "device":
        cause = "handles strings" if has_strings else "runs only in NumPy"
        raise errors.InvalidArgument(
            f"{nodes.describe_node(node)} {cause}, so it cannot be placed on the device."
        )

    if pin:
        node_placement = Placement(
            "host" if pin == "host" else "device", "set by the placement option"
        )
    elif has_strings:
        node_placement = Placement("host", "handles strings")
    elif needs_host:
        node_placement = Placement(
            "host", "uses containers, float6 or data-dependent sizes, which XLA lacks"
        )
    elif reads_shape:
        node_placement = Placement("host", "reads only a shape")
    elif not static_values.issuperset(inputs):
        node_placement = Placement("device", "computes on feeds or weights")
    elif not operator.numpy:
        node_placement = Placement("device", "has no NumPy implementation")
    elif operator.unbounded_output:
        node_placement = Placement("device", "its output's size is not bounded")
    elif any(map(_is_large, values)):
        node_placement = Placement(
            "device", f"has a tensor of over {MAX_SMALL_TENSOR_SIZE} elements"
        )
    elif any(map(_is_narrow_float, values)):
        node_placement = Placement("device", "computes in floats of under 32 bits")
    else:
        node_placement = Placement("host", "computes on shapes and small constants")
    is_per_call = node_placement.where == "host" and not is_static
    annotate(node, placement=node_placement, is_pinned=bool(pin), runs_each_call=is_per_call)
    if node_placement.where == "host" and is_static:
        static_values.update(node.outputs)


def _try_move_to_host(value: ir.Value, consumer: ir.Node, static_values: set[ir.Value]) -> None:
    """Moves the computation of `value`, which decides a shape, to the host if all of it can move.

    Otherwise `value` is read back from the device, which ends a stage.
    """
    if dependencies := _find_movable_dependencies(value, static_values):
        _move_to_host(dependencies, f"decides the shape of node {consumer.name!r}", static_values)
    else:
        _mark_stage_end(value, consumer)


def _find_movable_dependencies(value: ir.Value, static_values: set[ir.Value]) -> set[ir.Value]:
    """Returns `value` and its non-static dependencies, or an empty set if any cannot move."""
    dependencies = {value} - static_values
    pending = list(dependencies)
    while pending:
        current = pending.pop()
        if not _can_move_to_host(current, is_shape_operand=current is value):
            return set()
        if node := current.producer():
            sources = set(nodes.get_inputs(node)) - static_values - dependencies
            dependencies |= sources
            pending += sources
    return dependencies


def _move_to_host(values: set[ir.Value], reason: str, static_values: set[ir.Value]) -> None:
    for value in values:
        if node := value.producer():
            annotate(node, placement=Placement("host", reason))
        static_values.update(node.outputs if node else [value])


def _can_specialize_on(value: ir.Value) -> bool:
    """Returns whether `value` is not a feed, or has few enough likely values to specialize on."""
    return not value.is_graph_input() or (
        nodes.get_element_count(value) == 1 and not nodes.is_float(value)
    )


def _can_move_to_host(value: ir.Value, *, is_shape_operand: bool) -> bool:
    if node := value.producer():
        is_small = not any(map(_is_large, node.outputs))
        operator = nodes.get_operator(node)
        return (
            is_small
            and is_rewritable(node)
            and operator.numpy
            and not (operator.speculative or operator.host_only)
        )
    # The feed becomes a static argument, so it must be small or be the shape operand itself.
    is_small = nodes.get_element_count(value) is not None and not _is_large(value)
    return value.is_initializer() or is_small or is_shape_operand


def _mark_stage_end(value: ir.Value, consumer: ir.Node) -> None:
    node = value.producer()
    if node is not None and is_rewritable(node):
        reason = (
            f"ends a stage: its result is read back to decide the shape of node {consumer.name!r}"
        )
        annotate(node, placement=Placement("device", reason))
