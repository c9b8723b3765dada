"""Runs a jaxpr with symbolic sizes on padded arrays, with the actual sizes as run-time scalars.

Each axis is padded to the upper bound of its size, as in XLA's dynamic padder. Only a primitive
that reads or moves data across an axis needs a rule to keep the padding out of its result.
"""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Atom, ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.typing import ArrayLike

from jaxort import jax_internals
from jaxort.shapes import padding, polynomials, sizes
from jaxort.shapes.constraints import ShapeConstraints
from jaxort.shapes.equivalence import SizeEquivalence
from jaxort.shapes.sizes import Dim, ShapeEnv, SymbolicSize, UnprovableError

# A padded array may be `_MAX_PADDING_RATIO` times its actual size. The limit does not apply to
# arrays of up to `_SMALL_ARRAY_BYTES`.
_MAX_PADDING_RATIO = 16
_SMALL_ARRAY_BYTES = 32 * 2**20

type Results = Array | Sequence[Array]  # A sequence if the primitive has `multiple_results`.

_RULES: dict[str, Callable[..., Results]] = {}
_CALL_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")


class ExcessivePaddingError(UnprovableError):
    """The padding of several axes makes an array exceed `_MAX_PADDING_RATIO`."""


def register_padding_rule[F: Callable[..., Results]](*names: str) -> Callable[[F], F]:
    """Registers `function(padder, eqn, *operands)` as the padding rule of the primitives `names`.

    Its results may have any amount of padding.
    """

    def register_function(function: F) -> F:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register_function


def require_static(description: str, values: Sequence[object]) -> None:
    """Rejects the current equation, so that its sizes are specialized, if `values` are symbolic."""
    if sizes.has_symbolic_size(jax.tree.leaves(values)):
        raise NotImplementedError(f"its {description} is dynamic")


class DynamicPadder:
    """Runs the jaxprs that were traced in a `ShapeEnv` on padded arrays."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        self._shape_env = shape_env
        self._symbol_values: dict[int, Array] = {}
        self._equivalence = SizeEquivalence(shape_env)

    def bind_symbols(self, *vectors: Array) -> Self:
        """Binds the symbols to `vectors`, the result of `pack_symbol_values`. Returns `self`."""
        for indices, vector in zip(
            _group_host_symbols(self._shape_env, self._shape_env.hints), vectors, strict=True
        ):
            self._symbol_values.update(zip(indices, vector, strict=True))
        return self

    def canonicalize_size(self, size: Dim) -> Dim:
        """Returns the representative of all sizes that the guards make equal to `size`."""
        size = self._equivalence.get_representative(size)
        # JAX's tracing assumed that no symbolic size is 0, and that only a constant 1 broadcasts.
        if (hint := sizes.get_hint(size)) is not None and (hint <= 1 or size < 1):
            return int(size)
        return size

    def get_shape(self, atom: Atom) -> tuple[Dim, ...]:
        return tuple(map(self.canonicalize_size, get_aval(atom).shape))

    def get_type(self, atom: Atom) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.get_shape(atom), get_aval(atom).dtype)

    def get_padded_size(self, size: Dim) -> int:
        return sizes.get_upper_bound(self.canonicalize_size(size))

    def get_padded_shape(self, shape: Iterable[Dim]) -> tuple[int, ...]:
        return tuple(map(self.get_padded_size, shape))

    def compute_size(self, size: Dim) -> Array | int:
        """Returns the run-time value of `size`: a scalar of JAX's default dtype, or an int."""
        if not isinstance(size, SymbolicSize):
            return size
        indices = {i for monomial, _ in size.terms for i in monomial}
        values = {i: self._compute_symbol(i) for i in indices}
        return polynomials.evaluate_polynomial(size.terms, values)

    def compute_int32_size(self, size: Dim) -> Array:
        return jnp.asarray(self.compute_size(size)).astype(np.int32)

    def compute_dynamic_sizes(
        self, shape: Iterable[Dim], axes: Iterable[int] | None = None
    ) -> padding.DynamicSizes:
        """Returns the run-time size of each dynamic axis in `axes` (default: all), or None."""
        return tuple(
            self.compute_int32_size(n)
            if isinstance(n, SymbolicSize) and (axes is None or axis in axes)
            else None
            for axis, n in enumerate(map(self.canonicalize_size, shape))
        )

    def mask_padding(self, x: Array, atom: Atom, axes: Iterable[int], fill: ArrayLike) -> Array:
        """Returns `x`, the value of `atom`, with its padding along `axes` set to `fill`."""
        return padding.mask_padding(
            x, self.compute_dynamic_sizes(get_aval(atom).shape, list(axes)), fill
        )

    def bind_primitive(self, eqn: JaxprEqn, *operands: Array, **overrides: object) -> Any:  # noqa: ANN401
        """Applies the primitive of `eqn` to `operands`, with `overrides` for its parameters."""
        return eqn.primitive.bind(*operands, **eqn.params | overrides)

    def run(self, jaxpr: Jaxpr, *arguments: Array) -> list[Array]:
        env = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
        env.update(
            zip(jaxpr.invars, map(self._pad_to_bounds, jaxpr.invars, arguments), strict=True)
        )

        def read_atom(atom: Atom) -> Array:
            return atom.val if isinstance(atom, Literal) else env[atom]

        for eqn in jaxpr.eqns:
            with jax_internals.use_source_info(eqn):
                results = self._run_equation(eqn, list(map(read_atom, eqn.invars)))
                env.update(
                    zip(eqn.outvars, map(self._pad_to_bounds, eqn.outvars, results), strict=True)
                )
        return list(map(read_atom, jaxpr.outvars))

    def create_nested_padder(self) -> Self:
        """Returns a copy for a branch or loop body, whose unbacked symbols must not escape."""
        inner = copy.copy(self)
        inner._symbol_values = dict(self._symbol_values)
        return inner

    def _run_equation(self, eqn: JaxprEqn, operands: list[Array]) -> Sequence[Array]:
        name = eqn.primitive.name
        if name in _CALL_PRIMITIVES:
            return self.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], *operands)
        if not (symbolic_sizes := jax_internals.find_dimensions(eqn, SymbolicSize)):
            return _list_results(self.bind_primitive(eqn, *operands))
        try:
            if name not in _RULES:
                raise NotImplementedError("it has no padding rule")
            for var in eqn.outvars:
                self._check_padding_ratio(var)
            return _list_results(_RULES[name](self, eqn, *operands))
        except NotImplementedError as error:
            node = f"Node {str(eqn.source_info.name_stack).split('/jit(')[0]!r}"
            raise UnprovableError(f"{node} uses {name}: {error}", symbolic_sizes) from None

    def _pad_to_bounds(self, var: Var, x: Array) -> Array:
        return (
            padding.pad_to_shape(x, self.get_padded_shape(shape))
            if (shape := get_aval(var).shape)
            else x
        )

    def _check_padding_ratio(self, var: Var) -> None:
        shape = self.get_shape(var)
        padded_size = math.prod(self.get_padded_shape(shape))
        if padded_size * get_aval(var).dtype.itemsize <= _SMALL_ARRAY_BYTES:
            return
        hints = [hint for hint in map(sizes.get_hint, shape) if hint is not None]
        if len(shape) - len(hints) > 1:
            raise UnprovableError(f"the shape {list(shape)} has several unbacked sizes", shape)
        if len(hints) == len(shape) and padded_size > _MAX_PADDING_RATIO * math.prod(hints):
            raise ExcessivePaddingError(f"an array of shape {hints} would be mostly padding", shape)

    def _compute_symbol(self, index: int) -> Array:
        if index in self._symbol_values:
            return self._symbol_values[index]
        symbol = self._shape_env.symbols[index]
        return jnp.floor_divide(
            *(self.compute_size(self._shape_env.create_size(p)) for p in symbol.arguments)
        )


