"""Stencils on the CPU, vectorized along the channels. Taps in the padding are skipped.

A grid step computes whole lines of the output, which run along its last spatial axis. In the
interior of a line, adjacent positions are computed together and share their loads. Border
positions, whose windows overlap the padding, are computed one at a time.

Weights of [*window, rotation, channels] implement a convolution with narrow groups. Each rotation
shifts the accumulators by one lane within their groups and then runs a depthwise pass, so every
accumulator visits every input channel of its group.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, operands, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.kernels.stencil import reference
from jaxort.kernels.window import Window
from jaxort.shapes.padding import DynamicSizes

# Along one axis: the window's origin in the input, and the start and stop of its in-bounds taps.
type _TapRange = tuple[Index, Index, Index]

_POSITIONS_PER_TILE = 4
_MAX_TAPS = 4096
_MAX_UNROLLED_TAPS = 7  # The maximum number of taps along a line to unroll.


def apply_stencil(
    cpu: Cpu,
    x: Array,
    w: Array | None,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    maximum: bool = False,
    true_sizes: tuple[DynamicSizes, DynamicSizes] = ((), ()),
) -> Array:
    if x.dtype not in (np.float32, np.int8, np.uint8):
        raise pallas_cpu.UnsupportedError(
            f"a stencil requires float32, int8 or uint8, not {x.dtype}"
        )
    *lines, length, channels = shape = (*window.get_output_shape(x.shape), x.shape[-1])
    accumulator = jax.ShapeDtypeStruct(shape, x.dtype if zero_point is None else zero_point.dtype)
    fused, result, unfused = epilogue.split_fusible(accumulator, cpu)
    if math.prod(window.shape) > _MAX_TAPS and not maximum:
        raise pallas_cpu.UnsupportedError(
            f"XLA's tree sum is more accurate for a window of {window.shape}"
        )

    line_count, work_per_position = (
        math.prod(lines),
        channels * math.prod(window.shape) if w is None else w.size,
    )
    lines_per_step = tiling.choose_block_size(
        line_count, length * work_per_position // 2, cpu.threads
    )
    input_shape, output_shape = (
        RuntimeShape(x.shape[1:-1], true_sizes[0]),
        RuntimeShape(shape[:-1], true_sizes[1]),
    )
    arrays = [operands.collapse_axes(array, shape, (len(lines), 1, 1)) for array in fused.arrays]
    offset = None if zero_point is None else zero_point[None]
    inputs, treedef = jax.tree.flatten((x, w, offset, input_shape.operand, output_shape.operand))
    y = cpu.launch_kernel(
        functools.partial(
            _run_grid_step,
            window,
            maximum,
            cpu.target.lanes,
            treedef,
            fused,
            input_shape,
            output_shape,
        ),
        jax.ShapeDtypeStruct((line_count, length, channels), result.dtype),
        *inputs,
        *arrays,
        grid=(pl.cdiv(line_count, lines_per_step),),
        shares_blocks=True,
    )
    return unfused(y.reshape(shape))


def _run_grid_step(
    window: Window,
    maximum: bool,
    lanes: int,
    treedef: jax.tree_util.PyTreeDef,
    epilogue: Epilogue,
    input_shape: RuntimeShape,
    output_shape: RuntimeShape,
    *refs: Ref,
) -> None:
    x_ref, w_ref, zero_point_ref, *size_refs = treedef.unflatten(refs[: treedef.num_leaves])
    *operand_refs, out_ref = refs[treedef.num_leaves :]
    sizes, (*counts, length) = (
        input_shape.read_sizes(size_refs[0]),
        output_shape.read_sizes(size_refs[1]),
    )
    lines = RuntimeShape(output_shape.extents[:-1], output_shape.true_sizes[:-1])
    tiles = lines.partition_tiles(counts, 1, pl.program_id(0), pl.num_programs(0))

    def compute_local_line(local_line: Array) -> None:
        line = tiles.get_start_row(local_line)

        def store_tile(y: Array, positions: pl.Slice, channel_slice: pl.Slice) -> None:
            operands.store_with_epilogue(
                y, epilogue, operand_refs, out_ref, (line, positions, channel_slice)
            )

        coordinates = loops.unravel_index(line, lines.extents)
        sources = x_ref, w_ref, zero_point_ref
        compute_line(
            window, lanes, sources, sizes, length, coordinates, store_tile, maximum=maximum
        )

    loops.run_loop_nest([tiles.count], compute_local_line)


def compute_line(
    window: Window,
    lanes: int,
    sources: tuple[Ref, Ref | None, Ref | None],
    sizes: Sequence[Index],
    length: Index,
    line: Sequence[Index],
    store: Callable[[Array, pl.Slice, pl.Slice], None],
    *,
    maximum: bool = False,
    ring_size: int | None = None,
) -> None:
    """Computes one output line, and passes each tile to `store` with its positions and channels.

    `sources` are the input, the weights and the zero point. With `ring_size`, the input is a ring
    buffer that holds row `i` at `i % ring_size`.
    """
    (x_ref, w_ref, zero_point_ref), (image, *coordinates) = sources, line
    channels, dtype = x_ref.shape[-1], (x_ref if zero_point_ref is None else zero_point_ref).dtype
    stride, (before, _) = window.strides[-1], window.padding[-1]
    max_length = window[-1:].get_output_shape((1, *x_ref.shape[-2:]))[1]

    def find_interior(size: Index, length: Index) -> tuple[Index, Index]:
        """Returns the first position whose window avoids the padding, and the count of those."""
        interior_start = loops.min_index(pl.cdiv(before, stride), length)
        stop = loops.cdiv(loops.max_index(size + before - window.spans[-1] + 1, 0), stride)
        return interior_start, loops.max_index(stop - interior_start, 0)

    tile_height = min(_POSITIONS_PER_TILE, find_interior(x_ref.shape[-2], max_length)[1])
    interior_start, interior_count = find_interior(sizes[-1], length)
    if not isinstance(interior_count, int):
        interior_count = lax.select(interior_count >= tile_height, interior_count, np.int32(0))

    def add_tap(accumulator: Array, x: Array, tap: tuple[Index | pl.Slice, ...]) -> Array:
        if w_ref is None:
            return lax.max(accumulator, x) if maximum else accumulator + x
        if zero_point_ref is not None:
            x = x.astype(dtype) - zero_point_ref[0]
        return accumulator + x * w_ref[tap].astype(dtype)

    outer_axes = [_get_tap_range(window, axis, i, sizes) for axis, i in enumerate(coordinates)]

    def compute_tile(positions: pl.Slice, last_axis: _TapRange, channel_slice: pl.Slice) -> None:
        axes = [*outer_axes, last_axis]
        # Prefetch the additional input rows that the next line reads.
        if coordinates and positions.size > 1 and not ring_size:
            *planes, top, left = (origin for origin, _, _ in axes)
            rows = pl.Slice(top + window.spans[-2], min(window.strides[-2], 2, x_ref.shape[-3]))
            position_slice = pl.Slice(left, min(positions.size * min(stride, 2), x_ref.shape[-2]))
            channel_slice = loops.with_prefetch(
                channel_slice, x_ref[image, *planes, rows, position_slice, channel_slice]
            )

        def accumulate_taps(
            rotation: tuple[Index, ...], tap: tuple[Index, ...], accumulator: Array
        ) -> Array:
            if len(tap) == len(axes):
                *outer, start = (
                    a[0] + i * d for a, i, d in zip(axes, tap, window.dilations, strict=True)
                )
                outer = [loops.divmod_index(outer[0], ring_size)[1]] if ring_size else outer
                position_slice = pl.Slice(
                    start, positions.size, stride if positions.size > 1 else 1
                )
                return add_tap(
                    accumulator,
                    x_ref[image, *outer, position_slice, channel_slice],
                    (*tap, *rotation, channel_slice),
                )
            _, low, high = axes[len(tap)]

            def accumulate_tap(i: Index, accumulator: Array) -> Array:
                return accumulate_taps(rotation, (*tap, i), accumulator)

            if (
                len(tap) == len(coordinates)
                and isinstance(high, int)
                and high <= _MAX_UNROLLED_TAPS
            ):
                return functools.reduce(
                    lambda accumulator, i: accumulate_tap(i, accumulator), range(high), accumulator
                )
            return lax.fori_loop(low, high, accumulate_tap, accumulator)

        start = lax.full(
            (positions.size, channel_slice.size),
            reference.get_min_value(dtype) if maximum else 0,
            dtype,
        )
        if w_ref is None or w_ref.ndim == len(axes) + 1:
            return store(accumulate_taps((), (), start), positions, channel_slice)
        group_size = w_ref.shape[-2]
        accumulator = loops.run_loop(
            group_size,
            lambda i, y: accumulate_taps((i,), (), _rotate_channels(y, group_size)),
            start,
        )
        return store(accumulator, positions, channel_slice)

    def compute_positions(positions: pl.Slice, last_axis: _TapRange) -> None:
        width = _choose_tile_width(
            channels, lanes, max_vectors=2 * _POSITIONS_PER_TILE // int(positions.size)
        )
        loops.iterate_slices(channels, width, functools.partial(compute_tile, positions, last_axis))

    def compute_interior(index: Array) -> None:
        # The last tile overlaps its predecessor.
        start = interior_start + lax.min(index * tile_height, interior_count - tile_height)
        compute_positions(
            pl.Slice(start, tile_height), (start * stride - before, 0, window.shape[-1])
        )

    def compute_border(index: Array) -> None:
        position = index + interior_count * lax.convert_element_type(
            index >= interior_start, np.int32
        )
        compute_positions(
            pl.Slice(position, 1), _get_tap_range(window, len(coordinates), position, sizes)
        )

    loops.run_loop_nest([tile_height and loops.cdiv(interior_count, tile_height)], compute_interior)
    loops.run_loop_nest([length - interior_count], compute_border)


def _rotate_channels(x: Array, group_size: int) -> Array:
    """Rotates the channels by one within each group."""
    groups = x.reshape(len(x), -1, group_size)
    return lax.concatenate([groups[..., -1:], groups[..., :-1]], 2).reshape(x.shape)


def _choose_tile_width(channels: int, lanes: int, max_vectors: int) -> int:
    """Returns a tile width of up to `max_vectors` vectors, preferring one that leaves no tail."""
    max_vectors = min(max_vectors, pl.cdiv(channels, lanes))
    return lanes * min(
        range(max_vectors, max_vectors // 2, -1), key=lambda n: channels % (n * lanes)
    )


def _get_tap_range(window: Window, axis: int, position: Index, sizes: Sequence[Index]) -> _TapRange:
    """Returns the window's origin along `axis` at `position`, and its range of in-bounds taps."""
    origin = position * window.strides[axis] - window.padding[axis][0]
    if window.padding[axis] == (0, 0):
        return origin, 0, window.shape[axis]
    dilation = window.dilations[axis]
    low, high = (
        lax.min(lax.div(lax.max(edge - origin, 0) + (dilation - 1), dilation), window.shape[axis])
        for edge in (0, sizes[axis])
    )
    return origin, low, high
