"""Expands BatchNormalization into a Mul and an Add, which can be fused into an epilogue.

- The node must be in inference mode, with float32 inputs and per-channel parameters.
- Its input must have a known rank of at least 2.
- The factor and the shift depend only on weights, so weight preparation computes them.
"""

import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.ops.registry import INTERNAL
from jaxort.passes import rewriting


def expand_batch_norms(graph: ir.Graph) -> None:
    for node in rewriting.iter_nodes(graph, "BatchNormalization"):
        x, *parameters = inputs = nodes.get_inputs(node)
        rank = nodes.get_rank(x)
        is_supported = (
            all(v.dtype == ir.DataType.FLOAT for v in inputs) and nodes.get_rank(parameters[0]) == 1
        )
        is_training = len(node.outputs) > 1 or node.attributes.get_int("training_mode")
        if not is_supported or rank is None or rank < 2 or is_training:
            continue
        epsilon = node.attributes.get_float("epsilon", 1e-5)
        factor, shift = rewriting.insert_node(
            node,
            "BatchNormalizationTerms",
            parameters,
            domain=INTERNAL,
            outputs=2,
            epsilon=epsilon,
            trailing_axes=rank - 2,
        ).outputs
        factor.shape = shift.shape = ir.Shape([None, *[1] * (rank - 2)])
        scaled = rewriting.emit_op(node, "Mul", x, factor)
        scaled.shape = x.shape
        rewriting.replace_value(node.outputs[0], rewriting.emit_op(node, "Add", scaled, shift))
