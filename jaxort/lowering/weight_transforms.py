"""Weight transforms: computations that depend only on weights, and so run once."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import onnx_ir as ir

from jaxort.graph import nodes
from jaxort.graph.frozen_array import FrozenArray
from jaxort.lowering.step_builder import build_step
from jaxort.lowering.steps import Slot, Step, run_steps
from jaxort.ops.context import LoweringContext
from jaxort.typing import Array, PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class WeightTransform:
    """Computes the weight in `slot` from the model's tensors, by folding, packing or the identity.

    Its steps have their own slot numbers, of which 0 is the result.
    """

    slot: Slot
    sources: Mapping[Slot, ir.Value]
    steps: tuple[Step, ...]

    def apply(self, parameters: Mapping[str, Array], context: LoweringContext) -> PyTree:
        """Returns the weight, using `parameters` in place of the model's tensors.

        It is a pure function. Values that are not traced stay in NumPy where possible.
        """

        def read_source(value: ir.Value) -> Array:
            override = parameters.get(value.name or "") if nodes.is_parameter(value) else None
            return nodes.read_initializer(value) if override is None else override

        values = {slot: read_source(value) for slot, value in self.sources.items()}
        run_steps(self.steps, values, context, prefer_numpy=True)
        return values[0]

    @property
    def deduplication_key(self) -> Hashable:
        """A key that is equal for the transforms by which several subgraphs compute one weight."""
        sources = [
            (
                slot,
                FrozenArray.from_array(nodes.read_initializer(v))
                if nodes.is_static(v)
                else id(v.const_value),
            )
            for slot, v in self.sources.items()
        ]
        steps = [
            (
                step.operator,
                step.inputs,
                step.outputs,
                step.epilogue,
                *map(_make_hashable, step.attributes.items()),
            )
            for step in self.steps
        ]
        return *sources, *steps


def _make_hashable(attribute: tuple[str, Any]) -> Hashable:
    name, value = attribute
    return name, value if isinstance(value, Hashable) else FrozenArray.from_array(value)


def build_weight_transform(
    weight: ir.Value, slot: Slot, order: Mapping[ir.Node, int]
) -> WeightTransform:
    local_slots: dict[ir.Value, Slot] = collections.defaultdict(
        itertools.count(1).__next__, {weight: 0}
    )
    sources, ancestors, pending = {}, set(), [weight]
    while pending:
        value = pending.pop()
        if (node := value.producer()) is None:
            sources[local_slots[value]] = value
        elif node not in ancestors:
            ancestors.add(node)
            pending += nodes.get_inputs(node)
    steps = (
        build_step(node, local_slots.__getitem__)
        for node in sorted(ancestors, key=order.__getitem__)
    )
    return WeightTransform(slot, sources, tuple(steps))
