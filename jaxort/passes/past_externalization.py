"""Takes a cache that grows by concatenation out of its program, for a session on a CPU.

The program reads each past by address, and returns only the new rows. A host node, AppendRows, then
makes the presents, in place if it can. No cache is padded or cropped.

- A past is a float32 input of the graph, [batch, heads, length, head size], with a named length and
  a static head size. One node reads it, and others use only its shape.
- That node is a Concat on axis 2, or an attention operator that appends to its past. The present
  is an output of the graph.
- Caches whose pasts are declared alike share their host nodes. For a single cache,
  those would take longer than the copies that they save.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from jaxort.kernels.cache_descriptors import PAST_DESCRIPTOR_SIZE
from jaxort.ops.registry import INTERNAL, MICROSOFT
from jaxort.passes import rewriting
from jaxort.passes.cache_externalization import insert_host_node, is_private_input

# The input index of each past, and the output index of its present.
_ATTENTION_CACHES = {
    ("", "Attention"): ((4, 1), (5, 2)),
    (MICROSOFT, "MultiHeadAttention"): ((6, 1), (7, 2)),
}
_SHARED_BUFFER_LENGTH_INDEX = 8  # MultiHeadAttention's past_sequence_length.


class _Cache(NamedTuple):
    node: ir.Node
    past: ir.Value
    present: ir.Value


def externalize_pasts(graph: ir.Graph) -> None:
    groups: dict[Hashable, list[_Cache]] = collections.defaultdict(list)
    for cache in _find_caches(graph):
        sizes = cache.past.shape or ()
        if all(isinstance(n, int) or n.value for n in sizes):
            groups[tuple(map(str, sizes))].append(cache)
    for group in groups.values():
        if len(group) > 1:
            _rewrite_group(graph, group)


def _find_caches(graph: ir.Graph) -> Iterator[_Cache]:
    for node in rewriting.iter_nodes(graph, "Concat", "Attention", "MultiHeadAttention"):
        indices: Sequence[tuple[int, int]] = _ATTENTION_CACHES.get((node.domain, node.op_type), ())
        if node.op_type == "Concat" and len(node.inputs) == 2:
            indices = [(0, 0)] * (node.attributes.get_int("axis") in (2, -2))
        if any(node.inputs[_SHARED_BUFFER_LENGTH_INDEX:]):
            continue
        for input_index, output_index in indices:
            past = rewriting.get_input(node, input_index)
            for present in node.outputs[output_index : output_index + 1]:
                if past and _is_growing_input(past) and graph.outputs.count(present) == 1:
                    yield _Cache(node, past, present)


def _is_growing_input(past: ir.Value) -> bool:
    if past.shape is None or len(past.shape) != 4 or not is_private_input(past):
        return False
    _, _, length, head_size = past.shape
    return not isinstance(length, int) and bool(length.value) and isinstance(head_size, int)


def _rewrite_group(graph: ir.Graph, group: Sequence[_Cache]) -> None:
    first, pasts = graph[0], [cache.past for cache in group]
    *leading_sizes, head_size = list(pasts[0].shape or ())
    bind = insert_host_node(first, "BindPasts", pasts, outputs=2)
    bind.name = group[0].node.name
    descriptors, proxy = bind.outputs
    descriptors.name, descriptors.shape = (
        "the descriptors",
        ir.Shape([len(group), PAST_DESCRIPTOR_SIZE]),
    )
    proxy.name, proxy.shape = pasts[0].name, ir.Shape([*leading_sizes, 0])
    placeholder = rewriting.emit_op(
        first, "PastPlaceholder", proxy, domain=INTERNAL, head_size=head_size
    )
    positions, new_rows = [graph.outputs.index(cache.present) for cache in group], []
    graph.append(end := ir.node("Identity", [placeholder], name=group[-1].node.name))
    for index, (node, past, present) in enumerate(group):
        new = node.inputs[1] if node.op_type == "Concat" else None
        loaded = rewriting.emit_op(
            node, "ConcatPast", descriptors, placeholder, new, domain=INTERNAL, index=index
        )
        for consumer, input_index in list(past.uses()):
            if consumer is not bind:
                consumer.replace_input_with(
                    input_index, loaded if consumer is node and not new else placeholder
                )
        if new:
            rewriting.replace_value(present, loaded)
        else:
            loaded.type, loaded.shape = past.type, past.shape
        new_rows.append(
            new or rewriting.emit_op(end, "NewRows", present, placeholder, domain=INTERNAL)
        )
    rows = rewriting.emit_op(end, "Concat", *new_rows, axis=1)
    append = insert_host_node(end, "AppendRows", [rows, *pasts], outputs=len(group))
    for position, present in zip(positions, append.outputs, strict=True):
        graph.outputs[position] = present
