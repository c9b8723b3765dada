"""Appends to an argument inside its own padding, as a decoder does to its key/value cache.

The argument is padded to the same shape as the result. The concatenation then updates only the new
rows, which XLA does in place if the argument is donated.
"""

import collections
import itertools
from collections.abc import Sequence

from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxort.shapes import sizes
from jaxort.shapes.dynamic_padder import DynamicPadder
from jaxort.shapes.sizes import ShapeEnv


class AppendingPadder(DynamicPadder):
    """A dynamic padder that turns concatenations onto an argument into in-place updates.

    Attributes:
        appends: Maps the index of a result to the index of the argument that it extends.
    """

    def __init__(self, shape_env: ShapeEnv, jaxpr: Jaxpr, argument_count: int) -> None:
        """Only the first `argument_count` inputs of `jaxpr` can be appended to."""
        super().__init__(shape_env)
        arguments = {var: index for index, var in enumerate(jaxpr.invars[:argument_count])}
        results = {var: index for index, var in enumerate(jaxpr.outvars) if isinstance(var, Var)}
        atoms = itertools.chain(jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns))
        use_counts = collections.Counter(atom for atom in atoms if isinstance(atom, Var))
        self.appends: dict[int, int] = {}
        self._axes: dict[Var, int] = {}  # The concatenation axis of each extended argument.
        for eqn in jaxpr.eqns:
            if eqn.primitive.name not in ("concatenate", "concatenation"):
                continue
            past, (present,) = eqn.invars[0], eqn.outvars
            if not isinstance(past, Var) or past not in arguments or use_counts[past] != 1:
                continue
            if present in results and (axis := self._find_axis(eqn)) is not None:
                self.appends[results[present]] = arguments[past]
                self._axes[past] = axis

    def _find_axis(self, eqn: JaxprEqn) -> int | None:
        """Returns the concatenation axis, if it is dynamic in the first operand and all operands
        fit.
        """
        axis = (
            eqn.params["dimension"]
            if "dimension" in eqn.params
            else dict(eqn.params["static"])["axis"]
        )
        lengths = [self.get_shape(atom)[axis] for atom in eqn.invars]
        fits = sum(self.get_padded_shape(lengths)) <= self.get_padded_size(
            self.get_shape(eqn.outvars[0])[axis]
        )
        return axis if fits and isinstance(lengths[0], sizes.SymbolicSize) else None

    def _pad_to_bounds(self, var: Var, x: Array) -> Array:
        return x if var in self._axes else super()._pad_to_bounds(var, x)

    def _run_equation(self, eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        first = eqn.invars[0] if eqn.invars else None
        if not isinstance(first, Var) or (axis := self._axes.get(first)) is None:
            return super()._run_equation(eqn, operands)
        result, *parts = operands
        starts = itertools.accumulate(self.get_shape(atom)[axis] for atom in eqn.invars)
        for part, start in zip(parts, starts, strict=False):
            result = lax.dynamic_update_slice_in_dim(
                result, part, self.compute_int32_size(start), axis, allow_negative_indices=False
            )
        return [result]
