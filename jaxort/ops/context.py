"""The state that an operator is lowered under."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.epilogue import KernelKind, SpecializableStage
from jaxort.ops import checks
from jaxort.shapes.sizes import Dim, ShapeEnv


@dataclasses.dataclass(frozen=True)
class PackingConfig:
    """How weights may be packed for the CPU kernels.

    Attributes:
        is_per_call: The weights change with each call, so that packing them would not pay.
        may_compress: No caller sees the weights, so they may be stored in a narrower exact dtype.
        rounds_to_bfloat16: float32 weights are rounded, and multiplied in bfloat16.
    """

    is_per_call: bool = False
    may_compress: bool = False
    rounds_to_bfloat16: bool = False


@dataclasses.dataclass(frozen=True)
class LoweringContext:
    """An operator receives this as its keyword `context`.

    Attributes:
        config: The precision, and the choice of kernels.
        packing: How weights may be packed.
        straight_through: Quantized values stay floats, so that they carry tangents.
        enclosing_kernel: The kind of Pallas kernel whose epilogue is being traced, if any.
        node: The label of the current node, for messages.
        collector: Gathers the checks of a program that jaxort compiles itself. It is None on the
            host, and in a caller's own JAX program.
        shape_env: Owns the symbolic sizes of the trace, including those that depend on data.
        outer_trip_count: An upper bound on the iterations of all the enclosing loops together.
    """

    config: KernelConfig = dataclasses.field(default_factory=KernelConfig)
    packing: PackingConfig = PackingConfig()
    straight_through: bool = False
    enclosing_kernel: KernelKind | None = None
    node: str = ""
    collector: checks.CheckCollector | None = None
    shape_env: ShapeEnv | None = None
    outer_trip_count: float = 1

    def require(
        self,
        condition: ArrayLike,
        message: str,
        first: ArrayLike | Dim = 0,
        second: ArrayLike | Dim = 0,
    ) -> None:
        """Checks a value, such as an index. `first` and `second` are formatted into `message`."""
        checks.add_check(self.collector, condition, (self.node, message), first, second)

    def make_stage(self, function: Callable[..., Any]) -> SpecializableStage:
        """Returns an epilogue stage that calls `function` with a `context` keyword.

        That context holds nothing of the node or the trace, so that equal stages share their code.
        """
        config = KernelConfig(kernels="xla")
        return _Stage(function, LoweringContext(config, straight_through=self.straight_through))


@dataclasses.dataclass(frozen=True)
class _Stage(SpecializableStage):
    function: Callable[..., Any]
    context: LoweringContext

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return self.function(*arrays, context=self.context)

    def specialize_for(self, kind: KernelKind) -> "_Stage":
        return _Stage(self.function, dataclasses.replace(self.context, enclosing_kernel=kind))
