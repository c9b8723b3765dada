"""Partitions a placed graph into weight transforms and stages."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from jaxort.graph import invariance, nodes, placement
from jaxort.graph.annotations import get_annotations
from jaxort.graph.host_values import SHAPE_QUERY_OP_TYPES
from jaxort.lowering import weight_transforms
from jaxort.lowering.plan import Plan, Stage, StageInput, Subgraph
from jaxort.lowering.step_builder import build_step
from jaxort.lowering.steps import RNG_STATE_SLOT, Slot, Step
from jaxort.lowering.weight_transforms import WeightTransform
from jaxort.ops.standard.control_flow import Body

# XLA's compile time is superlinear in a program's length, and a deep fusion overflows its stack.
_MAX_UNSPLIT_STEPS = 3000  # The most steps in a graph that is not split.
_MAX_PARTITION_STEPS = 1000
_MAX_FUSION_DEPTH = 512
_CONTRACTION_OP_TYPES = {
    *("Attention", "BlockProduct", "Conv", "ConvInteger", "Gemm", "MatMul", "MatMulInteger"),
    *("PhasedConv", "QGemm", "QLinearConv", "QLinearMatMul"),
}
_DATA_MOVEMENT_OP_TYPES = {
    *("Concat", "Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose"),
    "Unsqueeze",
}


def make_plan(graph: ir.Graph) -> tuple[Plan, list[WeightTransform]]:
    planner = _Partitioner()
    return planner.build_plan(graph), list(planner.transforms.values())


class _Partitioner:
    """Plans a graph and its subgraphs, which share their weights and so their slot numbers."""

    def __init__(self) -> None:
        self.slots: dict[ir.Value, Slot] = collections.defaultdict(itertools.count().__next__)
        self.transforms: dict[Hashable, WeightTransform] = {}
        self.steps: dict[ir.Node, Step] = {}

    def build_plan(self, graph: ir.Graph) -> Plan:
        get_slot, invariant_nodes = self.slots.__getitem__, invariance.find_invariant_nodes(graph)
        per_call_nodes = [node for node in graph if node not in invariant_nodes]
        used_values = dict.fromkeys(
            [*(v for node in per_call_nodes for v in nodes.get_inputs(node)), *graph.outputs]
        )
        weights = [
            v
            for v in used_values
            if invariance.is_invariant(v, invariant_nodes) and not _is_constant(v)
        ]
        order = {node: index for index, node in enumerate(graph)}
        for weight in weights:
            transform = weight_transforms.build_weight_transform(weight, get_slot(weight), order)
            self.slots[weight] = self.transforms.setdefault(
                transform.deduplication_key, transform
            ).slot
        for node in per_call_nodes:
            subgraphs = {
                name: self.build_subgraph(each) for name, each in nodes.get_subgraphs(node).items()
            }
            self.steps[node] = build_step(node, get_slot, subgraphs)
        implicit_inputs = [
            *map(get_slot, weights),
            *(s for n in per_call_nodes for s in _get_implicit_inputs(self.steps[n])),
        ]
        return Plan(
            inputs=tuple(map(get_slot, graph.inputs)),
            outputs=tuple(map(get_slot, graph.outputs)),
            constants=self.collect_constants(used_values),
            stages=self.partition_nodes(per_call_nodes),
            implicit_inputs=tuple(dict.fromkeys(implicit_inputs)),
        )

    def build_subgraph(self, graph: ir.Graph) -> Subgraph:
        annotations = get_annotations(graph)
        empty_stacks = [
            np.empty(
                (0, *(n if isinstance(n, int) else 0 for n in port.shape or ())), dtype.numpy()
            )
            for port, value in zip(annotations.declared_outputs, graph.outputs, strict=True)
            for dtype in [value.dtype or ir.DataType.FLOAT]
        ]
        body = Body(
            list,
            annotations.capture_count,
            empty_stacks,
            annotations.counter_shape,
            annotations.always_continues,
        )
        return Subgraph(self.build_plan(graph), tuple(map(nodes.is_static, graph.inputs)), body)

    def collect_constants(self, values: Iterable[ir.Value]) -> dict[Slot, np.ndarray]:
        return {self.slots[v]: nodes.read_initializer(v).copy() for v in values if _is_constant(v)}

    def partition_nodes(
        self, members: Sequence[ir.Node], *, isolate_speculative: bool = False
    ) -> tuple[Stage, ...]:
        """Groups `members` into stages. `isolate_speculative` gives each such node its own."""
        by_level = collections.defaultdict(list)
        for node, level in _assign_levels(members, isolate_speculative=isolate_speculative).items():
            by_level[level].append(node)
        stages = []
        for level in sorted(by_level):
            if level % 2 == 0:
                stages.append(self.build_stage(by_level[level], on_host=False))
                continue
            for node in by_level[level]:
                may_compile = self.steps[node].subgraphs and not placement.is_run_per_call(node)
                stages.append(self.build_stage([node], on_host=not may_compile))
        return tuple(stages)

    def build_stage(self, members: Sequence[ir.Node], *, on_host: bool) -> Stage:
        get_slot, member_set = self.slots.__getitem__, set(members)
        steps = tuple(self.steps[node] for node in members)
        used_values = dict.fromkeys(value for node in members for value in nodes.get_inputs(node))
        inputs = [v for v in used_values if v.producer() not in member_set and not _is_constant(v)]
        static_inputs = {value for node in members for value in _get_static_inputs(node)}
        arguments = [get_slot(value) for value in inputs if value not in static_inputs]
        outputs = [
            value
            for node in members
            for value in node.outputs
            if value.is_graph_output() or not member_set.issuperset(value.consumers())
        ]
        stage = Stage(
            steps=steps,
            on_host=on_host,
            constants=self.collect_constants(used_values),
            arguments=tuple(
                dict.fromkeys(
                    [*arguments, *(s for step in steps for s in _get_implicit_inputs(step))]
                )
            ),
            static_arguments=tuple(get_slot(value) for value in inputs if value in static_inputs),
            results=tuple(
                get_slot(value) for value in outputs if not _is_computed_statically(value)
            ),
            static_results=tuple(
                get_slot(value) for value in outputs if _is_computed_statically(value)
            ),
            inputs={get_slot(value): _describe_input(value) for value in inputs},
        )
        if on_host or not any(map(_is_speculative, members)):
            return stage
        if len(members) > 1:
            return dataclasses.replace(
                stage, fallback=self.partition_nodes(members, isolate_speculative=True)
            )
        return dataclasses.replace(stage, fallback=(dataclasses.replace(stage, on_host=True),))


def _get_implicit_inputs(step: Step) -> list[Slot]:
    """Returns the slots that `step` reads besides its inputs."""
    subgraph_slots = [
        slot for subgraph in step.subgraphs.values() for slot in subgraph.plan.implicit_inputs
    ]
    return subgraph_slots + [RNG_STATE_SLOT] * step.operator.has_keyword("rng_state")


def _describe_input(value: ir.Value) -> StageInput:
    """A graph's input that has no name for an open size gets one, so that it counts as open."""
    if value.shape is None:
        return StageInput(value.name or "")
    default_name = "?" if value.is_graph_input() else None
    sizes = (n if isinstance(n, int) else n.value or default_name for n in value.shape)
    return StageInput(value.name or "", tuple(sizes))


