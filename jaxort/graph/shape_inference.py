"""Infers types and shapes from the graph's inputs, and expands composites in the same traversal."""

import functools
from typing import Any

import onnx
import onnx_ir as ir

from jaxort import errors
from jaxort.graph import expansion, nodes
from jaxort.graph.host_values import MAX_SMALL_TENSOR_SIZE
from jaxort.ops.registry import INTERNAL


def infer_types(graph: ir.Graph) -> None:
    """Overwrites the declared type and shape of each node output, since exporters leave stale
    shapes.
    """
    for node in graph:
        operator = nodes.get_operator(node)
        if operator.is_composite:
            expansion.expand_composite(node)
            continue
        for value in node.outputs:
            value.shape = None
        if subgraphs := list(nodes.get_subgraphs(node).values()):
            _infer_from_subgraphs(node, subgraphs)
        elif not operator.is_custom:
            _infer_node(node)


def _infer_node(node: ir.Node) -> None:
    inputs, schema = (
        nodes.get_inputs(node),
        _find_schema(node.op_type, nodes.get_opset(node), node.domain),
    )
    if schema and node.op_type != "Identity" and all(value.type for value in inputs):
        try:
            output_types = _run_onnx_inference(schema, node)
        except (onnx.checker.ValidationError, ValueError) as error:
            input_types = ", ".join(nodes.create_port(value).type_name for value in inputs)
            raise errors.InvalidGraph(
                f"{nodes.describe_node(node)}, on {input_types}, violates its schema: {error}"
            ) from None
        for value, type_proto in zip(node.outputs, output_types, strict=True):
            value.type = ir.serde.deserialize_type_proto_for_type(type_proto) or value.type
            value.shape = ir.serde.deserialize_type_proto_for_shape(type_proto)
    elif node.op_type == "Identity":
        node.outputs[0].type = inputs[0].type or node.outputs[0].type
        node.outputs[0].shape = inputs[0].shape
    elif not schema:
        if node.op_type == "GroupQueryAttention":  # A quantized cache keeps the type of the past.
            for present, past in zip(node.outputs[1:3], node.inputs[3:5], strict=False):
                present.type = present.type or (past.type if past else None)
        for value in node.outputs:
            value.type = value.type or inputs[0].type
    if node.outputs[0].shape is None and (rank := _infer_rank(node)) is not None:
        node.outputs[0].shape = ir.Shape([None] * rank)


@functools.cache
def _find_schema(op_type: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    """Returns the ONNX schema, or None. A deprecated operator gets its last schema before that."""
    if not onnx.defs.has(op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(op_type, opset, domain)
    return _find_schema(op_type, schema.since_version - 1, domain) if schema.deprecated else schema


def _run_onnx_inference(schema: onnx.defs.OpSchema, node: ir.Node) -> list[onnx.TypeProto]:
    """Returns the output types that ONNX infers for `node`.

    A shape mismatch is not an error here, because the node may be in a branch that never runs.
    """
    inputs = {f"x{i}": value for i, value in enumerate(node.inputs) if value is not None}
    proto = onnx.NodeProto(
        op_type=node.op_type,
        input=[f"x{i}" * (value is not None) for i, value in enumerate(node.inputs)],
        output=[f"y{i}" for i in range(len(node.outputs))],
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
    )
    while len(proto.input) > schema.min_input and not proto.input[-1]:
        del proto.input[-1]
    constant_inputs = {
        name: onnx.numpy_helper.from_array(nodes.read_initializer(value))
        for name, value in inputs.items()
        if value.const_value is not None and value.const_value.size <= MAX_SMALL_TENSOR_SIZE
    }
    for with_shapes in (True, False):
        types = {name: _to_type_proto(value, with_shapes) for name, value in inputs.items()}
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, constant_inputs
            )
        except onnx.shape_inference.InferenceError:
            inferred, constant_inputs = {}, {}
        else:
            break
    return [inferred.get(name, onnx.TypeProto()) for name in proto.output]


def _to_type_proto(value: ir.Value, with_shape: bool) -> onnx.TypeProto:
    assert value.type is not None
    ir.serde.serialize_type_into(proto := onnx.TypeProto(), value.type)
    if with_shape and value.shape is not None:
        ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def _infer_from_subgraphs(node: ir.Node, graphs: list[ir.Graph]) -> None:
    for graph in graphs:
        for outer, inner in zip(reversed(node.inputs), reversed(graph.inputs), strict=False):
            inner.type = inner.type or (outer.type if outer else None)
        infer_types(graph)
    if node.domain == INTERNAL:  # The composite that emitted the node has typed its outputs.
        return
    if node.op_type == "FlexAttention":
        node.outputs[0].type = nodes.get_inputs(node)[0].type
        return
    subgraph_outputs = (graph.outputs[-len(node.outputs) :] for graph in graphs)
    for value, *results in zip(node.outputs, *subgraph_outputs, strict=True):
        result_type = next((each.type for each in results if each.type), None)
        value.type = (
            ir.SequenceType(result_type)
            if result_type and node.op_type == "SequenceMap"
            else result_type
        ) or value.type
        shapes: list[Any] = [each.shape for each in results]
        if node.op_type == "If" and None not in shapes and len(shapes[0]) == len(shapes[1]):
            value.shape = ir.Shape([a if a == b else None for a, b in zip(*shapes, strict=True)])


def _infer_rank(node: ir.Node) -> int | None:
    """Returns the output's rank, or None. ONNX infers no shape at all where one size is unknown."""
    ranks: list[Any] = list(map(nodes.get_rank, nodes.get_inputs(node)))
    if nodes.get_operator(node).elementwise and node.op_type != "CastLike":
        return None if None in ranks else max(ranks)
    if node.op_type in ("Concat", "Conv", "ConvTranspose"):
        return next(filter(None, ranks[:2]), None)
    if node.op_type == "Reshape":
        return nodes.get_element_count(nodes.get_inputs(node)[1])
    if node.op_type == "Transpose":
        return len(node.attributes.get_ints("perm", ())) or None
    is_reduction = node.op_type.startswith("Reduce") and node.attributes.get_int("keepdims") != 0
    return ranks[0] if is_reduction or node.op_type in ("Pad", "Resize", "Slice", "Tile") else None
