"""Closure conversion of subgraphs, after which placement and the passes treat each like any graph.

- An outer value that a subgraph reads becomes an input of the subgraph and of its node.
- An outer initializer is shared instead, so that each subgraph can fold and pack it.
"""

import numpy as np
import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.graph.annotations import annotate, get_annotations


def hoist_initializers(graph: ir.Graph) -> None:
    """Moves the initializers of all subgraphs to `graph`, and clears their declared shapes."""
    subgraphs = list(graph.subgraphs())
    names = {value.name for node in graph.all_nodes() for value in node.outputs}
    names.update(graph.initializers, (v.name for g in (graph, *subgraphs) for v in g.inputs))
    for subgraph in subgraphs:
        annotate(
            subgraph,
            declared_inputs=tuple(map(nodes.create_port, subgraph.inputs)),
            declared_outputs=tuple(map(nodes.create_port, subgraph.outputs)),
        )
        for position, value in enumerate(subgraph.outputs):
            if value.producer() is None:
                subgraph.append(copy := ir.node("Identity", [value]))
                subgraph.outputs[position] = copy.outputs[0]
                copy.outputs[0].name = _make_unique_name(f"{value.name} (output)", names)
        for value in (*subgraph.inputs, *(value for node in subgraph for value in node.outputs)):
            value.shape = None
        for name in list(subgraph.initializers):
            value = subgraph.initializers.pop(name)
            assert value.const_value is not None
            value.name = _make_unique_name(name, names)
            graph.initializers.add(nodes.set_constant(value, value.const_value))


def _make_unique_name(name: str, names: set[str | None]) -> str:
    while name in names:
        name += "'" if name.count("'") < 8 else str(len(names))  # Bounds the search.
    names.add(name)
    return name


def convert_closures(graph: ir.Graph) -> None:
    """Converts the captured values of the direct subgraphs of `graph` into inputs."""
    for node in graph:
        subgraphs = list(nodes.get_subgraphs(node).values())
        if not subgraphs:
            continue
        if node.op_type == "Loop":
            node.resize_inputs(max(len(node.inputs), 2))
            _fold_loop_condition(subgraphs[0])
        outer_values = {subgraph: _find_outer_values(subgraph) for subgraph in subgraphs}
        used_values = dict.fromkeys(value for values in outer_values.values() for value in values)
        captured = [value for value in used_values if value.const_value is None]
        for subgraph, values in outer_values.items():
            annotate(subgraph, capture_count=len(captured))
            clones = {value: _copy_value(value) for value in (*captured, *values)}
            subgraph.inputs.extend(clones[value] for value in captured)
            for clone in clones.values():
                if clone.const_value is not None:
                    subgraph.initializers.add(clone)
            for consumer in subgraph.all_nodes():
                for position, value in enumerate(consumer.inputs):
                    consumer.replace_input_with(position, clones.get(value, value))  # type: ignore[arg-type]
        first_capture = len(node.inputs)
        node.resize_inputs(first_capture + len(captured))
        for position, value in enumerate(captured, first_capture):
            node.replace_input_with(position, value)


def propagate_placement(node: ir.Node, subgraph: ir.Graph) -> None:
    """Propagates types, and which captured values are static, from `node` to `subgraph`."""
    pairs = list(zip(reversed(node.inputs), reversed(subgraph.inputs), strict=False))
    for outer, inner_value in pairs[: get_annotations(subgraph).capture_count]:
        annotate(inner_value, is_static=outer is not None and nodes.is_static(outer))
    for outer, inner_value in pairs:
        if outer is not None and inner_value.type is None:
            inner_value.type = outer.type


def _find_outer_values(graph: ir.Graph) -> list[ir.Value]:
    scopes = {graph, *graph.subgraphs()}
    used_values = (value for node in graph.all_nodes() for value in nodes.get_inputs(node))
    return [value for value in dict.fromkeys(used_values) if value.graph not in scopes]


def _copy_value(value: ir.Value) -> ir.Value:
    clone = ir.Value(name=value.name, type=value.type, shape=value.shape)
    clone.const_value = value.const_value
    annotate(clone, is_lifted=get_annotations(value).is_lifted)
    return clone


def _fold_loop_condition(body: ir.Graph) -> None:
    """Replaces a Loop body's condition input with true, since the body runs only while it holds."""
    counter, condition = body.inputs[:2]
    shapes = [(1,) * len(port.shape or ()) for port in get_annotations(body).declared_inputs[:2]]
    counter.type, counter.shape = ir.TensorType(ir.DataType.INT64), ir.Shape(shapes[0])
    true = nodes.set_constant(ir.Value(name=condition.name), ir.tensor(np.ones(shapes[1], bool)))
    condition.replace_all_uses_with(true)
    del body.inputs[1]
    body.initializers.add(true)
    result = body.outputs[0]
    while (node := result.producer()) and node.op_type == "Identity":
        result = nodes.get_inputs(node)[0]
    always_continues = result.const_value is not None and bool(nodes.read_initializer(result).all())
    annotate(body, counter_shape=shapes[0], always_continues=always_continues)
