"""Propagates the channels-last layout from one convolution to the next.

- A convolution reads its input channels-last, and a Transpose restores its result's layout.
- Pools, elementwise nodes and other rank-preserving nodes, such as Concat, Split and Resize, are
  converted too if they read such a result. The Transposes between them become dead code.
"""

import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.passes import rewriting

_MULTI_OUTPUT_OP_TYPES = (
    "Split",
    "DynamicQuantizeLinear",
)  # The multi-output operators that can be converted.


def convert_to_channels_last(graph: ir.Graph) -> None:
    converted: dict[ir.Value, ir.Value] = {}  # Maps a value to its channels-last equivalent.
    for node in list(graph):
        rank = _get_image_rank(node, converted)
        if rank is None or rank < 3:
            continue
        if supports_layout := nodes.get_operator(node).has_keyword("channels_last"):
            node.attributes.add(ir.AttrInt64("channels_last", 1))
        if node.op_type == "Concat":
            axis = node.attributes["axis"].as_int() % rank
            node.attributes.add(
                ir.AttrInt64("axis", _get_channels_last_permutation(rank).index(axis))
            )
        for index, value in enumerate(node.inputs):
            if value is not None and (
                index == 0 if supports_layout else not rewriting.is_scalar(value)
            ):
                node.replace_input_with(
                    index, _get_channels_last_value(node, value, rank, converted)
                )

        for result in node.outputs[: None if node.op_type == "Split" else 1]:
            converted[_restore_channels_first(node, result, rank)] = result


def _restore_channels_first(node: ir.Node, result: ir.Value, rank: int) -> ir.Value:
    """Transposes `result` back to channels-first for its consumers, and returns the new value."""
    perm = _get_channels_first_permutation(rank)
    node.append(restore := ir.node("Transpose", [None], {"perm": perm}, name=node.name))
    rewriting.replace_value(result, restore.outputs[0])
    restore.replace_input_with(0, result)
    result.shape = restore.outputs[0].shape = ir.Shape([None] * rank)
    return restore.outputs[0]


def _get_channels_first_permutation(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _get_channels_last_permutation(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _get_image_rank(node: ir.Node, converted: dict[ir.Value, ir.Value]) -> int | None:
    """Returns the rank of the node's images if it should be converted, or None."""
    if not placement.is_rewritable(node) or (
        len(node.outputs) > 1 and node.op_type not in _MULTI_OUTPUT_OP_TYPES
    ):
        return None
    if not node.attributes.get_int("keepdims", 1):
        return None
    if nodes.get_operator(node).contraction == "convolution":
        return nodes.get_rank(rewriting.get_weights(node))
    inputs = nodes.get_inputs(node)
    if node.op_type == "Resize" and _is_transposed_from_channels_last(inputs[0]):
        return nodes.get_rank(inputs[0])
    rank = next((nodes.get_rank(value) for value in inputs if value in converted), None)
    can_convert = (
        nodes.get_operator(node).has_keyword("channels_last")
        or node.op_type in ("Concat", "DynamicQuantizeLinear")
        or rewriting.is_elementwise(node)
    )
    if rank is None or not can_convert:
        return None
    return rank if all(nodes.get_rank(value) in range(rank + 1) for value in inputs) else None


def _is_transposed_from_channels_last(image: ir.Value) -> bool:
    """Returns whether `image` is a transposed channels-last value, such as a transformer's tokens.

    The Transpose that converts it then cancels the model's Transpose.
    """
    reshape = rewriting.match_producer(image, "Reshape")
    transpose = rewriting.match_producer(reshape.inputs[0] if reshape else image, "Transpose")
    perm = list(transpose.attributes.get_ints("perm", ())) if transpose else []
    return perm == _get_channels_first_permutation(len(perm))


def _get_channels_last_value(
    consumer: ir.Node, value: ir.Value, rank: int, converted: dict[ir.Value, ir.Value]
) -> ir.Value:
    if value in converted and nodes.get_rank(value) == rank:
        return converted[value]
    value_rank = nodes.get_rank(value)
    if rewriting.is_elementwise(consumer) and value_rank is not None:
        value = rewriting.emit_unsqueeze(consumer, value, range(rank - value_rank))
    return rewriting.emit_op(
        consumer, "Transpose", value, perm=_get_channels_last_permutation(rank)
    )
