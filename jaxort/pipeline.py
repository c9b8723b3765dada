"""The pipeline from a loaded model to an execution plan, which all interfaces share."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import jax
import numpy as np
import onnx_ir as ir

from jaxort import errors, jax_internals, pallas_cpu, passes
from jaxort.graph import nodes, placement, shape_inference, validation
from jaxort.graph.interface import Port
from jaxort.lowering.partitioner import make_plan
from jaxort.lowering.plan import Plan
from jaxort.lowering.step_builder import build_step
from jaxort.lowering.weight_transforms import WeightTransform
from jaxort.ops.context import LoweringContext
from jaxort.options import Options, check_names
from jaxort.passes import closure_conversion, constant_lifting, dead_code_elimination, inlining


@dataclasses.dataclass(frozen=True)
class LoweredModel:
    """A model's interface, placement report, execution plan and weight transforms."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    overridable_initializers: tuple[Port, ...]  # Initializers that a feed may replace.
    placement: Mapping[str, placement.Placement]
    parameters: Mapping[str, ir.TensorProtocol]
    trainable_names: tuple[str, ...]  # The parameters that are not only read as buffers.
    is_quantized: bool
    plan: Plan
    weight_transforms: list[WeightTransform]


@errors.wrap_errors(errors.InvalidGraph, "The model is malformed")
def copy_model(model: ir.Model) -> ir.Model:
    """Returns a copy for `lower_model` to consume. It shares its tensors with `model`."""
    validation.validate_structure(model.graph)
    for function in model.functions.values():
        function.sort()
    return model.clone()


@errors.wrap_errors(errors.InvalidGraph, "The model is malformed")
def lower_model(
    model: ir.Model,
    options: Options,
    platform: str,
    *,
    optimize: bool = True,
    use_external_caches: bool = False,
    overridden: Collection[str] = (),
    outputs: Sequence[str] | None = None,
) -> LoweredModel:
    """Validates, places, optimizes and lowers `model`, which is modified and cannot be used again.

    The initializers named in `overridden` become inputs. `outputs`, if given, names the values that
    replace the graph's outputs. With `use_external_caches`, the plan cannot be traced.
    """
    graph, pins = model.graph, options.placement or {}
    inlining.inline_functions(model)
    validation.validate_structure(graph)
    if outputs is not None:
        _select_outputs(graph, outputs)
    reported_nodes = list(graph.all_nodes())
    check_names("placement", "node", pins, {node.name or "" for node in reported_nodes})
    overridable = _resolve_overridable_initializers(model, overridden)
    declared_outputs = [nodes.create_port(value) for value in graph.outputs]
    for each in (graph, *graph.subgraphs()):
        constant_lifting.lift_constants(each, pins)
    validation.validate_operators(graph)
    closure_conversion.hoist_initializers(graph)
    shape_inference.infer_types(graph)
    output_ports = tuple(
        port.merge_inferred(nodes.create_port(value))
        for port, value in zip(declared_outputs, graph.outputs, strict=True)
    )

    reported_nodes += graph.all_nodes()  # A composite reports the placement of its last node.
    graphs = _assign_placements(graph, pins)
    placement_report = {
        node.name or "": placed
        for node in reported_nodes
        if (placed := placement.get_placement(node))
    }
    weights = [v for each in graphs for v in each.initializers.values() if nodes.is_parameter(v)]
    parameters = {v.name or "": v.const_value for v in weights if v.const_value is not None}
    trainable_names = tuple(dict.fromkeys(v.name or "" for v in weights if not _is_buffer(v)))
    quantizes = any(node.op_type.endswith("QuantizeLinear") for node in graph.all_nodes())
    if optimize:
        layout = _choose_weight_layout(platform, options)
        use_channels_last = platform != "tpu" or layout is not None
        for each in graphs:
            passes.run_passes(
                each,
                _evaluate_node,
                use_channels_last=use_channels_last,
                weight_layout=layout,
                use_external_caches=use_external_caches and each is graph and layout == "panels",
            )
    inputs = tuple(map(nodes.create_port, graph.inputs))
    return LoweredModel(
        inputs,
        output_ports,
        overridable,
        placement_report,
        parameters,
        trainable_names,
        quantizes,
        *make_plan(graph),
    )


def _is_buffer(value: ir.Value) -> bool:
    """Returns whether only inputs that their operators declare as `buffers` read `value`."""
    is_buffer_use = (i in nodes.get_operator(node).buffer_indices for node, i in value.uses())
    return not value.is_graph_output() and all(is_buffer_use)


def _evaluate_node(node: ir.Node, inputs: Sequence[np.ndarray | None]) -> Sequence[np.ndarray]:
    with jax.default_device(jax_internals.get_synchronous_cpu_device()):
        return build_step(node, id).run(inputs, LoweringContext())


def _select_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    values = {
        v.name or "": v for v in (*graph.inputs, *(v for node in graph for v in node.outputs))
    }
    if isinstance(names, str) or not names:
        raise errors.InvalidArgument(f"outputs must be a list of names, but is {names!r}.")
    check_names("outputs", "value", names, values)
    graph.outputs[:] = [values[name] for name in names]


def _assign_placements(
    graph: ir.Graph, pins: Mapping[str, Literal["host", "device"]]
) -> list[ir.Graph]:
    """Closes and places `graph` and its subgraphs recursively, and returns all of them."""
    closure_conversion.convert_closures(graph)
    placement.assign_placements(graph, pins)
    dead_code_elimination.eliminate_dead_code(graph)
    graphs = [graph]
    for node in graph:
        for subgraph in nodes.get_subgraphs(node).values():
            closure_conversion.propagate_placement(node, subgraph)
            shape_inference.infer_types(subgraph)
            graphs += _assign_placements(subgraph, pins)
    return graphs


def _choose_weight_layout(platform: str, options: Options) -> str | None:
    if platform == "cpu":
        return "panels" if options.kernels != "xla" and pallas_cpu.get_host_target() else None
    # On a TPU, XLA chooses the layouts for everything except Pallas kernels.
    return "rows" if platform != "tpu" or options.kernels == "pallas" else None


def _resolve_overridable_initializers(
    model: ir.Model, overridden: Collection[str]
) -> tuple[Port, ...]:
    """Makes each value that is both an input and an initializer only one of the two.

    Returns the ports of the initializers that a feed may override.
    """
    graph = model.graph
    initialized_inputs = [value for value in graph.inputs if value.is_initializer()]
    # Before IR version 4, every initializer had to be listed as an input.
    ports = tuple(map(nodes.create_port, initialized_inputs)) if model.ir_version >= 4 else ()
    for value in initialized_inputs:
        if value.name in overridden:
            del graph.initializers[value.name or ""]
            value.const_value = None
        else:
            graph.inputs.remove(value)
    for value in graph.initializers.values():
        assert value.const_value is not None
        nodes.set_constant(value, value.const_value)
    return ports
