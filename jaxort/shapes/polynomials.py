"""Polynomials with integer coefficients, whose variables are identified by index."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

Monomial = tuple[int, ...]  # The indices of the variables that it multiplies, in descending order.
Polynomial = tuple[tuple[Monomial, int], ...]  # Monomials and coefficients, the leading term first.
Bounds = tuple[int, int]  # The inclusive minimum and maximum.


class _Values(Protocol):
    def __getitem__(self, variable: int, /) -> Any: ...  # noqa: ANN401


def collect_terms(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    """Returns the canonical sum of `terms`: sorted, with like terms merged and zeros dropped."""
    totals: dict[Monomial, int] = collections.defaultdict(int)
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    return tuple(sorted(((m, c) for m, c in totals.items() if c), reverse=True))


def from_constant(value: int) -> Polynomial:
    return collect_terms([((), value)])


def negate_polynomial(p: Polynomial) -> Polynomial:
    return tuple((monomial, -coefficient) for monomial, coefficient in p)


def multiply_polynomials(p: Polynomial, q: Polynomial) -> Polynomial:
    return collect_terms((tuple(sorted(m + n, reverse=True)), a * b) for m, a in p for n, b in q)


def divide_polynomials(p: Polynomial, q: Polynomial) -> Polynomial | None:
    """Returns `p / q`, or None if the division leaves a remainder."""
    quotient: Polynomial = ()
    divisor, scale = collections.Counter(q[0][0]), q[0][1]
    while p:
        factors, coefficient = collections.Counter(p[0][0]), p[0][1]
        if coefficient % scale or not factors >= divisor:
            return None
        term = ((tuple((factors - divisor).elements()), coefficient // scale),)
        quotient, p = (
            quotient + term,
            collect_terms(p + negate_polynomial(multiply_polynomials(term, q))),
        )
    return quotient


def evaluate_polynomial(p: Polynomial, values: _Values) -> Any:  # noqa: ANN401
    """Returns `p` at `values`, which are Python numbers or JAX scalars, indexed by variable."""
    total = 0  # This runs for each new shape, and loops are 3 times faster than generators.
    for monomial, term in p:
        for i in monomial:
            term = term * values[i]
        total = total + term
    return total


def compute_bounds(p: Polynomial, ranges: Sequence[Bounds]) -> Bounds:
    """Returns bounds on `p`, by interval arithmetic on the `ranges` of its variables.

    They are tight if all occurrences of a variable change `p` in the same direction.
    """
    low = high = 0
    for monomial, coefficient in p:
        term_bounds: Bounds = coefficient, coefficient
        for i in monomial:
            products = [a * b for a in term_bounds for b in ranges[i]]
            term_bounds = min(products), max(products)
        low, high = low + term_bounds[0], high + term_bounds[1]
    return low, high
