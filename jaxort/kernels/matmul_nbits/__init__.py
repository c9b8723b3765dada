"""Matmul with block-quantized weights: 2-, 4- or 8-bit codes, with one scale per block.

The matrix is stored in panels of `PANEL_WIDTH` columns. `codes` is
[panels, blocks, bytes, PANEL_WIDTH], where a byte holds the codes of consecutive rows, the first in
its low bits. `scales` and `zero_points` broadcast to [panels, blocks, PANEL_WIDTH], and a weight is
`(code - zero_point) * scale`.

With `uses_int8`, which requires 4 bits, each block of activations is rounded to 8 bits. `codes` is
then [panels, blocks, bytes / GROUP_SIZE, PANEL_WIDTH * GROUP_SIZE], so that each group of a
column's bytes is contiguous.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels.backends import Gpu
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.matmul_nbits import cpu, int8
from jaxort.kernels.matmul_nbits.panels import PANEL_WIDTH
from jaxort.kernels.precision import multiply_with_precision
from jaxort.shapes.dynamic_padder import require_static
from jaxort.typing import PyTree


def _round_activations(x: Array, block_count: int, block_size: int) -> Array:
    """Rounds `x` as the integer matmul does. The derivative is that of the identity."""
    *leading, depth = x.shape
    blocks = lax.stop_gradient(x).astype(np.float32)
    blocks = jnp.pad(blocks, [(0, 0)] * len(leading) + [(0, block_count * block_size - depth)])
    integers, scales = int8.quantize_blocks(blocks.reshape(*leading, block_count, block_size))
    error = (integers * scales).reshape(blocks.shape) - blocks
    return (x + error[..., :depth]).astype(x.dtype)


def _compute_reference(
    precision: lax.Precision,
    x: Array,
    codes: Array,
    scales: Array,
    zero_points: Array,
    group_indices: Array | None,
    epilogue: Epilogue,
    *,
    bits: int,
    columns: int,
    uses_int8: bool = False,
    rounds: bool = True,
) -> Array:
    """`group_indices`, if given, selects each row's scale and zero point instead of its block."""
    (panels, blocks, *_), depth = codes.shape, x.shape[-1]
    if uses_int8:
        groups = codes.reshape(panels, blocks, -1, PANEL_WIDTH, int8.GROUP_SIZE)
        codes = groups.swapaxes(3, 4).reshape(panels, blocks, -1, PANEL_WIDTH)
        x = _round_activations(x, blocks, codes.shape[2] * 8 // bits) if rounds else x
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape(1, 1, 1, -1, 1)
    unpacked = (codes[:, :, :, None] >> shifts & 2**bits - 1).reshape(
        panels, blocks, -1, PANEL_WIDTH
    )
    scales, zero_points = (
        jnp.broadcast_to(p, (panels, blocks, PANEL_WIDTH)) for p in (scales, zero_points)
    )
    if group_indices is not None:
        unpacked = unpacked.reshape(panels, -1, 1, PANEL_WIDTH)[:, :depth]
        scales, zero_points = (p.take(group_indices[:depth], 1) for p in (scales, zero_points))
    scales, zero_points = (p[:, :, None].astype(x.dtype) for p in (scales, zero_points))
    w = (unpacked.astype(x.dtype) - zero_points) * scales
    w = w.transpose(1, 2, 0, 3).reshape(-1, panels * PANEL_WIDTH)[:depth, :columns]
    return epilogue(multiply_with_precision(jnp.matmul, x, w, precision))


def _compute_on_gpu(gpu: Gpu, *arguments: PyTree, **keywords: PyTree) -> Array:
    """Leaves the activations unrounded, like onnxruntime's CUDA provider."""
    return _compute_reference(gpu.precision, *arguments, **keywords, rounds=False)


def _get_dynamic_sizes(x: Array, *rest: PyTree, **_: object) -> tuple[int, ...]:
    require_static("matrix", (x.shape[-1], [array.shape for array in rest[:3]]))
    return x.shape[:-1]


matmul_nbits = Kernel(
    "matmul_nbits",
    _compute_reference,
    cpu.compute_matmul,
    _compute_on_gpu,
    padding=PaddingRule(_get_dynamic_sizes),
    row_arguments=(0,),
    has_slow_reference=True,  # It expands all the weights in each call.
)
