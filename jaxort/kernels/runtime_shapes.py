"""Run-time sizes of padded arrays, with which a CPU kernel skips the padding."""

import dataclasses
import functools
import itertools
import math
import operator
import statistics
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops
from jaxort.kernels.loops import Index, Ref
from jaxort.shapes.padding import DynamicSizes


@dataclasses.dataclass(frozen=True, eq=False)
class RuntimeShape:
    """The padded `extents` and the run-time sizes of some axes of an array.

    Flattened, these axes are the rows that a kernel tiles. A line is a contiguous range of rows
    that holds data first and then only padding. A dynamic axis has `headroom` times the extent
    that a kernel should plan for.
    """

    extents: tuple[int, ...]
    true_sizes: DynamicSizes = ()
    headroom: int = 1

    @property
    def expected(self) -> "RuntimeShape":
        """The same shape without headroom."""
        dynamic_axes = self.dynamic_axes
        extents = tuple(
            -(-n // self.headroom) if axis in dynamic_axes else n
            for axis, n in enumerate(self.extents)
        )
        return RuntimeShape(extents, self.true_sizes)

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.true_sizes) if size is not None]

    @property
    def operand(self) -> Array:
        """The dynamic sizes as one kernel operand, for `read_sizes`."""
        return jnp.stack([size for size in self.true_sizes if size is not None] or [np.int32(0)])

    def read_sizes(self, ref: Ref) -> list[Index]:
        """Returns each axis's size: an int if it is static, otherwise a scalar from `ref`."""
        slots = {axis: slot for slot, axis in enumerate(self.dynamic_axes)}
        return [ref[slots[axis]] if axis in slots else n for axis, n in enumerate(self.extents)]

    def has_data(self, sizes: Sequence[Index], start: Index, length: int) -> Array:
        """Returns false if the `length` rows from `start` lie in one run of padding."""
        result = jnp.bool_(True)
        for axis in self.dynamic_axes:
            stride, period = math.prod(self.extents[axis + 1 :]), math.prod(self.extents[axis:])
            _, offset = loops.divmod_index(start, period)
            is_outermost = period == math.prod(self.extents)
            result &= (offset < sizes[axis] * stride) | (
                not is_outermost and offset > period - length
            )
        return result

    def iterate_steps(
        self, grid_axis: int, total: Index, step_size: int, body: Callable[[Index, Index], None]
    ) -> None:
        """Calls `body(step, step_count)` for this program's share of `total` items.

        The grid is planned for the expected shape. If there are more items than it takes at
        `step_size` a step, each program along `grid_axis` runs several steps.
        """
        program, program_count = pl.program_id(grid_axis), pl.num_programs(grid_axis)
        repeats = loops.cdiv(total, program_count * step_size) if self.headroom > 1 else 1
        loops.run_loop_nest(
            [repeats], lambda i: body(program * repeats + i, program_count * repeats)
        )

    def count_tiles(self, sizes: Sequence[Index], height: int) -> Index:
        return self._count_tiles(sizes, height, self._choose_line_axis(height))

    def count_max_tiles(self, height: int) -> int:
        return int(self._count_tiles(self.extents, height, self._choose_line_axis(height)))

    def estimate_tile_count(self, height: int) -> float:
        return self._estimate_mean_tiles(height, self._choose_line_axis(height))

    def partition_tiles(
        self, sizes: Sequence[Index], height: int, step: Index, step_count: Index
    ) -> "TileRange":
        """Divides the tiles of `height` rows that cover the data evenly, and returns `step`'s."""
        line_axis, extents = self._choose_line_axis(height), self.extents
        tiles_per_line, total = (
            self._count_line_tiles(sizes, height, line_axis),
            self._count_tiles(sizes, height, line_axis),
        )
        tiles_per_step = loops.cdiv(total, step_count)
        count = loops.count_in_block(step, tiles_per_step, total)
        axes = [(sizes[i], math.prod(extents[i + 1 :])) for i in range(line_axis) if extents[i] > 1]
        return TileRange(
            count,
            step * tiles_per_step,
            [*axes, (tiles_per_line, height)],
            math.prod(extents) - height,
        )

    def _choose_line_axis(self, height: int) -> int:
        """Returns the outermost axis of a line that minimizes the expected tile count."""
        if height == 1:
            return max(self.dynamic_axes, default=0)
        # Tiles overhang the end of a line, so short lines can waste more work than they skip.
        return min(
            [0, *self.dynamic_axes], key=functools.partial(self._estimate_mean_tiles, height)
        )

    def _count_line_tiles(self, sizes: Sequence[Index], height: int, line_axis: int) -> Index:
        return loops.cdiv(
            math.prod([*sizes[line_axis : line_axis + 1], *self.extents[line_axis + 1 :]]), height
        )

    def _count_tiles(self, sizes: Sequence[Index], height: int, line_axis: int) -> Index:
        return math.prod(sizes[:line_axis]) * self._count_line_tiles(sizes, height, line_axis)

    def _estimate_mean_tiles(self, height: int, line_axis: int) -> float:
        """Averages the tile count over sizes from half their extents up, as in a bucket."""
        pairs = list(itertools.zip_longest(self.extents, self.true_sizes))
        samples = ([n if size is None else n - n * i // 16 for n, size in pairs] for i in range(8))
        return statistics.fmean(self._count_tiles(sizes, height, line_axis) for sizes in samples)


@dataclasses.dataclass(frozen=True, eq=False)
class TileRange:
    """The tiles of one grid step. Multi-row tiles may cover padding and overlap other steps'."""

    count: Index
    _first_tile: Index
    _axes: list[tuple[Index, int]]  # The tile count and the stride in rows of each axis.
    _max_start_row: int

    def get_start_row(self, tile: Index) -> Array:
        """Returns the first row of this step's tile number `tile`."""
        counts, strides = zip(*self._axes, strict=True)
        coordinates = loops.unravel_index(self._first_tile + tile, counts)
        return lax.min(sum(map(operator.mul, coordinates, strides)), np.int32(self._max_start_row))
