"""The constraints that a call's input sizes must satisfy to reuse a trace."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Self

from jaxort.shapes import polynomials, sizes
from jaxort.shapes.polynomials import Bounds, Polynomial
from jaxort.shapes.sizes import Dim, Guard, ShapeEnv, Symbol

_RELATION_SYMBOLS: Mapping[object, str] = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.ge: ">=",
    operator.lt: "<",
}


@dataclasses.dataclass(frozen=True)
class ShapeConstraints:
    """The symbols, bounds and guards of a finished `ShapeEnv`, in a picklable form."""

    input_expressions: tuple[Polynomial, ...]  # The expression that each input size must equal.
    symbols: tuple[Symbol, ...]
    ranges: tuple[Bounds, ...]
    is_backed: tuple[bool, ...]  # Whether a symbol's value is known before the program runs.
    guards: Mapping[Guard, str]

    @classmethod
    def from_shape_env(cls, shape_env: ShapeEnv, input_sizes: Sequence[Dim]) -> Self:
        return cls(
            tuple(map(sizes.get_terms, input_sizes)),
            tuple(shape_env.symbols),
            tuple(shape_env.ranges),
            tuple(value is not None for value in shape_env.hints),
            dict(shape_env.guards),
        )

    @property
    def input_symbol_count(self) -> int:
        return sum(symbol.position is not None for symbol in self.symbols)

    def match_sizes(self, input_sizes: Sequence[int]) -> list[int | None] | None:
        """Returns each symbol's value for `input_sizes`, or None if a constraint is violated."""
        values = self.evaluate_symbols(input_sizes)
        return None if values is None or self._find_failed_guard(values) else values

    def find_violation(self, input_sizes: Sequence[int]) -> str | None:
        """Describes the first guard that `input_sizes` violate, if they are within the bounds."""
        values = self.evaluate_symbols(input_sizes)
        guard = None if values is None else self._find_failed_guard(values)
        return None if guard is None else self._describe_guard(guard)

    def describe_specializations(self) -> str:
        """Describes each guard that specializes a size to a single value."""
        return "".join(
            [
                f" {self._describe_guard(guard)}, which specializes it."
                for guard in self.guards
                if guard.relation is operator.eq and sum(bool(m) for m, _ in guard.difference) == 1
            ]
        )

    def __str__(self) -> str:
        pairs = zip(self.symbols, self.ranges, strict=True)
        descriptions = [
            f"{s.name} from {a} to {b}" for s, (a, b) in pairs if s.position is not None
        ]
        return ", ".join(descriptions) or "exactly these shapes"

    def evaluate_symbols(self, input_sizes: Sequence[int]) -> list[int | None] | None:
        """Returns the same as `match_sizes`, but does not check the guards."""
        values: list[int | None] = []
        for symbol, (low, high), is_on_host in zip(
            self.symbols, self.ranges, self.is_backed, strict=True
        ):
            if not is_on_host:
                values.append(None)
                continue
            if symbol.function is None:
                value = input_sizes[symbol.position or 0]
            else:
                arguments = [polynomials.evaluate_polynomial(p, values) for p in symbol.arguments]
                value = symbol.function(*arguments)
            is_bounded = low == high or not isinstance(value, float)
            if is_bounded and not low <= value <= high:
                return None
            values.append(value)
        expected = {
            p: polynomials.evaluate_polynomial(p, values) for p in set(self.input_expressions)
        }
        return (
            values if [expected[p] for p in self.input_expressions] == list(input_sizes) else None
        )

    def _find_failed_guard(self, values: Sequence[int | None]) -> Guard | None:
        for guard in self.guards:
            if not guard.relation(polynomials.evaluate_polynomial(guard.difference, values), 0):
                return guard
        return None

    def _describe_guard(self, guard: Guard) -> str:
        difference = sizes.format_polynomial(guard.difference, self.symbols)
        relation = _RELATION_SYMBOLS[guard.relation]
        return f"{self.guards[guard] or 'A shape'} needs {difference} {relation} 0"
