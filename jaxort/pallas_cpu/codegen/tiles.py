"""Arrays held in vector registers, and the shuffles that rearrange them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxort.pallas_cpu.codegen.builder import (
    Builder,
    UnsupportedError,
    Value,
    broadcast_constant,
    get_llvm_type,
)

MAX_TILE_SIZE = 8192

_Lane = tuple[Value, int]


@dataclasses.dataclass(frozen=True)
class Tile:
    """An array's elements in row-major order, as vectors with the sizes of `get_vector_sizes`."""

    shape: tuple[int, ...]
    vectors: Sequence[Value]

    @property
    def dtype(self) -> np.dtype:
        return self.vectors[0].dtype

    @property
    def scalar(self) -> Value:
        if self.shape:
            raise UnsupportedError(f"an index must be a scalar, not an array of shape {self.shape}")
        return self.vectors[0]


def split_into_powers_of_two(length: int) -> list[int]:
    """Returns powers of two that sum to `length`. LLVM splits other vectors at every branch."""
    return [1 << bit for bit in reversed(range(length.bit_length())) if length >> bit & 1]


def get_vector_sizes(shape: tuple[int, ...]) -> list[int]:
    if not 0 < math.prod(shape) <= MAX_TILE_SIZE:
        raise UnsupportedError(
            f"a value of shape {shape} does not fit in registers, which hold 1 to "
            f"{MAX_TILE_SIZE} elements: loop over slices of the reference"
        )
    return split_into_powers_of_two(shape[-1] if shape else 1) * math.prod(shape[:-1])


def broadcast_scalar(b: Builder, scalar: Value, lanes: int) -> Value:
    if lanes == 1 or scalar.is_constant:
        return broadcast_constant(scalar, lanes)
    return dataclasses.replace(_gather_lanes(b, [(scalar, 0)] * lanes), bounds=scalar.bounds)


def reshape_vectors(b: Builder, vectors: Sequence[Value], sizes: Sequence[int]) -> list[Value]:
    """Returns the elements of `vectors` in the same order, as vectors of `sizes` lanes."""
    lanes = iter(_list_lanes(vectors))
    return [_gather_lanes(b, list(itertools.islice(lanes, size))) for size in sizes]


def permute_elements(b: Builder, numpy_function: Callable[..., np.ndarray], *tiles: Tile) -> Tile:
    """Applies `numpy_function`, which may only permute, copy or drop elements, to `tiles`."""
    lanes: list[_Lane] = []
    lane_indices = []
    for tile in tiles:
        lane_indices.append(len(lanes) + np.arange(math.prod(tile.shape)).reshape(tile.shape))
        lanes += _list_lanes(tile.vectors)
    moved = np.asarray(numpy_function(*lane_indices))

    @functools.cache
    def gather_vector(sources: tuple[int, ...]) -> Value:
        first, _ = lanes[sources[0]]
        if first.lanes == 1 and len(set(sources)) == 1:
            return broadcast_scalar(b, first, len(sources))
        return _gather_lanes(b, [lanes[source] for source in sources])

    sizes = get_vector_sizes(moved.shape)
    order = iter(moved.ravel().tolist())
    return Tile(
        moved.shape, [gather_vector(tuple(itertools.islice(order, size))) for size in sizes]
    )


def transpose_tile(b: Builder, tile: Tile) -> Tile:
    """Transposes `tile`, a vertical stack of square blocks whose side is a power of two.

    Each vector holds one row of every block, and goes through perfect shuffles within those rows.
    """
    rows, side = tile.shape
    vectors = [_gather_lanes(b, _list_lanes(tile.vectors[i::side])) for i in range(side)]
    for _ in range(side.bit_length() - 1):
        vectors = [
            _gather_lanes(
                b,
                [
                    (v, start + i)
                    for start in range(half, rows, side)
                    for i in range(side // 2)
                    for v in pair
                ],
            )
            for pair in zip(vectors, vectors[side // 2 :], strict=False)
            for half in (0, side // 2)
        ]
    return Tile((side, rows), vectors)


def broadcast_tile(b: Builder, tile: Tile, shape: tuple[int, ...]) -> Tile:
    if tile.shape == shape:
        return tile
    if not tile.shape:  # A fast path for scalars, the most common case.
        splat_scalar = functools.cache(functools.partial(broadcast_scalar, b, tile.scalar))
        return Tile(shape, list(map(splat_scalar, get_vector_sizes(shape))))
    return permute_elements(b, lambda x: np.broadcast_to(x, shape), tile)


def reduce_row(
    b: Builder, combine: Callable[[Value, Value], Value], vectors: Sequence[Value]
) -> Value:
    """Reduces a row to a scalar with `combine`. `vectors` are in order of decreasing size."""
    total, *rest = vectors
    while rest or total.lanes > 1:
        if rest and rest[0].lanes == total.lanes:
            total = combine(total, rest.pop(0))
        else:
            total = combine(*reshape_vectors(b, [total], [total.lanes // 2] * 2))
    return total


def _list_lanes(vectors: Sequence[Value]) -> list[_Lane]:
    return [(vector, lane) for vector in vectors for lane in range(vector.lanes)]


def _is_interleaved(lanes: Sequence[_Lane], sources: Sequence[Value]) -> bool:
    """Returns whether the first half of `lanes` reads all `sources`, so halving would not help."""
    in_half = {vector.name for vector, _ in lanes[: len(lanes) // 2]}
    return len(in_half) == len(sources) and all(source.lanes == len(lanes) for source in sources)


def _gather_lanes(b: Builder, lanes: Sequence[_Lane]) -> Value:
    """Returns a vector of `lanes`, each of which is a source vector and a lane index."""
    sources = list({(vector.name, vector.lanes): vector for vector, _ in lanes}.values())
    first, last, size = sources[0], sources[-1], len(lanes)
    if len(sources) == 1 and [lane for _, lane in lanes] == list(range(first.lanes)):
        return first
    if size == 1:
        return b.emit_value(f"extractelement {first}, i32 {lanes[0][1]}", first.dtype)
    if len(sources) > 2 and _is_interleaved(lanes, sources):
        # The next shuffle fills in the last source's lanes, so these are placeholders.
        partial = _gather_lanes(
            b, [(first, 0) if v.name == last.name else (v, i) for v, i in lanes]
        )
        pairs = enumerate(lanes)
        return _gather_lanes(
            b, [(v, i) if v.name == last.name else (partial, n) for n, (v, i) in pairs]
        )
    if len(sources) > 2 or first.lanes != last.lanes:
        halves = [_gather_lanes(b, lanes[: size // 2]), _gather_lanes(b, lanes[size // 2 :])]
        return _gather_lanes(b, _list_lanes(halves))
    if first.lanes == 1:
        pair = Value("poison", first.dtype, 2)
        for lane, scalar in enumerate(sources):
            pair = b.emit_value(f"insertelement {pair}, {scalar}, i32 {lane}", first.dtype, 2)
        return _gather_lanes(b, [(pair, sources.index(scalar)) for scalar, _ in lanes])
    mask = ", ".join(f"i32 {lane + first.lanes * (v.name != first.name)}" for v, lane in lanes)
    mask_type = get_llvm_type(np.dtype(np.int32), size)
    return b.emit_value(f"shufflevector {first}, {last}, {mask_type} <{mask}>", first.dtype, size)
