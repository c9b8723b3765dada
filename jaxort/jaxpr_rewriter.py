"""Rewrites a jaxpr with local rules, in one pass in topological order.

A rule inspects an operation, and through its operands the operations before it. It returns a JAX
function to trace in its place, or None. The rules are applied to that function's operations too,
so each rule must make progress.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.extend.core.primitives import cond_p, scan_p, while_p

from jaxort.typing import PyTree

_VIEW_PRIMITIVES = (
    lax.broadcast_in_dim_p,
    lax.reshape_p,
    lax.slice_p,
    lax.squeeze_p,
    lax.transpose_p,
)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An array in the jaxpr. An input or a constant has no `producer`."""

    atom: Any  # A Var or a Literal.
    producer: "Operation | None" = None
    result_index: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.atom.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.atom.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_static_shape(self) -> bool:
        return all(isinstance(n, int) for n in self.shape)

    def get_producer(self, primitive: Primitive) -> "Operation | None":
        """Returns the operation that computes this value, if it is of `primitive`."""
        return self.producer if self.producer and self.producer.primitive is primitive else None

    def skip_reshapes(self) -> "Value":
        """Returns the earliest value that has the same elements in the same order."""
        value = self
        while (op := value.producer) and op.primitive in _VIEW_PRIMITIVES:
            source = op.operands[0]
            if not (value.has_static_shape and source.has_static_shape):
                break
            order = op.params.get("permutation") or op.params.get("dimensions") or ()
            axes = [axis for axis in order if source.shape[axis] != 1]
            if value.size != source.size or axes != sorted(axes):
                break
            value = source
        return value


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Operation:
    primitive: Primitive
    operands: Sequence[Value]
    params: Mapping[str, Any]
    shapes: Sequence[tuple[int, ...]]  # The shapes of the results.


class Replacement(NamedTuple):
    """Represents `function(*arguments)`, where the leaves of `arguments` are `Value`s."""

    function: Callable[..., PyTree]
    arguments: Sequence[PyTree]


type Rule = Callable[[Operation], Replacement | None]


def rewrite_jaxpr(jaxpr: Jaxpr, rules: Sequence[Rule]) -> Jaxpr:
    """Applies the first of `rules` that matches to each operation, and removes dead code."""
    equations: list[JaxprEqn] = []
    results = _emit_jaxpr(jaxpr, list(map(Value, jaxpr.invars)), rules, equations)
    outvars = [value.atom for value in results]
    return jaxpr.replace(eqns=_eliminate_dead_code(equations, outvars), outvars=outvars)


def _emit_jaxpr(
    jaxpr: Jaxpr,
    arguments: Sequence[Value],
    rules: Sequence[Rule],
    equations: list[JaxprEqn],
    replaced: JaxprEqn | None = None,
) -> list[Value]:
    """Appends to `equations`. These take the name and the source location of `replaced`."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read_atom(atom: Var | Literal) -> Value:
        return values[atom] if isinstance(atom, Var) and atom in values else Value(atom)

    for eqn in jaxpr.eqns:
        operands = list(map(read_atom, eqn.invars))
        shapes = [getattr(var.aval, "shape", ()) for var in eqn.outvars]
        op = Operation(eqn.primitive, operands, eqn.params, shapes)
        if replacement := next(filter(None, (rule(op) for rule in rules)), None):
            leaves, tree = jax.tree.flatten(replacement.arguments)
            traced = _trace_replacement(replacement.function, tree, leaves)
            results = _emit_jaxpr(traced, leaves, rules, equations, replaced or eqn)
        else:
            # JAX caches traces, so the variables of a replacement may occur elsewhere too.
            outvars = [Var(var.aval) for var in eqn.outvars] if replaced else eqn.outvars
            equations.append(
                eqn.replace(
                    invars=[value.atom for value in operands],
                    outvars=outvars,
                    params=_rewrite_bodies(eqn, rules),
                    source_info=(replaced or eqn).source_info,
                )
            )
            results = [Value(var, op, index) for index, var in enumerate(outvars)]
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _trace_replacement(
    function: Callable[..., PyTree], tree: jax.tree_util.PyTreeDef, leaves: Sequence[Value]
) -> Jaxpr:
    trace = jax.make_jaxpr(lambda *arrays: function(*tree.unflatten(arrays)))
    jaxpr = trace(*(value.atom.aval for value in leaves))
    assert not jaxpr.constvars, "a replacement must not capture arrays"
    return jaxpr


def _rewrite_bodies(eqn: JaxprEqn, rules: Sequence[Rule]) -> dict[str, Any]:
    if eqn.primitive not in (cond_p, scan_p, while_p):
        return eqn.params

    def rewrite_leaf(x: object) -> object:
        return rewrite_jaxpr(x, rules) if isinstance(x, Jaxpr) else x

    names = eqn.params.keys() & {"branches", "jaxpr", "body_jaxpr", "cond_jaxpr"}
    return eqn.params | {name: jax.tree.map(rewrite_leaf, eqn.params[name]) for name in names}


def _eliminate_dead_code(
    equations: Sequence[JaxprEqn], outvars: Sequence[Var | Literal]
) -> list[JaxprEqn]:
    """Keeps what has effects, has no results, or has a body, in which there may be checks."""
    live, kept = set(map(id, outvars)), []
    for eqn in reversed(equations):
        has_body = eqn.primitive in (cond_p, scan_p, while_p)
        if eqn.effects or has_body or not eqn.outvars or not live.isdisjoint(map(id, eqn.outvars)):
            live.update(map(id, eqn.invars))
            kept.append(eqn)
    return kept[::-1]
