"""Symbolic sizes, which represent a range of values while a function is traced.

A size has a hint: its value in the call that is being traced. A comparison that the bounds do not
decide is evaluated on the hint and adds a guard, so that the trace is valid for exactly those calls
in which the comparison has the same result.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxort import jax_internals
from jaxort.shapes import polynomials
from jaxort.shapes.polynomials import Bounds, Polynomial
from jaxort.typing import Array

type Dim = int | SymbolicSize

_MAX_NAME_LENGTH = 80
_OPEN_BOUND = 2**24  # A larger bound would overflow a model's shape arithmetic in float32.
_MAX_DERIVED_ARGUMENTS = 8  # Estimating a derived symbol's bounds takes up to 2^8 evaluations.


class UnprovableError(Exception):
    """The function cannot be traced or padded unless `sizes` are specialized."""

    def __init__(self, reason: str, sizes: Iterable[Dim]) -> None:
        super().__init__(reason)
        self.sizes = [size for size in sizes if isinstance(size, SymbolicSize)]


@dataclasses.dataclass(frozen=True)
class Symbol:
    """A variable of the polynomials in a `ShapeEnv`. There are three kinds.

    An input symbol is the value at `position` in a call's input sizes. A derived symbol is
    `function` applied to `arguments`, which are polynomials in earlier symbols. An unbacked symbol
    has neither a position nor a function: the program computes it from data, so it has no hint and
    cannot be guarded.
    """

    name: str
    position: int | None = None
    function: Callable[..., Any] | None = None
    arguments: tuple[Polynomial, ...] = ()


class Guard(NamedTuple):
    """The condition `relation(difference, 0)`, which a call must satisfy to reuse a trace."""

    difference: Polynomial
    relation: Callable[[int, int], bool]


class ShapeEnv:
    """The symbols of one trace, and the guards on them. Leaving its `with` block ends the trace.

    Attributes:
        symbols: The symbols in order of creation. A monomial holds indices into this list.
        ranges: The bounds of each symbol.
        hints: The hint of each symbol, or None if it depends on an unbacked symbol.
        guards: Maps each guard to the value that `current_node` had when it was added.
        equalities: The pairs of sizes that a guard requires to be equal.
        current_node: The label of the node that is being traced. The caller sets it.
        is_size_oblivious: JAX is told that no symbolic size is 0 or 1, whatever its hint. Such a
            trace is valid for those values too, if it runs on arrays of their true shapes.
        needs_no_equality: JAX is told that all symbolic sizes differ: see `assume_distinct`.
    """

    def __init__(self, *, is_size_oblivious: bool = False) -> None:
        self.is_size_oblivious = is_size_oblivious
        self.symbols: list[Symbol] = []
        self.ranges: list[Bounds] = []
        self.hints: list[int | None] = []
        self.guards: dict[Guard, str] = {}
        self.equalities: list[tuple[Dim, Dim]] = []
        self._symbol_cache: dict[Hashable, Dim] = {}
        self._unbacked_sources: list[object] = []  # Kept alive, since their ids are cache keys.
        self._thread_id: int | None = threading.get_ident()
        self.current_node = ""
        self.needs_no_equality = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread_id = None
        self._unbacked_sources.clear()

    @property
    def is_active(self) -> bool:
        """Whether the trace is in progress, and on the calling thread."""
        return self._thread_id == threading.get_ident()

    def create_symbol(self, name: str, position: int, hint: int, bounds: Bounds) -> "SymbolicSize":
        """Returns a new input symbol for the value at `position` in a call's input sizes."""
        return self._add_symbol(Symbol(name, position), hint, bounds)

    def create_unbacked_symbol(self, source: object, max_size: Dim) -> Dim:
        """Returns the unbacked symbol for the array `source`, which is from 0 to `max_size`."""
        if id(source) not in self._symbol_cache:
            self._unbacked_sources.append(source)
            self._symbol_cache[id(source)] = self._add_symbol(
                Symbol("count"), None, (0, get_upper_bound(max_size))
            )
        return self._symbol_cache[id(source)]

    def create_derived_symbol(
        self, name: str, function: Callable[..., Any], *arguments: Dim
    ) -> Dim:
        """Returns a symbol for `function(*arguments)`, or an int if its bounds are equal.

        The bounds are estimated from the extreme values of `arguments`, and are checked in each
        call.
        """
        symbol = Symbol(name, None, function, tuple(map(get_terms, arguments)))
        if symbol not in self._symbol_cache:
            hints = list(map(get_hint, arguments))
            if len(hints) > _MAX_DERIVED_ARGUMENTS or (
                None in hints and function is not operator.floordiv
            ):
                raise UnprovableError(f"{name} has no known bounds", arguments)
            hint = None if None in hints else function(*hints)
            corners = itertools.product(*(set(get_bounds(x)) for x in arguments))
            samples = list(itertools.starmap(function, corners))
            if hint is not None:
                samples.append(hint)
            bounds = min(samples), max(samples)
            is_opaque = function not in (operator.floordiv, min, max) and bounds[0] < bounds[1]
            if self.is_size_oblivious and is_opaque and isinstance(hint, int):
                bounds = get_open_bounds([hint])  # Such distant corners say little.
            size = self._add_symbol(symbol, hint, bounds)
            self._symbol_cache[symbol] = samples[0] if bounds[0] == bounds[1] else size
        return self._symbol_cache[symbol]

    def get_free_symbols(self, sizes: Iterable[Dim]) -> list[Symbol]:
        """Returns the input symbols and unbacked symbols that `sizes` depend on."""
        indices = {i for size in sizes for monomial, _ in get_terms(size) for i in monomial}
        for index in reversed(range(len(self.symbols))):
            if index in indices:
                indices.update(i for p in self.symbols[index].arguments for m, _ in p for i in m)
        return [self.symbols[i] for i in sorted(indices) if self.symbols[i].function is None]

    def create_size(self, terms: Polynomial) -> Dim:
        """Returns the size for the polynomial `terms`, which is an int if that is constant."""
        return (
            SymbolicSize(self, terms)
            if terms and terms[0][0]
            else polynomials.evaluate_polynomial(terms, ())
        )

    def _add_symbol(self, symbol: Symbol, hint: int | None, bounds: Bounds) -> "SymbolicSize":
        if len(symbol.name) > _MAX_NAME_LENGTH:  # Names of derived symbols double as they nest.
            symbol = dataclasses.replace(symbol, name=f"{symbol.name[:_MAX_NAME_LENGTH]}...")
        self.symbols.append(symbol)
        self.hints.append(hint)
        self.ranges.append(bounds)
        return SymbolicSize(self, (((len(self.symbols) - 1,), 1),))


