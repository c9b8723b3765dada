"""Fuses an Expand into the indices of the ScatterElements that reads it.

torch exports `x[rows] = updates` as these two nodes, with an index for every element.

- The Expand must run on the device.
"""

import onnx_ir as ir

from jaxort.graph import nodes, placement
from jaxort.ops.registry import INTERNAL
from jaxort.passes import rewriting


def fuse_scatter_indices(graph: ir.Graph) -> None:
    for scatter in rewriting.iter_nodes(graph, "ScatterElements"):
        data, indices, updates = nodes.get_inputs(scatter)
        expand = rewriting.match_producer(indices, "Expand")
        if expand is None or placement.is_on_host(expand):
            continue
        result = rewriting.emit_op(
            scatter,
            "ScatterExpanded",
            data,
            *expand.inputs,
            updates,
            domain=INTERNAL,
            **nodes.get_attributes(scatter),
        )
        rewriting.replace_value(scatter.outputs[0], result)
