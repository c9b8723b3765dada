"""Elementwise functions on a TPU."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jaxort.kernels import operands, tpu_calls
from jaxort.kernels.backends import Tpu
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Ref

_LANES, _SUBLANES = 128, 32  # The shape of a vector register of bytes.
_MAX_COLUMNS = 1024
_BLOCK_WORDS = 2**20  # For all arrays together. Each is double-buffered in 16 MB of VMEM.


def apply_elementwise(tpu: Tpu, x: Array, epilogue: Epilogue) -> Array:
    fused, result, unfused = epilogue.require_fusible_prefix(x, tpu)
    arrays = operands.merge_axes([x, *fused.arrays])
    *outer, rows, columns = np.broadcast_shapes(*(array.shape for array in arrays))
    if rows == 1 and columns % _LANES == 0:  # A single row would use one sublane per register.
        row_length = math.gcd(columns, _MAX_COLUMNS)
        arrays = [x.reshape(*x.shape[:-2], -1, min(row_length, x.shape[-1])) for x in arrays]
        rows, columns = columns // row_length, row_length
    budget = _BLOCK_WORDS // (len(arrays) + 1) // _SUBLANES
    width = min(columns, max(_LANES, budget - budget % _LANES))
    height = min(rows, _SUBLANES * max(1, budget // (width + -width % _LANES)))
    y = tpu_calls.launch_kernel(
        tpu,
        functools.partial(_run_grid_step, fused),
        jax.ShapeDtypeStruct((*outer, rows, columns), result.dtype),
        pl.BlockSpec((*[None] * len(outer), height, width), lambda *ids: ids),
        [],
        arrays,
        grid=(*outer, pl.cdiv(rows, height), pl.cdiv(columns, width)),
        name="jaxort_elementwise",
    )
    return unfused(y.reshape(result.shape))


def _run_grid_step(
    epilogue: Epilogue, broadcast_operands: Sequence[tpu_calls.BroadcastOperand], out_ref: Ref
) -> None:
    x, *arrays = (operand.read_block() for operand in broadcast_operands)
    out_ref[...] = epilogue.apply_in_kernel(jnp.broadcast_to(x, out_ref.shape), arrays)
