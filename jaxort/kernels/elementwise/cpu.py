"""Elementwise functions on the CPU."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, operands, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

_MIN_ELEMENTS = 4096  # For fewer elements, XLA's fusion with adjacent operations is faster.


def apply_elementwise(
    cpu: Cpu, x: Array, epilogue: Epilogue, *, true_sizes: DynamicSizes = ()
) -> Array:
    arrays = [x, *epilogue.arrays]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if not cpu.is_forced and math.prod(shape) < _MIN_ELEMENTS:
        raise pallas_cpu.UnsupportedError(f"XLA is faster on small arrays: the shape is {shape}")
    dtype = epilogue.infer_lowered_dtype(x.dtype, cpu)
    if dtype is None:
        raise pallas_cpu.UnsupportedError("the function has a primitive or type with no lowering")

    arrays = operands.merge_axes(arrays)
    merged = np.broadcast_shapes(*(array.shape for array in arrays))
    *outer, rows, columns = merged
    if not cpu.is_forced and columns < cpu.target.lanes:
        raise pallas_cpu.UnsupportedError(f"XLA is faster on short rows: the length is {columns}")

    width = 4 * cpu.target.lanes
    threads = pl.cdiv(cpu.threads, math.prod(outer))
    runtime_shape = RuntimeShape(shape, true_sizes, cpu.headroom)
    expected_size = rows * columns * math.prod(runtime_shape.expected.extents) // math.prod(shape)
    size = tiling.choose_block_size(max(expected_size, 1), 1, threads)
    block = (pl.cdiv(size, columns), columns) if size >= columns else (1, size + -size % width)
    spec = pl.BlockSpec((*[None] * len(outer), *block), lambda *ids: ids)

    y = cpu.launch_kernel(
        functools.partial(_run_grid_step, runtime_shape, merged, width, epilogue),
        jax.ShapeDtypeStruct(merged, dtype),
        runtime_shape.operand,
        *arrays,
        grid=(*outer, pl.cdiv(rows, block[0]), pl.cdiv(columns, block[1])),
        in_specs=[pl.no_block_spec, *operands.make_block_specs(arrays, spec)],
        out_specs=spec,
    )
    return y.reshape(shape)


def _run_grid_step(
    runtime_shape: RuntimeShape, shape: tuple[int, ...], width: int, epilogue: Epilogue, *refs: Ref
) -> None:
    """Computes one block, or skips it if it holds only padding."""
    sizes_ref, x_ref, *operand_refs, out_ref = refs

    def compute_row(row: Array) -> None:
        def compute_chunk(columns: pl.Slice) -> None:
            x = operands.read_operand(x_ref, (row, columns))
            operands.store_with_epilogue(x, epilogue, operand_refs, out_ref, (row, columns))

        loops.iterate_slices(out_ref.shape[1], width, compute_chunk)

    rows = loops.count_in_block(pl.program_id(len(shape) - 2), out_ref.shape[0], shape[-2])
    if runtime_shape.dynamic_axes:
        block = (*[1] * (len(shape) - 2), *out_ref.shape)
        first = loops.ravel_index([pl.program_id(i) * n for i, n in enumerate(block)], shape)
        has_data = runtime_shape.has_data(
            runtime_shape.read_sizes(sizes_ref), first, math.prod(block)
        )
        rows = jnp.where(has_data, rows, 0)
    loops.run_loop_nest([rows], compute_row)