def _wrap_binary_operator[T](
    method: Callable[["SymbolicSize", Dim], T],
) -> Callable[["SymbolicSize", Dim], T]:
    """Wraps a binary operator so that an array or float operand converts the size to an array."""

    @functools.wraps(method)
    def dispatch_operator(size: "SymbolicSize", other: object) -> T:
        if isinstance(other, SymbolicSize):
            return method(size, other)
        if isinstance(other, int | np.integer):
            return method(size, int(other))
        return getattr(size.dimension_as_value(), method.__name__)(other)

    return dispatch_operator


class SymbolicSize:
    """A polynomial in the symbols of a `ShapeEnv`, which JAX accepts as a dimension."""

    __array_priority__ = 1000  # NumPy scalars then defer to this class's reflected operators.

    def __init__(self, shape_env: ShapeEnv, terms: Polynomial) -> None:
        self.shape_env, self.terms = shape_env, terms

    @_wrap_binary_operator
    def __add__(self, other: Dim) -> Dim:
        return self.shape_env.create_size(polynomials.collect_terms(self.terms + get_terms(other)))

    @_wrap_binary_operator
    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    @_wrap_binary_operator
    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    @_wrap_binary_operator
    def __mul__(self, other: Dim) -> Dim:
        return self.shape_env.create_size(
            polynomials.multiply_polynomials(self.terms, get_terms(other))
        )

    @_wrap_binary_operator
    def __floordiv__(self, other: Dim) -> Dim:
        return _compute_floor_quotient(self.shape_env, self, other)

    @_wrap_binary_operator
    def __rfloordiv__(self, other: Dim) -> Dim:
        return _compute_floor_quotient(self.shape_env, other, self)

    @_wrap_binary_operator
    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    @_wrap_binary_operator
    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return SymbolicSize(self.shape_env, polynomials.negate_polynomial(self.terms))

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __rdivmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return other // self, other % self

    def __truediv__(self, other: "Dim | ArrayLike") -> jax.Array:
        return self.dimension_as_value() / other

    def __rtruediv__(self, other: "Dim | float | jax.Array") -> jax.Array:
        return other / self.dimension_as_value()

    @_wrap_binary_operator
    def __ge__(self, other: Dim) -> bool:
        return _evaluate_non_negative(self - other)

    @_wrap_binary_operator
    def __gt__(self, other: Dim) -> bool:
        return _evaluate_non_negative(self - other - 1)

    @_wrap_binary_operator
    def __le__(self, other: Dim) -> bool:
        return _evaluate_non_negative(other - self)

    @_wrap_binary_operator
    def __lt__(self, other: Dim) -> bool:
        return _evaluate_non_negative(other - self - 1)

    def __eq__(self, other: object) -> bool:
        if (
            isinstance(other, SymbolicSize)
            and other.shape_env is self.shape_env
            and other.terms == self.terms
        ):
            return True
        # JAX's caches compare sizes from finished traces, and from other threads' traces.
        if not self.shape_env.is_active:
            return False
        if isinstance(other, SymbolicSize):
            return other.shape_env is self.shape_env and _evaluate_equality(self, other)
        return isinstance(other, int | np.integer) and _evaluate_equality(self, int(other))

    def __hash__(self) -> int:
        return hash((id(self.shape_env), self.terms))

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        """Specializes the size to its hint."""
        hint = _require_hint(self)
        _evaluate_equality(self, hint)
        return hint

    def __float__(self) -> float:
        return float(int(self))

    def __repr__(self) -> str:
        return format_polynomial(self.terms, self.shape_env.symbols)

    def max(self, other: Dim) -> Dim:
        if _needs_run_time_comparison(self, other):
            return self.shape_env.create_derived_symbol(f"max({self}, {other})", max, self, other)
        is_greater = get_upper_bound(self - other) > 0 and _evaluate_non_negative(
            self - other, strict=True
        )
        return self if is_greater else other

    def min(self, other: Dim) -> Dim:
        if _needs_run_time_comparison(self, other):
            return self.shape_env.create_derived_symbol(f"min({self}, {other})", min, self, other)
        is_less = get_upper_bound(other - self) > 0 and _evaluate_non_negative(
            other - self, strict=True
        )
        return self if is_less else other

    rmax, rmin = max, min  # noqa: A003

    def dimension_as_value(self) -> jax.Array:
        return size_p.bind(size=self)

    __jax_array__ = dimension_as_value


