"""Integer convolution on a TPU. A grid step accumulates the matmul of one block of one tap."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxort.kernels import tpu_calls
from jaxort.kernels.backends import Tpu, UnsupportedError
from jaxort.kernels.convolution import implicit_gemm
from jaxort.kernels.convolution.implicit_gemm import ImplicitGemm, PlaneTraversal
from jaxort.kernels.convolution.weights import Weights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, Ref, divmod_index
from jaxort.kernels.window import Window

_ALIGNMENT = implicit_gemm.Alignment(
    rows=32, strip=32, depth=128, columns=128
)  # One vector register of int8.


def compute_convolution(
    tpu: Tpu,
    x: Array,
    w: Weights,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    groups: int,
) -> Array:
    if tpu.generation not in (5, 6):
        raise UnsupportedError(f"TPU v{tpu.generation} has no int8 matmul")
    return implicit_gemm.compute_convolution(
        tpu, _ALIGNMENT, _run_gemm, x, w, zero_point, epilogue, window, groups
    )


def _run_gemm(tpu: Tpu, gemm: ImplicitGemm) -> Array:
    (planes, rows, columns), traversal = gemm.result.shape, gemm.traversal
    height, width, depth = min(rows, 512), math.gcd(columns, 256), math.gcd(gemm.x.shape[2], 512)
    block_count = gemm.w.shape[1] // depth

    def get_input_block(plane: Array, row: Array, column: Array, block: Array) -> tuple[Index, ...]:
        tap, block_in_tap = divmod_index(block, block_count // traversal.tap_count)
        return (
            jnp.clip(traversal.get_input_plane(plane, tap)[0], 0, len(gemm.x) - 1),
            row,
            block_in_tap,
        )

    spec = pl.BlockSpec((None, height, width), lambda plane, row, column, _: (plane, row, column))
    return tpu_calls.launch_kernel(
        tpu,
        functools.partial(_run_grid_step, traversal, block_count, gemm.epilogue),
        gemm.result,
        spec,
        [
            (gemm.x, pl.BlockSpec((None, height, depth), get_input_block)),
            (gemm.w, pl.BlockSpec((width, depth), lambda _, __, column, block: (column, block))),
        ],
        [gemm.fill.reshape(1, 1, 1), *gemm.epilogue.arrays],
        grid=(planes, pl.cdiv(rows, height), columns // width, block_count),
        name="jaxort_convolution",
        scratch=[pltpu.VMEM((height, width), np.dtype(np.int32))],
    )


def _run_grid_step(
    traversal: PlaneTraversal,
    block_count: int,
    epilogue: Epilogue,
    x_ref: Ref,
    w_ref: Ref,
    broadcast_operands: Sequence[tpu_calls.BroadcastOperand],
    out_ref: Ref,
    accumulator_ref: Ref,
) -> None:
    fill, *epilogue_operands = broadcast_operands
    block = pl.program_id(3)
    x = x_ref[...]
    if traversal.window.is_padded:
        _, is_inside = traversal.get_input_plane(
            pl.program_id(0), divmod_index(block, block_count // traversal.tap_count)[0]
        )
        x = jnp.where(is_inside, x.astype(np.int32), fill.ref[0]).astype(np.int8)

    @pl.when(block == 0)
    def clear_accumulator() -> None:
        accumulator_ref[...] = jnp.zeros_like(accumulator_ref)

    accumulator_ref[...] += lax.dot_general(
        x, w_ref[...], (((1,), (1,)), ((), ())), preferred_element_type=np.int32
    )

    @pl.when(block == block_count - 1)
    def store_result() -> None:
        out_ref[...] = epilogue.apply_in_kernel(
            accumulator_ref[...], [x.read_block() for x in epilogue_operands]
        )