def _is_constant(value: ir.Value) -> bool:
    return value.const_value is not None and get_annotations(value).is_host_constant


def _is_speculative(node: ir.Node) -> bool:
    return nodes.get_operator(node).speculative and not placement.is_on_host(node)


def _is_computed_statically(value: ir.Value) -> bool:
    """Whether a node computes it in NumPy during tracing."""
    node = value.producer()
    return node is not None and placement.is_on_host(node) and not placement.is_run_per_call(node)


def _get_static_inputs(node: ir.Node) -> list[ir.Value]:
    """Returns the inputs whose values must be on the host when `node` is traced."""
    if placement.is_on_host(node) and node.op_type not in SHAPE_QUERY_OP_TYPES:
        return nodes.get_inputs(node)
    if subgraphs := nodes.get_subgraphs(node):
        first_captured = (
            len(node.inputs) - get_annotations(next(iter(subgraphs.values()))).capture_count
        )
        candidates = [*nodes.get_control_operands(node), *node.inputs[first_captured:]]
        return [value for value in candidates if value is not None and nodes.is_static(value)]
    return nodes.get_shape_operands(node)


def _assign_levels(members: Sequence[ir.Node], *, isolate_speculative: bool) -> dict[ir.Node, int]:
    """Assigns each node the earliest stage with capacity. Even ones are compiled, odd ones not."""
    levels: dict[ir.Node, int] = {}
    depths: dict[ir.Node, int] = {}  # The depth of the chain that XLA might fuse.
    step_counts: dict[int, int] = collections.Counter()
    is_long = sum(not placement.is_on_host(node) for node in members) > _MAX_UNSPLIT_STEPS
    capacity = _MAX_PARTITION_STEPS if is_long else _MAX_UNSPLIT_STEPS
    for node in members:
        parity = int(
            placement.is_run_per_call(node) or (isolate_speculative and _is_speculative(node))
        )
        level, static_inputs = -parity, [] if parity else _get_static_inputs(node)
        sources = {v: source for v in nodes.get_inputs(node) if (source := v.producer()) in levels}
        for value, source in sources.items():
            is_read_back = value in static_inputs and not _is_computed_statically(value)
            level = max(level, levels[source] + is_read_back)
        level, depth = level + (level - parity) % 2, 0
        if not parity and not placement.is_on_host(node):
            if node_depth := _estimate_fusion_depth(node):
                depth = node_depth + max(
                    (depths[s] for s in sources.values() if levels[s] == level), default=0
                )
            while depth > _MAX_FUSION_DEPTH or step_counts[level] >= capacity:
                level, depth = level + 2, node_depth
            step_counts[level] += 1
        levels[node], depths[node] = level, depth
    return levels


def _estimate_fusion_depth(node: ir.Node) -> int:
    """Estimates how many HLO instructions deep `node` is. No fusion crosses a contraction."""
    if node.op_type in _CONTRACTION_OP_TYPES:
        return 0
    return (
        1 if nodes.get_operator(node).elementwise or node.op_type in _DATA_MOVEMENT_OP_TYPES else 6
    )
