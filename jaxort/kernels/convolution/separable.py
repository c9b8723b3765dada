"""Fuses a depthwise convolution with the pointwise expansion and projection around it.

The intermediate images are the largest in a mobile network, and may not fit in the cache. On the
CPU, a grid step computes one output line at a time, and keeps only the expanded lines that the
window covers, in a ring buffer.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, operands, stencil, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.convolution import cpu as cpu_convolution
from jaxort.kernels.convolution import reference
from jaxort.kernels.convolution.weights import PanelWeights, Weights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.kernels.window import Window
from jaxort.shapes import sizes
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes
from jaxort.typing import PyTree

Stage = tuple[Any, Epilogue]  # A convolution's weights and its epilogue.

_POINTWISE: dict[str, Any] = {"window": Window.make_pointwise(2), "groups": 1}
_MIN_IMAGE_BYTES = 2**20  # A smaller image stays in the cache without fusion.
_MIN_LINE_LENGTH = 24  # In pixels. The weights are reloaded for each line,
_MAX_WEIGHT_COUNT = 32_768  # so there must be few of them.


def should_fuse(expanded: Array, w: Weights, window: Window) -> bool:
    """Whether the convolution by `w` that writes or reads `expanded` should be fused."""
    if not isinstance(w, PanelWeights) or window != _POINTWISE["window"]:
        return False
    # A symbolic size counts as its hint. An unbacked one has none, and rules fusion out.
    shape = [sizes.get_hint(n) or 0 for n in expanded.shape]
    is_dense_float32 = w.groups == 1 and w.patch_dtype == expanded.dtype == np.float32
    is_large = 4 * math.prod(shape) >= _MIN_IMAGE_BYTES and shape[2] >= _MIN_LINE_LENGTH
    return is_dense_float32 and is_large and math.prod(w.shape) <= _MAX_WEIGHT_COUNT


def _run_unfused(
    convolve: Callable[..., Array],
    apply_stencil: Callable[..., Array],
    context: Cpu | lax.Precision,
    x: Array,
    expansion: Stage | None,
    depthwise: Stage,
    projection: Stage | None,
    *,
    window: Window,
    true_sizes: tuple[DynamicSizes, DynamicSizes] = ((), ()),
) -> Array:
    """Runs the stages one after another, passing `context` as each one's first argument."""
    if expansion:
        x = convolve(context, x, expansion[0], None, expansion[1], **_POINTWISE)
    x = window.mask_padding(x, true_sizes[0], 0)
    x = apply_stencil(context, x, depthwise[0], None, depthwise[1], window=window)
    return (
        convolve(context, x, projection[0], None, projection[1], **_POINTWISE) if projection else x
    )


