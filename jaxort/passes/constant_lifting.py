"""Lifts Constant nodes into initializers.

- The new initializers are annotated so that they are never parameters.
- A pinned Constant becomes an Identity of its initializer, and is placed like any other node.
"""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from jaxort import errors
from jaxort.graph import nodes, placement
from jaxort.graph.annotations import annotate

_DTYPES_BY_ATTRIBUTE = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


def lift_constants(graph: ir.Graph, pinned_names: Container[str]) -> None:
    for node in list(graph):
        if (node.domain, node.op_type) != ("", "Constant"):
            continue
        if len(node.attributes) != 1 or len(node.outputs) != 1:
            raise errors.InvalidGraph(
                f"{nodes.describe_node(node)} must have one attribute and one output."
            )
        (attribute,), (output,) = node.attributes.values(), node.outputs
        value = nodes.add_constant(graph, f"{output.name} (constant)", _to_tensor(attribute))
        if node.name in pinned_names:
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, value)
        else:
            output.replace_all_uses_with(value, replace_graph_outputs=True)
            graph.remove(node, safe=True)
            annotate(node, placement=placement.Placement("host", "a constant, read at load"))


def _to_tensor(attribute: ir.Attr) -> ir.TensorProtocol:
    if attribute.name in _DTYPES_BY_ATTRIBUTE:
        return nodes.to_tensor(np.array(attribute.value, _DTYPES_BY_ATTRIBUTE[attribute.name]))
    if attribute.type != ir.AttributeType.TENSOR:
        raise errors.InvalidGraph(f"A Constant has the unknown attribute {attribute.name!r}.")
    return attribute.value
