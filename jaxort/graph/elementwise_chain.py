"""Fused elementwise nodes as a hashable function, which becomes a stage of a kernel's epilogue."""

import dataclasses

import jax

from jaxort.graph.frozen_array import FrozenArray
from jaxort.ops import common
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import Operator


@dataclasses.dataclass(frozen=True)
class ElementwiseCall:
    """One node of a chain. An input is an index into the chain's values, a literal, or omitted."""

    operator: Operator
    attributes: tuple[tuple[str, object], ...]
    inputs: tuple[int | FrozenArray | None, ...]


@dataclasses.dataclass(frozen=True)
class ElementwiseChain:
    """A function of a kernel's result and `operand_count` further operands.

    Its values are, in order, the kernel's result, the operands, and the result of each call.
    """

    calls: tuple[ElementwiseCall, ...]
    operand_count: int

    def __call__(self, *arguments: jax.Array, context: LoweringContext) -> jax.Array:
        values = list(arguments)
        reserved = {"config": context.config, "context": context}
        for call in self.calls:
            inputs = [
                values[x] if isinstance(x, int) else x and common.to_device(x.array)
                for x in call.inputs
            ]
            keywords = {name: x for name, x in reserved.items() if call.operator.has_keyword(name)}
            values.append(call.operator.function(*inputs, **dict(call.attributes), **keywords))
        return values[-1]
