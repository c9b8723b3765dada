"""Load-time validation, which rejects a model that cannot run and reports the cause."""

import collections
from typing import Any

import onnx
import onnx_ir as ir

from jaxort import errors
from jaxort.graph import nodes
from jaxort.graph.annotations import annotate
from jaxort.ops import registry
from jaxort.ops.common import OptionalArray, OptionalValue


def validate_structure(graph: ir.Graph) -> None:
    """Validates the opset, the input types and the data flow, and sorts nodes topologically."""
    max_opset = onnx.defs.onnx_opset_version()
    if graph.opset_imports.get("", 0) > max_opset:
        raise errors.NotImplemented(
            f"The model needs opset {graph.opset_imports['']}; the newest supported is {max_opset}."
        )
    for value in graph.inputs:
        if value.type is None:
            raise errors.InvalidGraph(f"The input {value.name!r} has no type.")
    consumers = [(nodes.describe_node(node), nodes.get_inputs(node)) for node in graph.all_nodes()]
    consumers += [(f"The subgraph {each.name!r}", list(each.outputs)) for each in graph.subgraphs()]
    for description, values in [*consumers, ("The list of outputs", list(graph.outputs))]:
        for value in values:
            if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise errors.InvalidGraph(
                    f"{description} reads {value.name!r}, which nothing produces."
                )
    try:
        graph.sort()
    except ValueError:
        raise errors.InvalidGraph("The graph has a cycle.") from None


def find_missing_operators(graph: ir.Graph) -> dict[str, list[str | None]]:
    """Returns the names of the nodes that use each unsupported operator."""
    missing = collections.defaultdict(list)
    for node in graph.all_nodes():
        if node.domain not in graph.opset_imports:
            raise errors.InvalidGraph(
                f"{nodes.describe_node(node)} is in the domain {node.domain!r}, "
                "which the model does not import."
            )
        is_known = nodes.find_operator(node) or (node.domain, node.op_type) == ("", "Constant")
        if node.domain == registry.INTERNAL or not is_known:
            name = f"{node.domain or 'ai.onnx'}.{node.op_type} (opset {nodes.get_opset(node)})"
            missing[name].append(node.name)
    return missing


def validate_operators(graph: ir.Graph) -> None:
    """Validates every node against its operator, and qualifies a custom operator's `op_type`."""
    if missing := find_missing_operators(graph):
        lines = [
            f"  {name}, in node {node_names[0]!r}"
            + (f" and {len(node_names) - 1} more" if node_names[1:] else "")
            for name, node_names in missing.items()
        ]
        heading = "Expected operators that docs/operators.md lists, but the model also uses:"
        hint = "jaxort.register_op adds an operator."
        raise errors.NotImplemented("\n".join([heading, *lines, hint]))
    for node in graph.all_nodes():
        _validate_signature(node, operator := nodes.get_operator(node))
        _validate_schema(node)
        _validate_subgraphs(node)
        if operator.is_custom:  # Passes match on `op_type` and ignore the domain.
            annotate(node, custom_operator=operator)
            node.op_type = f"{node.domain}.{node.op_type}"


def _validate_subgraphs(node: ir.Node) -> None:
    input_count, output_count = len(node.inputs), len(node.outputs)
    if node.op_type == "Scan":
        input_count -= nodes.get_opset(node) < 9
    expected_counts = {
        "FlexAttention": (1, 1),
        "If": (0, output_count),
        "Loop": (max(input_count, 2), output_count + 1),
        "Scan": (input_count, output_count),
        "SequenceMap": (input_count, output_count),
    }
    operator = nodes.get_operator(node)
    for name, graph in nodes.get_subgraphs(node).items():
        if operator.is_composite and name in operator.subgraph_names:
            continue  # The composite validates it.
        if node.op_type not in expected_counts or operator.is_custom:
            raise errors.InvalidGraph(f"{nodes.describe_node(node)}: its {name} cannot be a graph.")
        if (actual := (len(graph.inputs), len(graph.outputs))) != expected_counts[node.op_type]:
            raise errors.InvalidGraph(
                f"{nodes.describe_node(node)}: its {name} must have "
                f"{expected_counts[node.op_type]} inputs and outputs, but has {actual}."
            )


def _validate_signature(node: ir.Node, operator: registry.Operator) -> None:
    reserved_arguments = dict.fromkeys(operator.reserved_keywords)
    try:
        if reserved := operator.reserved_keywords.intersection(node.attributes):
            raise TypeError(f"got an unexpected keyword argument {min(reserved)!r}")
        bound = operator.signature.bind(*node.inputs, **node.attributes, **reserved_arguments)
        for name, value in bound.arguments.items():
            parameter = operator.signature.parameters[name]
            is_required = parameter.default is parameter.empty and parameter.annotation not in (
                OptionalArray,
                OptionalValue,
            )
            has_omitted_variadic = (
                isinstance(value, tuple) and None in value and not operator.is_composite
            )
            is_omitted = value is None or has_omitted_variadic
            if is_required and is_omitted and name not in reserved_arguments:
                raise TypeError(f"missing a required argument: {name!r}")
    except TypeError as error:
        names = [name for name in operator.signature.parameters if name not in reserved_arguments]
        raise errors.InvalidGraph(
            f"{nodes.describe_node(node)}: {error}. It takes {', '.join(names)}; it has "
            f"{len(node.inputs)} inputs and the attributes {list(node.attributes)}."
        ) from None


def _validate_schema(node: ir.Node) -> None:
    """Validates what a signature does not express: the attribute types and the output count."""
    if not node.outputs:
        raise errors.InvalidGraph(f"{nodes.describe_node(node)} has no output.")
    if not onnx.defs.has(node.op_type, nodes.get_opset(node), node.domain):
        return
    schema = onnx.defs.get_schema(node.op_type, nodes.get_opset(node), node.domain)
    if len(node.outputs) > schema.max_output:
        raise errors.InvalidGraph(
            f"{nodes.describe_node(node)} can have {schema.max_output} outputs, "
            f"not {len(node.outputs)}."
        )
    for name, attribute in node.attributes.items():
        declared: Any = schema.attributes.get(name)  # onnx's stubs omit the enum's members.
        if declared and attribute.type != declared.type.value:
            raise errors.InvalidGraph(
                f"{nodes.describe_node(node)}: the attribute {name!r} must be "
                f"{declared.type.name}, but is {attribute.type.name}."
            )
