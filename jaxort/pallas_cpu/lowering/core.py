"""Lowers a kernel's jaxpr to LLVM IR, one equation at a time."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from numpy.typing import ArrayLike

from jaxort.pallas_cpu.codegen import tiles
from jaxort.pallas_cpu.codegen.builder import Builder, UnsupportedError, Value, make_constant
from jaxort.pallas_cpu.codegen.targets import Target
from jaxort.pallas_cpu.codegen.tiles import Tile
from jaxort.pallas_cpu.lowering import arithmetic, decompositions, memory
from jaxort.pallas_cpu.lowering.memory import View

# A load that has not been emitted, or a dot as a function of its accumulator.
type _DeferredResult = View | Callable[[Tile], Tile]

Rule = Callable[..., Any]
_RULES: dict[str, Rule] = {}


class LoweringContext:
    """The state for lowering one grid step. Arrays lower to Tiles, and references to Views."""

    def __init__(
        self, builder: Builder, target: Target, grid: Sequence[int], program_ids: Sequence[Value]
    ) -> None:
        self.builder, self.target, self.grid, self.program_ids = builder, target, grid, program_ids

    def lower_jaxpr(self, jaxpr: Jaxpr, arguments: Sequence[Tile | View]) -> list[Tile]:
        env = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, const in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            env[var] = self._lower_constant(const, var)

        def read_atom(atom: Var | Literal) -> Tile | View:
            return self._lower_constant(atom.val, atom) if isinstance(atom, Literal) else env[atom]

        deferred = _find_deferred_variables(jaxpr)
        for eqn in jaxpr.eqns:
            results = self._lower_equation(eqn, [read_atom(atom) for atom in eqn.invars])
            if eqn.primitive.multiple_results:
                env.update(zip(eqn.outvars, results, strict=True))
            else:
                (var,) = eqn.outvars
                env[var] = results if var in deferred else self._materialize(results, var)
        outputs: list[Any] = [read_atom(atom) for atom in jaxpr.outvars]  # Never references.
        return outputs

    def _lower_equation(self, eqn: JaxprEqn, operands: list[Any]) -> Any:  # noqa: ANN401
        """Returns a Tile or a deferred result, or a list of Tiles if `eqn` has multiple results."""
        name = eqn.primitive.name
        if name == "add" and any(map(callable, operands)):
            accumulator, accumulate_dot = sorted(operands, key=callable)
            return accumulate_dot(
                tiles.broadcast_tile(self.builder, accumulator, get_shape(eqn.outvars[0]))
            )
        if name in _RULES:
            return _RULES[name](self, eqn, *operands)
        if name in arithmetic.RULES:
            function = functools.partial(arithmetic.RULES[name], self.builder, **eqn.params)
            return self.map_vectors(function, get_shape(eqn.outvars[0]), *operands)
        if name in decompositions.DECOMPOSITIONS:
            decomposition, keywords = decompositions.DECOMPOSITIONS[name]
            parameters = tuple(eqn.params[keyword] for keyword in keywords)
            types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
            results = self.lower_jaxpr(
                _trace_decomposition(decomposition, types, parameters), operands
            )
            return results if eqn.primitive.multiple_results else results[0]
        raise UnsupportedError(f"the primitive {name} is not supported in a CPU kernel")

    def map_vectors(
        self, function: Callable[..., Value], shape: tuple[int, ...], *operands: Tile
    ) -> Tile:
        operand_vectors = [
            tiles.broadcast_tile(self.builder, operand, shape).vectors for operand in operands
        ]
        return Tile(shape, [function(*vectors) for vectors in zip(*operand_vectors, strict=True)])

    def _materialize(self, result: Tile | _DeferredResult, atom: Var | Literal) -> Tile:
        if isinstance(result, View):
            return memory.load_tile(self.builder, result)
        if callable(result):
            return result(self._lower_constant(0, atom))
        return result

    def _lower_constant(self, value: ArrayLike, atom: Var | Literal) -> Tile:
        aval: Any = atom.aval
        first, *others = np.ravel(value)
        if others and np.unique(value).size > 1:
            raise UnsupportedError("a constant array must be passed to the kernel as an operand")
        return Tile(
            aval.shape,
            [make_constant(first, aval.dtype, n) for n in tiles.get_vector_sizes(aval.shape)],
        )


def get_shape(variable: Var | Literal) -> tuple[int, ...]:
    aval: Any = variable.aval  # A ShapedArray, or the type of a reference.
    return aval.shape


def can_lower(jaxpr: Jaxpr, target: Target) -> bool:
    """Returns whether `jaxpr`, a function of arrays that fit in registers, lowers for `target`."""
    try:
        arguments = [
            Tile(x.shape, [Value("%x", x.dtype, n) for n in tiles.get_vector_sizes(x.shape)])
            for x in jaxpr.in_avals
        ]
        LoweringContext(Builder(), target, (), ()).lower_jaxpr(jaxpr, arguments)
    except UnsupportedError:
        return False
    return True


def _find_deferred_variables(jaxpr: Jaxpr) -> set[Var]:
    """Returns the variables whose computation is fused into their only consumer.

    A dot or a prefetch reads directly from memory, and `x + dot` accumulates into `x`.
    """
    atoms = itertools.chain(jaxpr.outvars, *(eqn.invars for eqn in jaxpr.eqns))
    uses = collections.Counter(atom for atom in atoms if not isinstance(atom, Literal))
    deferred = set()
    producers: dict[Var, str] = {}
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        fusible_producer = {"dot_general": "get", "prefetch": "get", "add": "dot_general"}.get(name)
        operands = eqn.invars[1:] if name == "prefetch" else eqn.invars
        for atom in operands if fusible_producer else ():
            if (
                not isinstance(atom, Literal)
                and producers.get(atom) == fusible_producer
                and uses[atom] == 1
            ):
                deferred.add(atom)
                if name == "add":
                    break
        if eqn.effects and name not in ("get", "program_id"):  # Memory may have changed.
            producers.clear()
        producers.update(dict.fromkeys(eqn.outvars, name))
    return deferred


@functools.lru_cache(maxsize=256)
def _trace_decomposition(
    function: Callable, types: tuple[jax.ShapeDtypeStruct, ...], parameters: tuple
) -> Jaxpr:
    return jax.make_jaxpr(lambda *operands: function(*operands, *parameters))(*types)


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    def register_function(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register_function
