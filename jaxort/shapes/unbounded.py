"""Chooses the symbols for a trace that is to serve every size, with no bucket."""

from collections.abc import Container, Hashable, Sequence

from jaxort.shapes.buckets import SizeInfo
from jaxort.shapes.sizes import Dim, ShapeEnv, get_open_bounds


def is_expected_to_vary(info: SizeInfo, size: int) -> bool:
    """Whether the model leaves the size open. An unnamed 0 or 1 is taken to be structural."""
    return isinstance(info.declared, str) or (info.declared is None and size > 1)


def create_unbounded_sizes(
    shape_env: ShapeEnv,
    input_sizes: Sequence[int],
    previous_calls: Sequence[Sequence[int]],
    infos: Sequence[SizeInfo],
    specialized: Container[int] = (),
) -> list[Dim]:
    """Returns `input_sizes`, with a symbol for each that has varied or is expected to.

    Sizes share a symbol if they have the same declared name and have always been equal. Any other
    relation that the model needs becomes a guard.
    """
    symbols: dict[Hashable, Dim] = {}
    result: list[Dim] = []
    for position, history in enumerate(zip(input_sizes, *previous_calls, strict=True)):
        info, hint = infos[position], history[0]
        if position in specialized or not (
            len(set(history)) > 1 or is_expected_to_vary(info, hint)
        ):
            result.append(hint)
            continue
        if (key := (info.declared, history)) not in symbols:
            bounds = get_open_bounds(history)
            symbols[key] = shape_env.create_symbol(info.name, position, hint, bounds)
        result.append(symbols[key])
    return result


def vary_open_sizes(input_sizes: Sequence[int], infos: Sequence[SizeInfo]) -> list[int]:
    """Returns the sizes of an imaginary earlier call, in which each open size was different.

    Equal sizes stay equal, and no other relation between sizes survives.
    """
    return [
        size + 2**32 * 3 ** input_sizes.index(size) * is_expected_to_vary(info, size)
        for size, info in zip(input_sizes, infos, strict=True)
    ]
