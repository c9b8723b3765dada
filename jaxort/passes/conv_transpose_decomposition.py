"""Decomposes ConvTranspose into ordinary convolutions, with an output for each phase of the stride.

- The weights must have a static, non-empty shape that agrees with `kernel_shape`.
- PhaseWeights rearranges them during weight preparation, and PhasedConv runs the convolutions.
"""

import onnx_ir as ir

from jaxort import errors
from jaxort.graph import nodes
from jaxort.ops.registry import INTERNAL
from jaxort.ops.standard.transposed_convolution import count_convolutions
from jaxort.passes import rewriting


def decompose_transposed_convolutions(graph: ir.Graph) -> None:
    for node in rewriting.iter_nodes(graph, "ConvTranspose"):
        x, w, *_ = nodes.get_inputs(node)
        if w.shape is None or not nodes.get_element_count(w):
            continue
        kernel_shape = tuple(w.shape.numpy()[2:])
        attributes = {"kernel_shape": kernel_shape} | nodes.get_attributes(node)
        if not kernel_shape or attributes["kernel_shape"] != kernel_shape:
            continue
        with errors.wrap_errors(errors.InvalidGraph, f"{nodes.describe_node(node)} is malformed"):
            convolution_count = count_convolutions(attributes)  # type: ignore[arg-type]
        first, *rest = weights = [
            rewriting.emit_op(node, "PhaseWeights", w, domain=INTERNAL, index=index, **attributes)
            for index in range(convolution_count)
        ]
        for phase_weights in weights:
            phase_weights.type, phase_weights.shape = w.type, ir.Shape([None] * len(w.shape))
        inputs = x, first, rewriting.get_input(node, 2), *rest
        result = rewriting.emit_op(node, "PhasedConv", *inputs, domain=INTERNAL, **attributes)
        rewriting.replace_value(node.outputs[0], result)
