"""Fuses a Pad into the padding of the Conv that reads it.

- The Pad must add zeros, by constant non-negative widths, to the spatial axes only.
- The Conv must not use `auto_pad`.
"""

import numpy as np
import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.passes import rewriting


def fuse_pads(graph: ir.Graph) -> None:
    for conv in rewriting.iter_nodes(graph, "Conv"):
        pad = rewriting.match_producer(conv.inputs[0], "Pad")
        if pad is None or conv.attributes.get_string("auto_pad", "NOTSET") != "NOTSET":
            continue
        widths, fill, axes = (rewriting.get_input(pad, i) for i in (1, 2, 3))
        pads, rank = nodes.get_constant(widths), nodes.get_rank(rewriting.get_weights(conv))
        is_supported = pad.attributes.get_string("mode", "constant") == "constant" and axes is None
        adds_zeros = fill is None or (rewriting.is_scalar(fill) and nodes.get_constant(fill) == 0)
        if (
            not (is_supported and adds_zeros)
            or pads is None
            or not rank
            or pads.shape != (2 * rank,)
        ):
            continue
        non_spatial, spatial = np.split(pads.reshape(2, rank), [2], axis=1)
        conv_pads = conv.attributes.get_ints("pads") or [0] * spatial.size
        if (
            not non_spatial.any()
            and len(conv_pads) == spatial.size
            and min(0, *conv_pads, *spatial.flat) == 0
        ):
            conv.attributes.add(ir.AttrInt64s("pads", (spatial.ravel() + conv_pads).tolist()))
            conv.replace_input_with(0, pad.inputs[0])
