"""Traces a stage to an optimized jaxpr. Sessions and JAX functions share this."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxort.lowering.plan import Stage
from jaxort.lowering.steps import Slot, run_steps
from jaxort.ops.common import NeedsHostError, ensure_jax_array
from jaxort.ops.context import LoweringContext
from jaxort.shapes import arrays, sizes
from jaxort.shapes.sizes import ShapeEnv, UnprovableError
from jaxort.typing import Array, PyTree


class TracedStage(NamedTuple):
    """The result of tracing a stage.

    Attributes:
        jaxpr: Returns the stage's results, and then the status of its checks if it has any.
        static_results: The results that were computed in NumPy during the trace.
    """

    jaxpr: Jaxpr
    static_results: list[np.ndarray]


def trace_stage(
    stage: Stage,
    context: LoweringContext,
    static_arguments: Sequence[Array],
    bind_arguments: Callable[..., Mapping[Slot, PyTree]],
    *arguments: PyTree,
) -> TracedStage:
    """The jaxpr takes the leaves of `arguments`, which `bind_arguments` maps to the stage's."""
    # These import the kernels, which a cached program does not need.
    from jaxort import jaxpr_passes
    from jaxort.kernels.rearrange import mark_materialized

    static_results: list[np.ndarray] = []

    def run_stage(*arguments: PyTree) -> list[jax.Array]:
        values = {**stage.constants, **bind_arguments(*arguments)}
        values.update(zip(stage.static_arguments, static_arguments, strict=True))
        run_steps(stage.steps, values, context)
        static_results.extend(values[slot] for slot in stage.static_results)
        results = [
            mark_materialized(context.config, ensure_jax_array(values[slot]), is_result=True)
            for slot in stage.results
        ]
        _check_sizes_are_backed([*results, *static_results])
        if context.collector and context.collector.messages:
            results.append(context.collector.compute_status())
        return results

    jaxpr = jax.make_jaxpr(run_stage)(*arguments)
    return TracedStage(jaxpr_passes.optimize_jaxpr(jaxpr), static_results)


def raise_if_data_dependent(shape_env: ShapeEnv, error: UnprovableError) -> None:
    """Raises `NeedsHostError` if `error` concerns a size that no specialization can fix."""
    if any(symbol.position is None for symbol in shape_env.get_free_symbols(error.sizes)):
        raise NeedsHostError(str(error)) from None


def _check_sizes_are_backed(results: Sequence[Array]) -> None:
    unbacked = [
        n for x in results for n in arrays.find_symbolic_sizes(x) if sizes.get_hint(n) is None
    ]
    if unbacked:
        raise UnprovableError("a size that depends on data leaves the program", unbacked)
