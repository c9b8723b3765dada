"""Calls a whole model inside a caller's own JAX program."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxort.graph import nodes
from jaxort.lowering.steps import Slot
from jaxort.lowering.weight_transforms import WeightTransform
from jaxort.ops.context import PackingConfig
from jaxort.runtime.executor import Executor
from jaxort.typing import Array, PyTree


class ModelFunction:
    def __init__(
        self, executor: Executor, transforms: Sequence[WeightTransform], *, is_quantized: bool
    ) -> None:
        self._executor, self._is_quantized = executor, is_quantized
        self.parameter_transforms = [
            transform
            for transform in transforms
            if any(map(nodes.is_parameter, transform.sources.values()))
        ]
        self._jitted_transforms = jax.jit(self._apply_transforms, static_argnums=1)

    def __call__(
        self,
        weights: Mapping[Slot, PyTree],
        parameters: Mapping[str, Array] | None,
        feeds: Sequence[Any],
    ) -> list[Any]:
        """Runs the model. If `parameters` is given, the weights are recomputed from it."""
        leaves, tree = jax.tree.flatten((weights, parameters, feeds))
        jax_arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

        def run(arrays: Mapping[int, jax.Array], *, straight_through: bool = False) -> list[Any]:
            weights, parameters, feeds = jax.tree.unflatten(
                tree, [arrays.get(i, x) for i, x in enumerate(leaves)]
            )
            if parameters is not None:
                weights = {**weights, **self._jitted_transforms(parameters, straight_through)}
            return self._executor.trace_plan(weights, feeds, straight_through=straight_through)

        function = _with_straight_through_jvp(run) if self._is_quantized else run
        return _call_with_auto_axes(function, jax_arrays)

    def _apply_transforms(
        self, parameters: Mapping[str, Array], straight_through: bool
    ) -> dict[Slot, PyTree]:
        context = dataclasses.replace(
            self._executor.context,
            packing=PackingConfig(is_per_call=True),
            straight_through=straight_through,
        )
        return {
            transform.slot: transform.apply(parameters, context)
            for transform in self.parameter_transforms
        }


def _with_straight_through_jvp(run: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """Returns `run` with the derivatives of its straight-through trace, as integers have none."""
    exact = jax.custom_jvp(lambda arrays: run(arrays))

    @exact.defjvp
    def compute_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
        types = jax.eval_shape(run, *primals)

        def run_straight_through(arrays: Mapping[int, jax.Array]) -> list[Any]:
            return jax.tree.map(
                lambda y, like: y.astype(like.dtype), run(arrays, straight_through=True), types
            )

        return jax.jvp(run_straight_through, primals, tangents)

    return exact


def _call_with_auto_axes(
    function: Callable[..., list[Any]], arrays: Mapping[int, jax.Array]
) -> list[Any]:
    """Calls `function` with automatic sharding. Explicit mesh axes would need annotated nodes."""
    meshes = [jax.typeof(x).sharding.mesh for x in arrays.values()]
    if (mesh := next((each for each in meshes if each.explicit_axes), None)) is None:
        return function(arrays)
    replicated = NamedSharding(mesh, PartitionSpec())
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=replicated)
    return jax.jit(automatic)(arrays)
