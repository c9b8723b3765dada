"""Block-quantized matmul in float32.

For a few rows, weights are dequantized in registers. Otherwise each panel is dequantized into
scratch, and multiplied by the GEMM microkernel.
"""

import functools
from collections.abc import Iterator

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.matmul_nbits import panels
from jaxort.kernels.matmul_nbits.panels import Algorithm, ColumnTile, RowMultiplier
from jaxort.kernels.runtime_shapes import RuntimeShape

_F32 = np.dtype(np.float32)


def plan_matmul(
    cpu: Cpu, x: Array, row_shape: RuntimeShape, block_size: int, bits: int
) -> Algorithm:
    """`x` is [rows, depth], where the depth is a multiple of `block_size`."""
    (rows, depth), (height, width) = x.shape, panels.choose_gemm_tile(cpu, row_shape, _F32)
    codes_per_byte, block_bytes, block_count = (
        8 // bits,
        block_size * bits // 8,
        depth // block_size,
    )

    def unpack_byte(
        weights: ColumnTile, block: Index, byte: Index, zero_point: Array
    ) -> Iterator[tuple[Index, Array]]:
        """Yields the index and `code - zero_point` of each weight row that `byte` holds."""
        packed = weights.read_codes(block, byte).astype(np.int32)
        for i in range(codes_per_byte):
            code = lax.shift_right_logical(packed, np.int32(i * bits)) & 2**bits - 1
            yield block * block_size + byte * codes_per_byte + i, code.astype(_F32) - zero_point

    def prepare_gemv(x_ref: Ref, weights: ColumnTile) -> RowMultiplier:
        def add_block(block: Index, accumulator: Array) -> Array:
            def add_byte(byte: Index, sums: list[Array]) -> list[Array]:
                pairs = zip(sums, unpack_byte(weights, block, byte, zero_point), strict=True)
                return [total + x_ref[:, pl.ds(k, 1)] * w[None] for total, (k, w) in pairs]

            scale, zero_point = weights.read_parameters(weights.prefetch_ahead(block))
            sums = loops.run_loop(block_bytes, add_byte, [zeros] * codes_per_byte)
            return accumulator + functools.reduce(lax.add, sums) * scale[None]

        zeros = lax.full((rows, width), 0, _F32)
        return lambda _: loops.run_loop(block_count, add_block, zeros)

    def prepare_gemm(x_ref: Ref, w_ref: Ref, weights: ColumnTile) -> RowMultiplier:
        def dequantize_block(block: Index) -> None:
            def dequantize_byte(byte: Index) -> None:
                for k, w in unpack_byte(weights, block, byte, zero_point):
                    w_ref[k] = w * scale

            scale, zero_point = weights.read_parameters(block)
            loops.run_loop_nest([block_bytes], dequantize_byte)

        loops.run_loop_nest([block_count], dequantize_block)
        return lambda tile_rows: loops.compute_matmul_tile(
            (height, width), depth, lambda k: (x_ref[tile_rows, k], w_ref[k])
        )

    if rows <= panels.MAX_GEMV_ROWS:
        return Algorithm((rows, width), [x], [], lambda ref: functools.partial(prepare_gemv, ref))
    scratch = pl.ANY((depth, width), _F32)
    return Algorithm(
        (height, width), [x], [scratch], lambda *refs: functools.partial(prepare_gemm, *refs)
    )
