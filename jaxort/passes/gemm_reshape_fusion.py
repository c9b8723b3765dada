"""Fuses a Gemm with the Reshape of its result, which would otherwise prevent epilogue fusion.

Exporters write a matmul of rank above 2 as a Gemm between two Reshapes. The second Reshape must be
the Gemm's only consumer.
"""

import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.graph.annotations import annotate
from jaxort.ops.registry import INTERNAL
from jaxort.passes import rewriting


def fuse_gemm_reshapes(graph: ir.Graph) -> None:
    for gemm in rewriting.iter_nodes(graph, "Gemm"):
        if reshape := rewriting.match_only_consumer(gemm.outputs[0], "Reshape"):
            inputs = [*gemm.inputs[:2], rewriting.get_input(gemm, 2), reshape.inputs[1]]
            attributes = {**nodes.get_attributes(gemm), **nodes.get_attributes(reshape)}
            fused = rewriting.insert_node(
                reshape, "ReshapedGemm", inputs, domain=INTERNAL, **attributes
            )
            fused.name = gemm.name
            annotate(fused, reported_op_type=gemm.op_type)
            rewriting.replace_value(reshape.outputs[0], fused.outputs[0])