size_p = Primitive("size")
size_p.def_abstract_eval(lambda *, size: jax.typeof(0.0 if is_float(size) else 0))
jax_internals.register_dimension(SymbolicSize)


def get_terms(size: Dim) -> Polynomial:
    return size.terms if isinstance(size, SymbolicSize) else polynomials.from_constant(int(size))


def get_bounds(size: Dim) -> Bounds:
    if not isinstance(size, SymbolicSize):
        return size, size
    return polynomials.compute_bounds(size.terms, size.shape_env.ranges)


def get_open_bounds(values: Sequence[int]) -> Bounds:
    """Returns bounds far beyond `values`, which admit 0 or negative values only if those do."""
    limit = max(_OPEN_BOUND, *(4 * abs(value) for value in values))
    return -limit if min(values) < 0 else min(*values, 1), limit


def get_upper_bound(size: Dim) -> int:
    return get_bounds(size)[1]


def get_hint(size: Dim) -> int | None:
    """Returns the hint of `size` without adding a guard, or None if `size` is unbacked.

    The hint is a float if `is_float(size)`.
    """
    if not isinstance(size, SymbolicSize):
        return size
    hints = size.shape_env.hints
    is_backed = all(hints[i] is not None for monomial, _ in size.terms for i in monomial)
    return polynomials.evaluate_polynomial(size.terms, hints) if is_backed else None


def is_float(size: Dim) -> bool:
    """Returns whether `size` is a float-valued derived symbol, which supports no arithmetic."""
    return isinstance(get_hint(size), float)


