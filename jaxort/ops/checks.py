"""Run-time checks of values, such as indices.

In a program that jaxort compiles, all checks reduce to one status of three integers. The first is
the 1-based index of the message of the first check that failed, or 0. The other two are formatted
into that message.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from jaxort import errors, jax_internals
from jaxort.shapes import sizes

type Message = tuple[str, str]  # The node's label, and a format string.


@dataclasses.dataclass(frozen=True, eq=False)
class CheckCollector:
    """The checks of one trace. A branch or a loop body has its own, which shares `messages`."""

    messages: list[Message] = dataclasses.field(default_factory=list)
    statuses: list[jax.Array] = dataclasses.field(default_factory=list)

    def compute_status(self) -> jax.Array:
        """Returns the status of the first check that fails."""
        return functools.reduce(
            lambda later, earlier: merge_statuses(earlier, later),
            reversed(self.statuses),
            make_passing_status(),
        )


def add_check(
    collector: CheckCollector | None,
    condition: ArrayLike,
    message: Message,
    *values: ArrayLike | sizes.Dim,
) -> None:
    """Raises at once if `condition` is concrete and false.

    A traced `condition` goes to `collector`. Without one, only `checkify` evaluates it.
    """
    if not isinstance(condition, jax.core.Tracer):
        if not condition:
            raise _make_error(message, values)
        return
    scalars = (n.dimension_as_value() if isinstance(n, sizes.SymbolicSize) else n for n in values)
    numbers = [jnp.asarray(n).astype(int) for n in scalars]
    if collector is None:
        _check_p.bind(condition, *numbers, message=message)
        return
    collector.messages.append(message)
    code = jnp.where(condition, 0, len(collector.messages))
    collector.statuses.append(jnp.stack([code, *numbers]))


def make_passing_status() -> jax.Array:
    return jnp.zeros(3, int)


def merge_statuses(earlier: jax.Array, later: jax.Array) -> jax.Array:
    return jnp.where(earlier[0] != 0, earlier, later)


def raise_for_status(status: ArrayLike, messages: Sequence[Message]) -> None:
    code, *values = np.asarray(status).tolist()
    if code:
        raise _make_error(messages[code - 1], values)


def _make_error(message: Message, values: Sequence[object]) -> errors.BadValue:
    node, template = message
    return errors.BadValue(f"{node}: {template.format(*values)}")


def _check_with_checkify(condition: jax.Array, *numbers: jax.Array, message: Message) -> None:
    node, template = message
    escaped = node.replace("{", "{{").replace("}", "}}")
    checkify.check(condition, f"{escaped}: {template}", *numbers[: template.count("{}")])


def _batch_check(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, message: Message
) -> tuple[list[jax.Array], list[int]]:
    """Checks the first element of the batch that fails, if any does."""
    first = 0 if axes[0] is None else lax.argmin(operands[0].astype(np.int8), 0, np.int32)
    selected = (x if axis is None else x[first] for x, axis in zip(operands, axes, strict=True))
    return _check_p.bind(*selected, message=message), []


# Unlike `checkify.debug_check` it has no effect, which would slow each call of the caller's `jit`.
_check_p = Primitive("jaxort_check")
_check_p.multiple_results = True
_check_p.def_impl(lambda *_, message: [])
_check_p.def_abstract_eval(lambda *_, message: [])
mlir.register_lowering(_check_p, lambda *_, message: [])
batching.primitive_batchers[_check_p] = _batch_check
jax_internals.register_check(_check_p, _check_with_checkify)