def _run_fused_on_cpu(
    cpu: Cpu,
    x: Array,
    expansion: Stage | None,
    depthwise: Stage,
    projection: Stage | None,
    *,
    window: Window,
    true_sizes: tuple[DynamicSizes, DynamicSizes] = ((), ()),
) -> Array:
    stages = expansion, depthwise, projection
    expanded_shape = (*x.shape[:3], depthwise[0].shape[-1])
    depthwise_shape = (*window.get_output_shape(expanded_shape), expanded_shape[3])
    result_shape = (*depthwise_shape[:3], projection[0].shape[0]) if projection else depthwise_shape
    arrays: list[Any] = []
    for stage, shape in zip(stages, (expanded_shape, depthwise_shape, result_shape), strict=True):
        if stage is None:
            arrays.append(None)
            continue
        w, epilogue = stage
        _, y, unfused = epilogue.split_fusible(jax.ShapeDtypeStruct(shape, np.float32), cpu)
        if unfused.functions or y.dtype != x.dtype:
            return _run_unfused(
                cpu_convolution.compute_convolution,
                stencil.KERNEL.cpu,
                cpu,
                x,
                *stages,
                window=window,
                true_sizes=true_sizes,
            )
        collapsed = [operands.collapse_axes(array, shape, (2, 1, 1)) for array in epilogue.arrays]
        arrays.append((w.data if isinstance(w, PanelWeights) else w, collapsed))

    leaves, treedef = jax.tree.flatten(arrays)
    epilogues = [stage and stage[1] for stage in stages]
    lines = math.prod(result_shape[:2])
    # The halo lines between two steps are expanded twice, so steps are long.
    lines_per_step = pl.cdiv(lines, cpu.threads * max(1, lines // (64 * cpu.threads)))
    ring_shape = (
        (1, pl.next_power_of_2(window.spans[0]), *expanded_shape[2:]) if expansion else (1,)
    )
    shapes = (
        RuntimeShape(x.shape[1:3], true_sizes[0]),
        RuntimeShape(result_shape[:3], true_sizes[1]),
    )
    y = cpu.launch_kernel(
        functools.partial(_run_grid_step, cpu, window, *shapes, treedef, epilogues),
        jax.ShapeDtypeStruct((lines, *result_shape[2:]), x.dtype),
        x,
        *(shape.operand for shape in shapes),
        *leaves,
        grid=(pl.cdiv(lines, lines_per_step),),
        shares_blocks=True,
        scratch_shapes=[pl.ANY(ring_shape, x.dtype), pl.ANY(depthwise_shape[2:], x.dtype)],
    )
    return y.reshape(result_shape)


def _run_grid_step(
    cpu: Cpu,
    window: Window,
    input_shape: RuntimeShape,
    output_shape: RuntimeShape,
    treedef: jax.tree_util.PyTreeDef,
    epilogues: Sequence[Any],
    *refs: Ref,
) -> None:
    x_ref, input_sizes_ref, output_sizes_ref, *leaves, out_ref, ring_ref, depthwise_ref = refs
    expansion, depthwise, projection = stages = treedef.unflatten(leaves)
    height, width = input_shape.read_sizes(input_sizes_ref)
    *line_counts, length = output_shape.read_sizes(output_sizes_ref)
    all_lines = RuntimeShape(output_shape.extents[:2], output_shape.true_sizes[:2])
    lines = all_lines.partition_tiles(line_counts, 1, pl.program_id(0), pl.num_programs(0))
    ring_size = ring_ref.shape[1] if expansion else None

    def make_store(
        stage: int, line: Index, ref: Ref
    ) -> Callable[[Array, pl.Slice, pl.Slice], None]:
        def store_tile(y: Array, *index: pl.Slice) -> None:
            arrays = [
                operands.read_operand(operand_ref, (line, *index))
                for operand_ref in stages[stage][1]
            ]
            ref[index] = jnp.broadcast_to(epilogues[stage].apply_in_kernel(y, arrays), y.shape)

        return store_tile

    def compute_line(local_line: Index) -> None:
        line = lines.get_start_row(local_line)
        image, output_row = loops.divmod_index(line, all_lines.extents[1])

        def expand_row(row: Index) -> None:
            row_ref = ring_ref.at[0, loops.divmod_index(row, ring_ref.shape[1])[1]]
            store_tile = make_store(0, image * x_ref.shape[1] + row, row_ref)
            _multiply_line(
                cpu, x_ref.at[image, row], width, expansion[0], row_ref.shape[1], store_tile
            )

        if expansion:
            window_start = output_row * window.strides[0] - window.padding[0][0]
            buffered_rows = (
                (local_line > 0) * (output_row > 0) * max(window.spans[0] - window.strides[0], 0)
            )
            start, stop = (
                loops.max_index(window_start + buffered_rows, 0),
                loops.min_index(window_start + window.spans[0], height),
            )
            loops.run_loop_nest([stop - start], lambda i: expand_row(start + i))
        stencil.cpu.compute_line(
            window,
            cpu.target.lanes,
            (ring_ref if expansion else x_ref, depthwise[0], None),
            (height, width),
            length,
            [0 if expansion else image, output_row],
            make_store(1, line, depthwise_ref if projection else out_ref.at[line]),
            ring_size=ring_size,
        )
        if projection:
            store_tile = make_store(2, line, out_ref.at[line])
            _multiply_line(cpu, depthwise_ref, length, projection[0], out_ref.shape[2], store_tile)

    loops.run_loop_nest([lines.count], compute_line)


def _multiply_line(
    cpu: Cpu, x_ref: Ref, length: Index, w_ref: Ref, columns: int, store: Callable[..., None]
) -> None:
    """Multiplies `length` pixels by packed weights, and passes each tile to `store`."""
    (pixels, depth), (_, panels, blocks, block, width, _) = x_ref.shape, w_ref.shape
    height = tiling.choose_tile_height(pixels, width, np.dtype(np.float32), cpu.target)
    panels_ref = w_ref.reshape(panels, blocks * block, width)

    def multiply_panel(column_slice: pl.Slice) -> None:
        panel, _ = loops.divmod_index(column_slice.start, width)

        def multiply_tile(tile: Index) -> None:
            rows = loops.clamp_slice(tile * height, height, pixels)
            accumulator = loops.compute_matmul_tile(
                (height, column_slice.size),
                depth,
                lambda k: (x_ref[rows, k], panels_ref[panel, k, : column_slice.size]),
            )
            store(accumulator, rows, column_slice)

        loops.run_loop_nest([loops.cdiv(length, height)], multiply_tile)

    loops.iterate_slices(columns, width, multiply_panel)


def _get_dynamic_sizes(x: Array, *_: Stage | None, window: Window) -> PyTree:
    require_static("channel count", x.shape[-1:])
    return window.get_dynamic_sizes(x.shape)


KERNEL = Kernel(
    "separable",
    functools.partial(_run_unfused, reference.compute_convolution, stencil.KERNEL.reference),
    _run_fused_on_cpu,
    padding=PaddingRule(_get_dynamic_sizes, None),
    row_arguments=(0,),
)
