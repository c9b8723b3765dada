"""1-D float convolution by Winograd's algorithm, with about half the multiplications.

Outputs are computed in quads: four outputs that are one dilation apart. Between the linear
transforms of inputs, weights and outputs, a quad needs taps + 3 matmuls over the channels. A long
window is split into groups of four taps. The inputs of a later group for one quad are those of the
first group for a later quad, so inputs are still transformed only once. Weights are transformed on
the fly.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, operands, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.convolution import winograd
from jaxort.kernels.convolution.weights import PanelWeights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.kernels.window import Window

_QUAD_SIZE = 4
_MAX_UNSPLIT_TAPS = 5  # A longer window is split into groups.
_STEP_BYTES = 768 * 1024  # The budget for a step's transformed inputs and products.
_WEIGHT_BLOCK_BYTES = 16 * 1024  # The budget for transformed weights, to fit the L1 cache.


@dataclasses.dataclass(frozen=True)
class Plan:
    window: Window
    tile_height: int  # The quads in a register tile.
    tiles_per_step: int  # The maximum in a grid step.
    panels_per_step: int  # The weight panels in a grid step.

    @property
    def group_taps(self) -> int:
        return self.window.shape[0] if self.window.shape[0] <= _MAX_UNSPLIT_TAPS else _QUAD_SIZE

    @property
    def groups(self) -> int:
        return pl.cdiv(self.window.shape[0], self.group_taps)

    @property
    def points(self) -> int:
        return _QUAD_SIZE + self.group_taps - 1

    @property
    def transforms(self) -> tuple[np.ndarray, ...]:
        return winograd.compute_transforms(_QUAD_SIZE, self.group_taps)

    @property
    def lookahead(self) -> int:
        """The number of quads beyond its own whose inputs a step transforms."""
        return (self.groups - 1) * self.window.dilations[0]

    def count_tiles(self, length: Index) -> Index:
        (dilation,) = self.window.dilations
        return loops.cdiv(loops.cdiv(length, _QUAD_SIZE * dilation) * dilation, self.tile_height)

    def get_grid(self, shape: RuntimeShape, panels: int) -> tuple[int, ...]:
        """Returns the grid over the batch, blocks of tiles, and blocks of panels."""
        tile_count = int(self.count_tiles(shape.expected.extents[1]))
        return (
            shape.extents[0],
            pl.cdiv(tile_count, self.tiles_per_step),
            pl.cdiv(panels, self.panels_per_step),
        )


def choose_plan(
    cpu: Cpu, output_shape: RuntimeShape, w: PanelWeights, window: Window
) -> Plan | None:
    """Returns the cheapest plan for `output_shape`, or None if the direct kernel is cheaper."""
    if window.strides != (1,) or window.shape == (1,) or w.groups > 1:
        return None
    (batch, length), (_, channels, taps) = output_shape.extents, w.shape
    _, panels, _, _, width, _ = w.data.shape
    height = tiling.choose_tile_height(pl.cdiv(length, _QUAD_SIZE), width, w.dtype, cpu.target)
    min_plan = Plan(window, height, 1, 1)

    def estimate_cost(plan: Plan) -> float:
        quads, columns = plan.tiles_per_step * height, plan.panels_per_step * width
        # Transforming a weight costs 8 multiplications, and an input or an output 16.
        matmul_cost = (quads + 8) * plan.groups * (channels + 8) * columns
        transform_cost = 16 * ((quads + plan.lookahead) * channels + quads * columns)
        step_count = math.prod(plan.get_grid(output_shape, panels))
        return tiling.estimate_grid_cost(
            plan.points * (matmul_cost + transform_cost), step_count, cpu.threads
        )

    max_tiles = max(4, _STEP_BYTES // (4 * min_plan.points * (channels + width) * height))
    splits = (
        tiling.list_block_sizes(int(min_plan.count_tiles(length)), max_tiles),
        tiling.list_block_sizes(panels, 64),
    )
    best = min(
        (Plan(window, height, *split) for split in itertools.product(*splits)), key=estimate_cost
    )
    direct_cost = batch * length * taps * (channels + 8) * panels * width / cpu.threads
    return (
        best if channels >= cpu.target.lanes and estimate_cost(best) < 0.95 * direct_cost else None
    )


def compute_convolution(
    cpu: Cpu,
    plan: Plan,
    x: Array,
    w: PanelWeights,
    epilogue: Epilogue,
    result: jax.ShapeDtypeStruct,
    *shapes: RuntimeShape,
) -> Array:
    width, channels, quads = w.data.shape[4], x.shape[-1], plan.tiles_per_step * plan.tile_height
    channel_block = pl.cdiv(channels, pl.cdiv(4 * channels * width, _WEIGHT_BLOCK_BYTES))
    out_spec = pl.BlockSpec(
        (None, result.shape[1], plan.panels_per_step * width), lambda b, _, p: (b, 0, p)
    )
    scratch = [
        # Odd row counts and extra columns avoid cache set conflicts.
        (plan.points, quads + plan.lookahead | 1, channels + 16),
        (channel_block, width),
        (plan.points, quads | 1, width),
        (_QUAD_SIZE, width),
    ]
    return _GridStep.launch_kernel(cpu, plan, x, w, epilogue, result, shapes, out_spec, scratch)


class _GridStep(winograd.GridStep[Plan]):
    def __init__(
        self, plan: Plan, lanes: int, epilogue: Epilogue, shapes: Sequence[RuntimeShape], *refs: Ref
    ) -> None:
        super().__init__(plan, lanes, epilogue, shapes, *refs)
        self.batch_index, _, self.panel_block = map(pl.program_id, range(3))
        (self.input_length,), (self.batch_size, self.output_length) = (
            self.input_sizes,
            self.output_sizes,
        )
        self.output_shape, self.total_tiles = shapes[1], plan.count_tiles(self.output_length)
        (self.taps,), (self.dilation,) = plan.window.shape, plan.window.dilations

    def run(self) -> None:
        self.output_shape.iterate_steps(
            1, self.total_tiles, self.plan.tiles_per_step, self.compute_block
        )

    def compute_block(self, block: Index, block_count: Index) -> None:
        tiles_per_step = loops.cdiv(self.total_tiles, block_count)
        self.tile_count = loops.count_in_block(block, tiles_per_step, self.total_tiles)
        self.first_quad = block * tiles_per_step * self.plan.tile_height
        plan, quads = self.plan, self.tile_count * self.plan.tile_height

        def compute_panel(panel: Array) -> None:
            panel_start = (self.panel_block * plan.panels_per_step + panel) * self.panel_depth

            def multiply_group(point: Array, group: Index) -> None:
                multiply = functools.partial(self.multiply_channels, panel_start, point, group)
                # The last point uses only the group's last tap, which a short group lacks.
                is_needed = (point < plan.points - 1) | ((group + 1) * plan.group_taps <= self.taps)
                pl.when(is_needed)(
                    lambda: loops.iterate_slices(self.channels, self.weights_ref.shape[0], multiply)
                )

            loops.run_loop_nest([plan.points, plan.groups], multiply_group)
            loops.run_loop_nest([quads], functools.partial(self.store_quad, panel_start, panel))

        @pl.when((self.batch_index < self.batch_size) & (self.tile_count > 0))
        def run_if_nonempty() -> None:
            loops.run_loop_nest([quads + plan.lookahead], self.transform_inputs)
            loops.run_loop_nest(
                [loops.count_in_block(self.panel_block, plan.panels_per_step, self.panel_count)],
                compute_panel,
            )

    def get_quad_start(self, quad: Array) -> Index:
        """Returns the position of the first output of `quad`."""
        span, phase = loops.divmod_index(self.first_quad + quad, self.dilation)
        return span * _QUAD_SIZE * self.dilation + phase

    def load_input(self, start: Index, tap: Index, channels: pl.Slice) -> Array:
        """Loads the input that `tap` reads for the output at `start`, or zeros in the padding."""
        index = start + tap * self.dilation - self.plan.window.padding[0][0]
        clamped = lax.clamp(0, index, self.input_length - 1)
        x = self.x_ref[self.batch_index, clamped, channels]
        return lax.select(clamped == index, x, lax.full_like(x, 0))

    def transform_inputs(self, quad: Array) -> None:
        start = self.get_quad_start(quad)

        def transform_chunk(chunk: pl.Slice) -> None:
            inputs = [self.load_input(start, i, chunk) for i in range(self.plan.points)]
            for point, y in enumerate(winograd.apply_transform(self.input_transform, inputs)):
                self.inputs_ref[point, quad, chunk] = y

        loops.iterate_slices(self.channels, self.lanes, transform_chunk)

    def multiply_channels(
        self, panel_start: Array, point: Array, group: Index, channel_slice: pl.Slice
    ) -> None:
        """Transforms the weights of `channel_slice`, and accumulates their matmul for `point`."""
        plan = self.plan
        taps = [group * plan.group_taps + i for i in range(plan.group_taps)]
        coefficients = [
            self.weight_transform_ref[point, i] * (tap < self.taps) for i, tap in enumerate(taps)
        ]
        tap_starts = [
            panel_start + loops.min_index(tap, self.taps - 1) * self.channels + channel_slice.start
            for tap in taps
        ]

        def transform_weights(c: Array) -> None:
            rows = (self.w_ref[tap_start + c].astype(np.float32) for tap_start in tap_starts)
            self.weights_ref[c] = functools.reduce(lax.add, map(lax.mul, rows, coefficients))

        def multiply_tile(tile: Array) -> None:
            rows = pl.ds(tile * plan.tile_height, plan.tile_height)
            input_rows = pl.ds(rows.start + group * self.dilation, plan.tile_height)

            def read_operands(chunk: pl.Slice) -> tuple[Array, Array]:
                inputs = self.inputs_ref[
                    point, input_rows, pl.ds(channel_slice.start + chunk.start, chunk.size)
                ]
                return inputs, self.weights_ref[chunk]

            zeros = lax.full((plan.tile_height, self.width), 0, np.float32)
            has_partial_sums = group + channel_slice.start > 0
            accumulator = lax.cond(
                has_partial_sums, lambda: self.products_ref[point, rows], lambda: zeros
            )
            self.products_ref[point, rows] = loops.accumulate_matmul(
                accumulator, channel_slice.size, read_operands
            )

        loops.run_loop_nest([channel_slice.size], transform_weights)
        loops.run_loop_nest([self.tile_count], multiply_tile)

    def store_quad(self, panel_start: Array, panel: Array, quad: Array) -> None:
        """Applies the output transform and the epilogue to `quad`, and stores it."""
        start, columns = self.get_quad_start(quad), pl.Slice(panel * self.width, self.width)
        products = [self.products_ref[point, quad] for point in range(self.plan.points)]
        results = winograd.apply_transform(self.output_transform, products)
        self.intermediate_ref[...] = lax.cond(
            winograd.is_all_finite(results),
            lambda: winograd.stack_rows(results),
            lambda: self.compute_directly(panel_start, start),
        )

        def store_output(i: Array) -> None:
            index = start + i * self.dilation, columns
            operands.store_with_epilogue(
                self.intermediate_ref[i], self.epilogue, self.operand_refs, self.out_ref, index
            )

        count = loops.cdiv(loops.max_index(self.output_length - start, 0), self.dilation)
        loops.run_loop_nest([loops.min_index(count, _QUAD_SIZE)], store_output)

    def compute_directly(self, panel_start: Array, start: Index) -> Array:
        """Computes a quad by direct convolution, so that non-finite values do not spread."""

        def add_product(depth: Array, accumulator: Array) -> Array:
            tap, channel = loops.divmod_index(depth, self.channels)
            x = winograd.stack_rows(
                [self.load_input(start, tap + i, pl.ds(channel, 1)) for i in range(_QUAD_SIZE)]
            )
            return accumulator + x * self.w_ref[pl.ds(panel_start + depth, 1)].astype(np.float32)

        zeros = lax.full((_QUAD_SIZE, self.width), 0, np.float32)
        return loops.run_loop(self.taps * self.channels, add_product, zeros)
