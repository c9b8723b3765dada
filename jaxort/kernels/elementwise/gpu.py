"""Elementwise functions on Hopper. A grid step loads a chunk of one row directly into registers."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxort.kernels import gpu_calls, operands
from jaxort.kernels.backends import Gpu, UnsupportedError
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref, divmod_index

_ACCESS_BYTES = 16  # The widest load that a thread can issue.
_MAX_OPERANDS = 256  # A kernel launch accepts 4 KB of pointers.


def apply_elementwise(gpu: Gpu, x: Array, epilogue: Epilogue) -> Array:
    if not gpu.is_forced:
        raise UnsupportedError("XLA is as fast: both reach the bandwidth of a copy")
    gpu.require_mosaic()
    fused, result, unfused = epilogue.require_fusible_prefix(x, gpu)
    arrays = operands.merge_axes([x, *fused.arrays])
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if result.size < gpu_calls.WARPGROUP_SIZE or len(arrays) > _MAX_OPERANDS:
        raise UnsupportedError(
            f"the result is too small ({result.size}), or the operands too many ({len(arrays)})"
        )
    if shape[-1] < gpu_calls.WARPGROUP_SIZE:
        arrays = [operands.collapse_axes(array, shape, [len(shape)]) for array in arrays]
        shape = (result.size,)

    # Every chunk starts at a multiple of `vector_size`, including the last of a row.
    max_itemsize = max(result.dtype.itemsize, *(array.dtype.itemsize for array in arrays))
    vector_size = math.gcd(shape[-1], _ACCESS_BYTES // max_itemsize)
    while vector_size * gpu_calls.WARPGROUP_SIZE > shape[-1]:
        vector_size //= 2
    chunk_size = gpu_calls.WARPGROUP_SIZE * vector_size
    chunk_size *= min(shape[-1] // chunk_size, max(1, _ACCESS_BYTES // max_itemsize // vector_size))
    y = gpu_calls.launch_kernel(
        gpu,
        functools.partial(_run_grid_step, fused, chunk_size, vector_size),
        jax.ShapeDtypeStruct(shape, result.dtype),
        arrays,
        steps=math.prod(shape[:-1]) * pl.cdiv(shape[-1], chunk_size),
        name="jaxort_elementwise",
    )
    return unfused(y.reshape(result.shape))


def _run_grid_step(
    epilogue: Epilogue,
    chunk_size: int,
    vector_size: int,
    step: Array,
    refs: Sequence[Ref],
    out_ref: Ref,
) -> None:
    *outer, columns = out_ref.shape
    row, chunk = divmod_index(step, pl.cdiv(columns, chunk_size))
    # A ragged last chunk is clamped, and overlaps its predecessor.
    index: list[Index | slice | pl.Slice] = [
        pl.ds(jnp.minimum(chunk * chunk_size, columns - chunk_size), chunk_size)
    ]
    for size in reversed(outer):
        row, i = divmod_index(row, size)
        index.insert(0, i)
    layout = plgpu.Layout.WG_STRIDED((chunk_size,), vec_size=vector_size)

    def read_operand(ref: Ref) -> Array:
        operand_index = tuple(i if n > 1 else 0 for i, n in zip(index, ref.shape, strict=True))
        if ref.shape[-1] == 1:
            return ref[operand_index]
        return plgpu.load(ref.at[operand_index], layout=layout, optimized=False)

    x, *arrays = map(read_operand, refs)
    out_ref[*index] = epilogue.apply_in_kernel(x, arrays, "mosaic_gpu")