def get_aval(atom: Atom) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def _list_results(results: Results) -> Sequence[Array]:
    return results if isinstance(results, Sequence) else [results]


def pack_symbol_values(
    shape_env: ShapeEnv | ShapeConstraints, values: Sequence[float | None]
) -> list[np.ndarray]:
    """Returns the vectors that pass `values`, one for each symbol, from the host to the program."""
    return [
        np.array([values[i] for i in indices]) for indices in _group_host_symbols(shape_env, values)
    ]


def _group_host_symbols(
    shape_env: ShapeEnv | ShapeConstraints, values: Sequence[float | None]
) -> list[list[int]]:
    """Returns the indices of the integer symbols and of the float symbols, omitting an empty group.

    The program itself computes floor divisions and unbacked symbols.
    """
    indices = [i for i, s in enumerate(shape_env.symbols) if s.function is not operator.floordiv]
    groups = ([i for i in indices if isinstance(values[i], kind)] for kind in (int, float))
    return list(filter(None, groups))


@register_padding_rule("size")
def _pad_size(padder: DynamicPadder, eqn: JaxprEqn) -> Array:
    return lax.convert_element_type(
        padder.compute_size(eqn.params["size"]), padder.get_type(eqn.outvars[0]).dtype
    )


_truncate_p = Primitive("truncate")
_truncate_p.def_abstract_eval(lambda x, _, *, size: x.update(shape=(size, *x.shape[1:])))


def truncate_rows(shape_env: ShapeEnv, x: Array, count: Array, source: Array) -> Array:
    """Returns `x[:count]` for a traced `count`, with an unbacked symbol as its leading dimension.

    `count` must be a function of the array `source` alone: calls with the same `source` share a
    symbol.
    """
    return _truncate_p.bind(x, count, size=shape_env.create_unbacked_symbol(source, x.shape[0]))


@register_padding_rule("truncate")
def _pad_truncate(padder: DynamicPadder, eqn: JaxprEqn, x: Array, count: Array) -> Array:
    ((index,), _), *_ = eqn.params["size"].terms
    padder._symbol_values[index] = count.astype(jnp.result_type(int))
    return x
