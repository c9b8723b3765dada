"""Chooses which of a call's input sizes are symbolic, and the bounds of each."""

import dataclasses
from collections.abc import Container, Sequence

from jaxort.shapes.polynomials import Bounds
from jaxort.shapes.sizes import Dim, ShapeEnv, SymbolicSize

_MIN_BUCKET_BOUND = 32


@dataclasses.dataclass(frozen=True)
class SizeInfo:
    """Describes an input size of a call: an array's dimension, or a value that decides a shape."""

    name: str
    is_batch: bool = False  # Batch padding multiplies all the work, so its buckets start small.
    declared: int | str | None = None  # What the model says of it: a value, a name, or nothing.


def get_bucket(size: int, *, with_headroom: bool) -> Bounds:
    """Returns the bounds of the bucket that contains `size`, which ends at a power of two.

    0 and 1 have buckets of their own, because they change the semantics of a shape. With
    `with_headroom`, the other sizes up to `_MIN_BUCKET_BOUND` share one bucket, which starts at 1.
    """
    if size < 0:
        low, high = get_bucket(-size, with_headroom=with_headroom)
        return -high, -low
    if size <= 1:
        return size, size
    if with_headroom and size <= _MIN_BUCKET_BOUND:
        return 1, _MIN_BUCKET_BOUND
    high = 1 << (size - 1).bit_length()
    return high // 2 + 1, high


def get_bucket_key(input_sizes: Sequence[int]) -> tuple[Bounds, ...]:
    """Returns a key that is equal for the calls whose sizes are all in the same buckets."""
    return tuple(get_bucket(size, with_headroom=False) for size in input_sizes)


def create_symbolic_sizes(
    shape_env: ShapeEnv,
    input_sizes: Sequence[int],
    previous_calls: Sequence[Sequence[int]],
    roles: Sequence[SizeInfo],
    *,
    specialized: Container[int] = (),
    with_headroom: bool = True,
) -> list[Dim]:
    """Returns `input_sizes`, with a symbolic size for each that differed in `previous_calls`.

    Sizes that have always been equal share a symbol. A size that has always been another plus a
    constant, or the sum of two others, as an attention mask's length is, reuses their symbols. The
    names that exporters give to axes do not reliably indicate these relations. The sizes at the
    positions in `specialized` stay concrete.
    """
    histories = list(zip(input_sizes, *previous_calls, strict=True))
    positions_by_history: dict[tuple[int, ...], list[int]] = {}
    for position, history in enumerate(histories):
        positions_by_history.setdefault(history, []).append(position)

    dims: dict[tuple[int, ...], Dim] = {}
    for history in sorted(
        positions_by_history, key=lambda history: (abs(history[0]), sum(history))
    ):
        hint, positions = history[0], positions_by_history[history]
        is_batch = any(roles[position].is_batch for position in positions)
        low, high = get_bucket(hint, with_headroom=with_headroom and not is_batch)
        if len(set(history)) == 1 or abs(hint) <= 1 or positions[0] in specialized:
            dims[history] = hint
        elif (size := _match_sum(history, dims)) is not None:
            dims[history] = size
        elif low == high:
            dims[history] = hint
        else:
            name = roles[positions[0]].name
            dims[history] = shape_env.create_symbol(name, positions[0], hint, (low, high))
    return [dims[history] for history in histories]


def _match_sum(history: tuple[int, ...], dims: dict[tuple[int, ...], Dim]) -> Dim | None:
    """Returns a symbolic size in `dims` plus a constant or another size, if that has `history`."""
    for other_history, size in dims.items():
        difference = tuple(a - b for a, b in zip(history, other_history, strict=True))
        if isinstance(size, SymbolicSize) and (len(set(difference)) == 1 or difference in dims):
            return size + dims.get(difference, difference[0])
    return None
