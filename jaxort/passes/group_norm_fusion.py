"""Fuses Reshape, InstanceNormalization and Reshape into GroupNormalization.

- The first Reshape must have the constant target [batch, groups, remaining elements].
- The second must be the normalization's only consumer, and must restore the input's shape.
"""

import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.passes import rewriting


def fuse_group_norms(graph: ir.Graph) -> None:
    for node in rewriting.iter_nodes(graph, "InstanceNormalization"):
        input_reshape = rewriting.match_producer(node.inputs[0], "Reshape")
        output_reshape = rewriting.match_only_consumer(node.outputs[0], "Reshape")
        if (
            not input_reshape
            or not output_reshape
            or not (group_count := _get_group_count(input_reshape))
        ):
            continue
        x = nodes.get_inputs(input_reshape)[0]
        if _is_shape_of(x, nodes.get_inputs(output_reshape)[1]):
            attributes = {"num_groups": group_count, **nodes.get_attributes(node)}
            norm = rewriting.insert_node(
                output_reshape, "GroupNormalization", [x, *node.inputs[1:]], **attributes
            )
            norm.name, norm.outputs[0].shape = node.name, x.shape
            rewriting.replace_value(output_reshape.outputs[0], norm.outputs[0])


def _get_group_count(reshape: ir.Node) -> int | None:
    """Returns `groups` if `reshape` produces [batch, groups, remaining elements], or None."""
    x, shape = nodes.get_inputs(reshape)
    if (sizes := nodes.get_constant(shape)) is None or sizes.shape != (3,) or sizes[1] < 1:
        return None
    copies_batch_size = sizes[0] == 0 and not reshape.attributes.get_int("allowzero")
    return int(sizes[1]) if copies_batch_size or (x.shape and x.shape[0] == sizes[0]) else None


def _is_shape_of(x: ir.Value, shape: ir.Value) -> bool:
    if (node := shape.producer()) and (node.domain, node.op_type) == ("", "Shape"):
        covers_all_axes = not node.attributes.get_int("start") and "end" not in node.attributes
        return node.inputs[0] is x and covers_all_axes
    sizes = nodes.get_constant(shape)
    return sizes is not None and x.shape is not None and sizes.tolist() == list(x.shape)