def is_integral(number: Dim | float) -> bool:
    return not is_float(number) if isinstance(number, SymbolicSize) else number % 1 == 0


def apply_on_host(name: str, function: Callable[..., Any], *arguments: Dim | float | None) -> Any:  # noqa: ANN401
    """Returns `function(*arguments)`, as a derived symbol if any argument is symbolic.

    The host evaluates that symbol in each call. `function` must be hashable and picklable, and must
    return a Python number.
    """
    symbolic = list(dict.fromkeys(n for n in arguments if isinstance(n, SymbolicSize)))
    if not symbolic:
        return function(*arguments)
    placeholders = {size: _Placeholder(i) for i, size in enumerate(symbolic)}
    template = tuple(placeholders[n] if isinstance(n, SymbolicSize) else n for n in arguments)
    label = f"{name}({', '.join(map(str, symbolic))})"
    return symbolic[0].shape_env.create_derived_symbol(
        label, _PartialFunction(function, template), *symbolic
    )


class _Placeholder(NamedTuple):
    argument_index: int


@dataclasses.dataclass(frozen=True)
class _PartialFunction:
    """A function with some arguments bound. Unlike `functools.partial`, it compares by value."""

    function: Callable[..., Any]
    arguments: tuple[_Placeholder | float | None, ...]

    def __call__(self, *values: float) -> float:
        arguments = (
            values[x.argument_index] if isinstance(x, _Placeholder) else x for x in self.arguments
        )
        return self.function(*arguments)


def has_symbolic_size(sizes: Iterable[object]) -> bool:
    return any(isinstance(size, SymbolicSize) for size in sizes)


def is_empty(x: Array) -> bool:
    """Returns whether `x` has no elements in every call that the trace is valid for."""
    return any(get_hint(size) == 0 and not _is_oblivious(size) and size == 0 for size in x.shape)


@contextlib.contextmanager
def assume_distinct(*dims: object) -> Iterator[None]:
    """A context for a primitive that compares its result's shape with its operand's, needlessly.

    Without it, a pad that happens to be empty in the traced call would be guarded to stay so.
    """
    shape_envs = {n.shape_env for n in dims if isinstance(n, SymbolicSize)}
    for shape_env in shape_envs:
        shape_env.needs_no_equality = True
    try:
        yield
    finally:
        for shape_env in shape_envs:
            shape_env.needs_no_equality = False


def _needs_run_time_comparison(size: SymbolicSize, other: Dim) -> bool:
    """Whether a minimum or maximum should become a symbol. In a bucket, a guard pads less."""
    low, high = get_bounds(difference := size - other)
    return _is_oblivious(size) and low < 0 < high and get_hint(difference) is not None


def _is_oblivious(size: Dim) -> bool:
    return isinstance(size, SymbolicSize) and size.shape_env.is_size_oblivious


def format_polynomial(terms: Polynomial, symbols: Sequence[Symbol]) -> str:
    def format_term(monomial: Sequence[int], coefficient: int) -> str:
        factors = [str(coefficient)] * (coefficient != 1 or not monomial)
        return " * ".join([*factors, *(symbols[i].name for i in monomial)])

    return (
        " + ".join(itertools.starmap(format_term, terms))
        .replace("+ -", "- ")
        .replace("- 1 * ", "- ")
    )


def _require_hint(size: Dim) -> int:
    if not isinstance(hint := get_hint(size), int):
        raise UnprovableError(f"the concrete value of {size} is required", [size])
    return hint


def _add_guard(difference: SymbolicSize, relation: Callable[[int, int], bool]) -> None:
    shape_env = difference.shape_env
    shape_env.guards.setdefault(Guard(difference.terms, relation), shape_env.current_node)


