"""Calls a stage inside a caller's own JAX program."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.extend.core import jaxpr_as_fun

from jaxort.graph.frozen_array import FrozenArray
from jaxort.lowering.plan import Stage
from jaxort.lowering.steps import Slot
from jaxort.ops.context import LoweringContext
from jaxort.runtime.devices import Devices
from jaxort.runtime.stage_tracing import raise_if_data_dependent, trace_stage
from jaxort.shapes.dynamic_padder import DynamicPadder
from jaxort.shapes.sizes import ShapeEnv, UnprovableError
from jaxort.typing import Array, PyTree

type StageFunction = Callable[
    [Mapping[Slot, PyTree], Sequence[Array]], tuple[Sequence[Array], Sequence[Array]]
]


def make_stage_function(
    stage: Stage,
    context: LoweringContext,
    devices: Devices,
    inputs: Sequence[Slot],
    *,
    straight_through: bool,
) -> StageFunction:
    """Returns a function of the arguments and the static arguments, with both kinds of results."""
    if straight_through:
        config = dataclasses.replace(context.config, kernels="xla")
        context = dataclasses.replace(context, config=config, straight_through=True)

    @jax.jit
    def run(arguments: Mapping[Slot, PyTree], frozen: Sequence[FrozenArray | Array]) -> PyTree:
        arguments = {
            slot: devices.apply_batch_sharding(x) if slot in inputs else x
            for slot, x in arguments.items()
        }
        with ShapeEnv() as shape_env:
            trace_context = dataclasses.replace(context, shape_env=shape_env)
            try:
                jaxpr, static_results = trace_stage(
                    stage, trace_context, list(map(_unwrap_static, frozen)), lambda x: x, arguments
                )
                # Only a size that depends on data is symbolic here.
                leaves = jax.tree.leaves(arguments)
                if shape_env.symbols:
                    results = DynamicPadder(shape_env).run(jaxpr, *leaves)
                else:
                    results = jaxpr_as_fun(jaxpr)(*leaves)
            except UnprovableError as error:
                raise_if_data_dependent(shape_env, error)
                raise
        return results, list(map(_wrap_static, static_results))

    def call_stage(arguments: Mapping[Slot, PyTree], static_arguments: Sequence[Array]) -> PyTree:
        results, static_results = run(arguments, list(map(_wrap_static, static_arguments)))
        return results, list(map(_unwrap_static, static_results))

    return call_stage


def _wrap_static(x: Array) -> FrozenArray | Array:
    """A tracer is passed on unchanged, so that the node which needs it on the host rejects it."""
    return x if isinstance(x, jax.core.Tracer) else FrozenArray.from_array(x)


def _unwrap_static(x: FrozenArray | Array) -> Array:
    return x.array if isinstance(x, FrozenArray) else x
