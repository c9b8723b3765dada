"""3x3 float convolution by Winograd's algorithm.

The output is divided into squares of `side` x `side`, each of which reads (side + 2)^2 inputs.
Between the linear transforms of inputs, weights and outputs, each of those points needs one matmul
over the channels. A side of 4 needs a quarter of the direct kernel's multiplications.

Weights are transformed on the fly. Pretransformed weights would be four times as large, and slower
to read than to compute.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, operands, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.convolution import winograd
from jaxort.kernels.convolution.weights import PanelWeights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.kernels.window import Window

_INPUT_BYTES = 1024 * 1024  # The budget for a step's transformed inputs.


@dataclasses.dataclass(frozen=True)
class Plan:
    side: int
    squares: tuple[int, ...]  # The images, rows of squares and columns of squares in a step.
    tile_height: int  # The squares in a register tile.
    padding: tuple[int, int]  # Top and left.
    panels_per_step: int  # The weight panels in a grid step.

    @property
    def tiles_per_step(self) -> int:
        return pl.cdiv(math.prod(self.squares), self.tile_height)

    @property
    def transforms(self) -> tuple[np.ndarray, ...]:
        return winograd.compute_transforms(self.side, 3)

    @property
    def block(self) -> tuple[int, ...]:
        """The shape of the output positions in a grid step."""
        return self.squares[0], *(self.side * count for count in self.squares[1:])

    def get_grid(self, shape: RuntimeShape, panels: int) -> tuple[int, ...]:
        """Returns the grid over blocks of images, rows, columns and panels."""
        return *map(pl.cdiv, shape.extents, self.block), pl.cdiv(panels, self.panels_per_step)


def choose_plan(
    cpu: Cpu, output_shape: RuntimeShape, w: PanelWeights, window: Window
) -> Plan | None:
    """Returns the cheapest plan for `output_shape`, or None if the direct kernel is cheaper."""
    if (window.shape, window.strides, window.dilations, w.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return None
    if (channels := w.shape[1]) < cpu.target.lanes:
        return None
    _, panels, _, _, width, _ = w.data.shape
    shape, padding = output_shape.extents, (window.padding[0][0], window.padding[1][0])

    def estimate_cost(plan: Plan) -> float:
        squares, columns = math.prod(plan.squares), plan.panels_per_step * width
        # Transforming a weight costs 6 multiplications, and an input or an output 12.
        matmul_cost = (plan.tiles_per_step * plan.tile_height + 6) * (channels + 8) * columns
        step_cost = (plan.side + 2) ** 2 * (matmul_cost + 12 * squares * (channels + columns))
        step_count = math.prod(plan.get_grid(output_shape, panels))
        # Steps in the padding are short, so a thread may wait for another's full step.
        return (
            tiling.estimate_grid_cost(step_cost, step_count, cpu.threads)
            + step_cost * bool(output_shape.dynamic_axes) / 2
        )

    plans: list[Plan] = []
    for side in (2, 4):
        max_squares = min(128, _INPUT_BYTES // (4 * channels * (side + 2) ** 2))
        square_counts = [pl.cdiv(size, side) for size in shape[1:]]
        partial_images = itertools.product(
            [1], *(tiling.list_block_sizes(count, max_squares) for count in square_counts)
        )
        whole_images = (
            (images, *square_counts)
            for images in tiling.list_block_sizes(shape[0], max_squares)[1:]
        )
        for squares in (*partial_images, *whole_images):
            if math.prod(squares) <= max_squares:
                height = tiling.choose_tile_height(math.prod(squares), width, w.dtype, cpu.target)
                with_panels = functools.partial(Plan, side, squares, height, padding)
                plans += map(with_panels, tiling.list_block_sizes(panels, 64))
    direct_cost = math.prod(shape) * panels * width * 9 * channels / cpu.threads
    best = min(plans, key=estimate_cost, default=None)
    return best if best and estimate_cost(best) < 0.85 * direct_cost else None


def compute_convolution(
    cpu: Cpu,
    plan: Plan,
    x: Array,
    w: PanelWeights,
    epilogue: Epilogue,
    result: jax.ShapeDtypeStruct,
    *shapes: RuntimeShape,
) -> Array:
    width = w.data.shape[4]
    points, channels, rows = plan.side + 2, x.shape[-1], plan.tiles_per_step * plan.tile_height
    channel_block = min(channels, 64 if width <= 16 else 32)  # Sized for the L1 cache.
    out_spec = pl.BlockSpec((*plan.block, plan.panels_per_step * width), lambda *ids: ids)
    scratch = [
        (points, points, rows, channels),
        (points, channel_block, width),
        (points, points, rows, width),
        (points, points, max(channels, width)),
    ]
    return _GridStep.launch_kernel(cpu, plan, x, w, epilogue, result, shapes, out_spec, scratch)


class _GridStep(winograd.GridStep[Plan]):
    def __init__(
        self, plan: Plan, lanes: int, epilogue: Epilogue, shapes: Sequence[RuntimeShape], *refs: Ref
    ) -> None:
        super().__init__(plan, lanes, epilogue, shapes, *refs)
        *self.block, self.panel_block = map(pl.program_id, range(4))
        batch, *sizes = self.output_sizes
        totals = batch, *(loops.cdiv(n, plan.side) for n in sizes)
        self.squares = [  # The squares that hold data, per axis.
            max_count if axis and isinstance(n, int) else loops.count_in_block(block, max_count, n)
            for axis, (block, max_count, n) in enumerate(
                zip(self.block, plan.squares, totals, strict=True)
            )
        ]
        self.square_count = math.prod(self.squares)
        self.tile_count = loops.cdiv(self.square_count, plan.tile_height)
        self.has_data = self.square_count > 0
        self.points = plan.side + 2

    def run(self) -> None:
        plan = self.plan

        def compute_panel(panel: Array) -> None:
            panel_start = (self.panel_block * plan.panels_per_step + panel) * self.panel_depth

            def multiply_row(i: Array) -> None:
                multiply = functools.partial(self.multiply_channels, panel_start, i)
                loops.iterate_slices(self.channels, self.weights_ref.shape[1], multiply)

            loops.run_loop_nest([self.points], multiply_row)
            loops.run_loop_nest(
                [self.square_count], functools.partial(self.store_square, panel_start, panel)
            )

        @pl.when(self.has_data)
        def run_if_nonempty() -> None:
            loops.run_loop_nest([self.tile_count * plan.tile_height], self.transform_inputs)
            loops.run_loop_nest(
                [loops.count_in_block(self.panel_block, plan.panels_per_step, self.panel_count)],
                compute_panel,
            )

    def get_input_origin(self, square: Array) -> list[Array]:
        """Returns the image, row and column at which the inputs of `square` start."""
        plan = self.plan
        coordinates = loops.unravel_index(
            loops.min_index(square, self.square_count - 1), self.squares
        )
        image, *spatial = (
            b * n + i for b, n, i in zip(self.block, plan.squares, coordinates, strict=True)
        )
        return [image, *(i * plan.side - pad for i, pad in zip(spatial, plan.padding, strict=True))]

    def load_input(self, image: Array, row: Array, column: Array, channels: pl.Slice) -> Array:
        """Loads `channels` of an input pixel, or zeros if it lies in the padding."""
        rows, columns = self.input_sizes
        i, j = lax.clamp(0, row, rows - 1), lax.clamp(0, column, columns - 1)
        x = self.x_ref[image, i, j, channels]
        return lax.select((i == row) & (j == column), x, lax.full_like(x, 0))

    def transform_inputs(self, square: Array) -> None:
        image, top, left = self.get_input_origin(square)

        def transform_column(j: Array, chunk: pl.Slice) -> None:
            column = [self.load_input(image, top + i, left + j, chunk) for i in range(self.points)]
            for i, y in enumerate(winograd.apply_transform(self.input_transform, column)):
                self.intermediate_ref[i, j, chunk] = y

        def transform_row(i: Array, chunk: pl.Slice) -> None:
            row = [self.intermediate_ref[i, j, chunk] for j in range(self.points)]
            for j, y in enumerate(winograd.apply_transform(self.input_transform, row)):
                self.inputs_ref[i, j, square, chunk] = y

        def apply_to_channels(transform: Callable[[Array, pl.Slice], None], line: Array) -> None:
            loops.iterate_slices(self.channels, 2 * self.lanes, functools.partial(transform, line))

        loops.run_loop_nest([self.points], functools.partial(apply_to_channels, transform_column))
        loops.run_loop_nest([self.points], functools.partial(apply_to_channels, transform_row))

    def multiply_channels(self, panel_start: Array, i: Array, channel_slice: pl.Slice) -> None:
        """Transforms the weights of `channel_slice`, and accumulates the matmuls of row `i`."""
        plan, points, channels = self.plan, self.points, self.channels
        coefficients = [self.weight_transform_ref[i, tap] for tap in range(3)]
        panel_ref = self.w_ref.at[pl.ds(panel_start, 9 * channels)]
        taps_ref = panel_ref.reshape(3, 3, channels, self.width).at[:, :, channel_slice]
        # Each matmul prefetches an equal part of the next panel.
        depth = int(channel_slice.size)
        prefetch_rows = pl.cdiv(9 * depth, points * points)
        prefetch_offset = pl.cdiv(9 * channels, points) * i + lax.div(
            9 * channel_slice.start, points
        )

        def transform_weights(c: Array) -> None:
            def transform_column(j: int) -> Array:
                taps = (taps_ref[k, j, c].astype(np.float32) for k in range(3))
                return functools.reduce(lax.add, map(lax.mul, taps, coefficients))

            for j, y in enumerate(
                winograd.apply_transform(
                    self.weight_transform, [transform_column(j) for j in range(3)]
                )
            ):
                self.weights_ref[j, c] = y

        def multiply_tile(j: Array, tile: Array) -> None:
            rows = pl.ds(tile * plan.tile_height, plan.tile_height)
            upcoming = panel_start + self.panel_depth + prefetch_offset + j * prefetch_rows
            prefetch = loops.make_prefetcher(
                self.w_ref, upcoming, prefetch_rows, tile, plan.tiles_per_step, depth
            )

            def read_operands(chunk: pl.Slice) -> tuple[Array, Array]:
                chunk = prefetch(chunk)
                inputs = self.inputs_ref[
                    i, j, rows, pl.ds(channel_slice.start + chunk.start, chunk.size)
                ]
                return inputs, self.weights_ref[j, chunk]

            zeros = lax.full((plan.tile_height, self.width), 0, np.float32)
            accumulator = lax.cond(
                channel_slice.start > 0, lambda: self.products_ref[i, j, rows], lambda: zeros
            )
            self.products_ref[i, j, rows] = loops.accumulate_matmul(
                accumulator, channel_slice.size, read_operands
            )

        loops.run_loop_nest([channel_slice.size], transform_weights)
        loops.run_loop_nest([points, self.tile_count], multiply_tile)

    def store_square(self, panel_start: Array, panel: Array, square: Array) -> None:
        """Applies the output transform and the epilogue to `square`, and stores it."""
        side, points, width = self.plan.side, self.points, self.width
        image, square_row, square_column = loops.unravel_index(square, self.squares)

        def transform_row(i: Array) -> None:
            row = [self.products_ref[i, j, square] for j in range(points)]
            for j, y in enumerate(winograd.apply_transform(self.output_transform, row)):
                self.intermediate_ref[i, j, :width] = y

        def transform_column(j: Array) -> None:
            column = winograd.apply_transform(
                self.output_transform, [self.intermediate_ref[i, j, :width] for i in range(points)]
            )
            is_finite = winograd.is_all_finite(column)
            y = lax.cond(
                is_finite,
                lambda: winograd.stack_rows(column),
                lambda: self.compute_directly(panel_start, square, j),
            )
            index = image, pl.Slice(square_row * side, side), square_column * side + j
            columns = pl.Slice(panel * width, width)
            operands.store_with_epilogue(
                y, self.epilogue, self.operand_refs, self.out_ref, (*index, columns)
            )

        loops.run_loop_nest([points], transform_row)
        loops.run_loop_nest([side], transform_column)

    def compute_directly(self, panel_start: Array, square: Array, j: Array) -> Array:
        """Computes column `j` of `square` directly, so that non-finite values do not spread."""
        image, top, left = self.get_input_origin(square)

        def add_product(depth: Array, accumulator: Array) -> Array:
            tap_row, tap_column, channel = loops.unravel_index(depth, (3, 3, self.channels))
            rows = (top + tap_row + i for i in range(self.plan.side))
            x = winograd.stack_rows(
                [
                    self.load_input(image, row, left + j + tap_column, pl.ds(channel, 1))
                    for row in rows
                ]
            )
            return accumulator + x * self.w_ref[pl.ds(panel_start + depth, 1)].astype(np.float32)

        zeros = lax.full((self.plan.side, self.width), 0, np.float32)
        return loops.run_loop(9 * self.channels, add_product, zeros)