def _evaluate_non_negative(difference: Dim, *, strict: bool = False) -> bool:
    """Returns `difference >= 0`, and adds a guard unless the bounds decide it.

    In JAX's own comparisons an unbacked symbol counts as positive, unless `strict` is set.
    """
    low, high = get_bounds(difference)
    if not isinstance(difference, SymbolicSize) or low >= 0 or high < 0:
        return low >= 0
    shape_env, is_unbacked = difference.shape_env, get_hint(difference) is None
    is_oblivious = shape_env.is_size_oblivious
    if (is_unbacked or is_oblivious) and not strict and jax_internals.is_caller_jax():
        # JAX checks that axes are not empty, but traces the same code for those that may be.
        pairs = zip(shape_env.ranges, shape_env.hints, strict=True)
        ranges = [
            (low or 1, high) if hint is None or is_oblivious else (low, high)
            for (low, high), hint in pairs
        ]
        low, high = polynomials.compute_bounds(difference.terms, ranges)
        if low >= 0 or high < 0:
            return low >= 0
    result = _require_hint(difference) >= 0
    _add_guard(difference, operator.ge if result else operator.lt)
    return result


def _evaluate_equality(size: SymbolicSize, other: Dim) -> bool:
    """Returns `size == other`, and adds a guard unless the bounds decide it.

    The result depends on the caller. Operators branch on `n == 1`, so they need a guard for either
    result: a structural comparison would silently compile the wrong branch. JAX remains correct
    when sizes that may be equal compare unequal, so it gets False without a guard. Guarding its
    comparisons too would split each bucket into several programs, and would fail for unbacked
    symbols. JAX applies `==` both in `definitely_equal` and directly, so only the calling frame
    identifies its comparisons.
    """
    low, high = get_bounds(difference := size - other)
    if not isinstance(difference, SymbolicSize):
        return difference == 0
    if not low <= 0 <= high:
        return False
    is_special_case = size.shape_env.is_size_oblivious and (
        size.shape_env.needs_no_equality or (isinstance(other, int) and other in (0, 1))
    )
    if (is_special_case or get_hint(difference) != 0) and jax_internals.is_caller_jax():
        return False
    result = _require_hint(difference) == 0
    _add_guard(difference, operator.eq if result else operator.ne)
    if result:
        size.shape_env.equalities.append((size, other))
    return result


def _match_quotient_plus_constant(size: SymbolicSize) -> tuple[Dim, int, int] | None:
    """Returns `(n, a, c)` if `size` is `n // a + c` for the constants `a` and `c`."""
    (monomial, coefficient), *rest = size.terms
    if coefficient != 1 or len(monomial) != 1 or any(other for other, _ in rest):
        return None
    symbol = size.shape_env.symbols[monomial[0]]
    if symbol.function is not operator.floordiv:
        return None
    numerator, divisor = map(size.shape_env.create_size, symbol.arguments)
    return (numerator, divisor, sum(c for _, c in rest)) if isinstance(divisor, int) else None


def _compute_floor_quotient(shape_env: ShapeEnv, dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, SymbolicSize):
        quotient = polynomials.divide_polynomials(get_terms(dividend), divisor.terms)
        if quotient is not None and (get_hint(divisor) is None or divisor):
            return shape_env.create_size(quotient)
        if _is_oblivious(divisor) and get_hint(divisor) is not None and divisor >= 1:
            divisor = divisor.max(1)
        if get_bounds(divisor)[0] <= 0:
            return dividend // int(divisor)
        return shape_env.create_derived_symbol(
            f"({dividend}) // ({divisor})", operator.floordiv, dividend, divisor
        )
    assert isinstance(dividend, SymbolicSize)
    if divisor < 0:
        return -dividend // -divisor
    if divisor > 1 and (inner := _match_quotient_plus_constant(dividend)):
        numerator, inner_divisor, constant = inner
        return (numerator + constant * inner_divisor) // (inner_divisor * divisor)
    exact_terms = tuple((m, c // divisor) for m, c in dividend.terms if not m or c % divisor == 0)
    remainder = dividend - shape_env.create_size(polynomials.collect_terms(exact_terms)) * divisor
    if not isinstance(remainder, SymbolicSize):
        return shape_env.create_size(polynomials.collect_terms(exact_terms))
    common_factor = math.gcd(divisor, *(c for monomial, c in remainder.terms if monomial))
    remainder = shape_env.create_size(
        polynomials.collect_terms((m, c // common_factor) for m, c in remainder.terms)
    )
    divisor //= common_factor
    inexact_quotient = shape_env.create_derived_symbol(
        f"({remainder}) // {divisor}", operator.floordiv, remainder, divisor
    )
    return shape_env.create_size(polynomials.collect_terms(exact_terms)) + inexact_quotient
