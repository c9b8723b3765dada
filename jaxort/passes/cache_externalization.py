"""Takes a decoder's key-value cache out of its program, for a session on a CPU.

A host node, BindCaches, chooses the memory of every present before the program runs. Each
GroupQueryAttention becomes an ExternalCacheAttention, which gets its cache by address. The program
then has no cache among its arguments, and serves every length.

- The pasts are float32 inputs of the graph, which other nodes use only for their shape.
- The presents are outputs of the graph, which no node uses.
- The node has none of the optional features beyond a rotary embedding and a local window.
- The lengths are computed on the host if they depend only on a few nodes that NumPy can run.
"""

import collections
from collections.abc import Sequence

import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.graph.annotations import annotate, get_annotations
from jaxort.kernels.cache_descriptors import DESCRIPTOR_SIZE
from jaxort.ops.registry import INTERNAL
from jaxort.passes import rewriting

_FORWARDED_ATTRIBUTES = (
    *("kv_num_heads", "num_heads", "local_window_size", "rotary_interleaved", "scale"),
)
_MAX_HOST_DEPTH = 8
_HOST = placement.Placement("host", "decides the memory of a key-value cache")


def externalize_caches(graph: ir.Graph) -> None:
    groups: dict[tuple, list[ir.Node]] = collections.defaultdict(list)
    for node in rewriting.iter_nodes(graph, "GroupQueryAttention"):
        if _is_supported(node):
            groups[*node.inputs[5:7], node.attributes.get_int("kv_num_heads")].append(node)
    for group in groups.values():
        _rewrite_group(group)


def _is_supported(node: ir.Node) -> bool:
    defaults = nodes.get_operator(node).signature.parameters
    attributes = nodes.get_attributes(node)
    has_rotary = bool(attributes.pop("do_rotary", False))
    (_, key, value, *pasts), (y, *presents) = node.inputs[:5], node.outputs
    return (
        all(
            name in _FORWARDED_ATTRIBUTES or x == defaults[name].default
            for name, x in attributes.items()
        )
        and attributes["num_heads"] > 0 < attributes["kv_num_heads"]
        and attributes["num_heads"] % attributes["kv_num_heads"] == 0
        and len(list(filter(None, node.inputs[7:9]))) >= 2 * has_rotary
        and not any(node.inputs[9:])
        # A key that no node computes may be empty, which means that the cache is another layer's.
        and (
            key is value is None
            or bool(value and key and key.producer() and not nodes.is_static(key))
        )
        and all(x is not None and is_private_input(x) for x in pasts)
        and len(presents) == 2
        and all(y.graph and y.graph.outputs.count(x) == 1 and not x.uses() for x in presents)
        and bool(y.uses() or y.is_graph_output())
    )


def is_private_input(past: ir.Value) -> bool:
    """Whether `past` is a float32 input of the graph, whose elements only one node reads."""
    readers = [use for use in past.uses() if use.node.op_type not in placement.SHAPE_QUERY_OP_TYPES]
    return (
        past.is_graph_input()
        and not past.is_graph_output()
        and past.dtype == ir.DataType.FLOAT
        and len(readers) == 1
    )


def insert_host_node(
    before: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    outputs: int,
    **attributes: object,
) -> ir.Node:
    """Inserts an internal node that runs on the host in each call."""
    node = rewriting.insert_node(
        before, op_type, inputs, domain=INTERNAL, outputs=outputs, **attributes
    )
    annotate(node, placement=_HOST, runs_each_call=True)
    return node


def _rewrite_group(group: Sequence[ir.Node]) -> None:
    first, pasts = group[0], [x for node in group for x in node.inputs[3:5]]
    lengths = [_compute_on_host(x, first, _MAX_HOST_DEPTH) or x for x in first.inputs[5:7] if x]
    bind = insert_host_node(
        first,
        "BindCaches",
        [*lengths, *pasts],
        outputs=2 + len(pasts),
        kv_num_heads=first.attributes.get_int("kv_num_heads"),
    )
    (ends, descriptors, *presents), status = bind.outputs, None
    ends.name, descriptors.name = "seqlens_k", "the cache descriptors"
    descriptors.shape = ir.Shape([len(group), DESCRIPTOR_SIZE])
    # The declared name lets the batch size share a symbol with that of the other inputs.
    ends.shape = ir.Shape(pasts[0].shape[:1]) if pasts[0] and pasts[0].shape else None
    for layer, node in enumerate(group):
        tables = node.inputs[7:9] if node.attributes.get_int("do_rotary") else ()
        attributes = {
            k: x for k, x in nodes.get_attributes(node).items() if k in _FORWARDED_ATTRIBUTES
        }
        attention = rewriting.insert_node(
            node,
            "ExternalCacheAttention",
            [*node.inputs[:3], ends, descriptors, status, *tables],
            domain=INTERNAL,
            outputs=2,
            layer=layer,
            **attributes,
        )
        annotate(attention, reported_op_type=node.op_type)
        y, status = attention.outputs
        status.shape = ir.Shape([1])
        for old, new in zip(node.outputs, (y, *presents[2 * layer :][:2]), strict=True):
            rewriting.replace_value(old, new)


def _compute_on_host(value: ir.Value, before: ir.Node, max_depth: int) -> ir.Value | None:
    """Returns a copy of `value` that host nodes compute in each call, or None if they cannot."""
    if (node := value.producer()) is None:
        return value if value.is_graph_input() or nodes.is_static(value) else None
    operator, annotations = nodes.get_operator(node), get_annotations(node)
    if not (max_depth and operator.numpy) or annotations.is_pinned or len(node.inputs) > 2:
        return None
    inputs = [x and _compute_on_host(x, before, max_depth - 1) for x in node.inputs]
    if inputs.count(None) > node.inputs.count(None):
        return None
    copy = ir.Node(
        node.domain,
        node.op_type,
        inputs,
        node.attributes.values(),
        num_outputs=len(node.outputs),
        version=node.version,
        name=node.name,
    )
    before.prepend(copy)
    annotate(copy, placement=_HOST, runs_each_call=True)
    return copy.outputs[node.outputs.index(value)]
