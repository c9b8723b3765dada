"""Operators on block-quantized weights of 2, 4 or 8 bits, which stay packed in memory."""

import math

import jax.numpy as jnp
import numpy as np

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.convolution.weights import try_narrow_to_16_bits
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.matmul_nbits import matmul_nbits
from jaxort.kernels.matmul_nbits.int8 import GROUP_SIZE
from jaxort.kernels.matmul_nbits.panels import PANEL_WIDTH
from jaxort.ops.common import Array, GraphBuilder, Value, get_array_namespace, normalize_axis
from jaxort.ops.context import LoweringContext
from jaxort.ops.microsoft.fused import emit_sum, microsoft
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard.indexing import require_in_range


def unpack_codes(packed: Array, bits: int) -> Array:
    """Unpacks each byte on the last axis into codes of `bits` bits, least significant first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[(None,) * packed.ndim]
    codes = packed[..., None] >> shifts & 2**bits - 1
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def supports_int8(accuracy_level: int, bits: int, block_size: int) -> bool:
    """Returns whether a matmul with these attributes may round its activations to int8."""
    return (accuracy_level, bits) == (4, 4) and block_size in (16, 32, 64, 128, 256)


@microsoft("MatMulNBits")
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    group_indices: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
    weight_prepacked: int = 0,
    builder: GraphBuilder,
) -> Value:
    """Only `accuracy_level=4` lowers the precision, and only where onnxruntime does so too."""
    if weight_prepacked or bits not in (2, 4, 8):
        raise NotImplementedError("bits must be 2, 4 or 8, and weight_prepacked must be 0")
    block_count = math.ceil(K / block_size)
    zeros: np.ndarray | Value
    is_packed = zero_points is None or builder.get_dtype(zero_points) == np.uint8
    if zero_points is None:
        zeros = np.full((1, 1, 1), 2 ** (bits - 1), np.float32)
    else:
        zeros = builder.PackPanels(
            zero_points, shape=(N, block_count), bits=bits if is_packed else None
        )
    uses_int8 = (
        supports_int8(accuracy_level, bits, block_size) and is_packed and group_indices is None
    )
    group_size = GROUP_SIZE if uses_int8 else 1
    codes = builder.PackPanels(
        b, shape=(N, block_count, block_size * bits // 8), group_size=group_size
    )
    scales = builder.PackScales(scales, shape=(N, block_count))
    y = builder.BlockProduct(
        a, codes, scales, zeros, group_indices, bits=bits, shape=(K, N), uses_int8=uses_int8
    )
    return emit_sum(builder, y, bias)


@op("PackPanels", domain=INTERNAL, numpy=True)
def pack_panels(
    x: Array, *, shape: tuple[int, ...], bits: int | None = None, group_size: int = 1
) -> Array:
    """Converts [columns, ...] to [panels, ..., PANEL_WIDTH]. With `bits`, unpacks rows first.

    `group_size` adjacent elements of a column stay adjacent, and so lengthen the last axis.
    """
    xp = get_array_namespace(x)
    x = unpack_codes(x.reshape(shape[0], -1), bits)[:, : shape[1]] if bits else x.reshape(shape)
    x = xp.pad(x, [(0, -shape[0] % PANEL_WIDTH)] + [(0, 0)] * (x.ndim - 1))
    inner_shape = (*shape[1:-1], shape[-1] // group_size)
    x = xp.moveaxis(x.reshape(-1, PANEL_WIDTH, *inner_shape, group_size), 1, -2)
    return x.reshape(-1, *inner_shape, PANEL_WIDTH * group_size)


@op("PackScales", domain=INTERNAL, numpy=True)
def pack_scales(x: Array, *, shape: tuple[int, int], context: LoweringContext) -> Array:
    """The scales are a fifth of a 4-bit model's bytes. Those of 16-bit weights fit in 16 bits."""
    x = pack_panels(x, shape=shape)
    is_compressible = context.packing.may_compress and x.dtype == np.float32
    return try_narrow_to_16_bits(x) if is_compressible and isinstance(x, np.ndarray) else x


@op("BlockProduct", domain=INTERNAL)
def multiply_blocks(
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array,
    group_indices: Array | None = None,
    *,
    bits: int,
    shape: tuple[int, int],
    uses_int8: bool = False,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
    context: LoweringContext,
) -> Array:
    if x.shape[-1:] != shape[:1]:
        raise ValueError(f"the last dimension of the input must be K, which is {shape[0]}")
    if group_indices is not None:
        require_in_range(context, group_indices, scales.shape[1])
    return matmul_nbits(
        config,
        x,
        codes,
        scales,
        zeros,
        group_indices,
        epilogue,
        bits=bits,
        columns=shape[1],
        uses_int8=bool(uses_int8),
    )


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    builder: GraphBuilder,
) -> Value:
    return builder.GatherBlocks(
        data,
        indices,
        scales,
        zero_points,
        bits=bits,
        block_size=block_size,
        axes=(gather_axis, quantize_axis),
        output_type=builder.get_dtype(scales),
    )


@op("GatherBlocks", domain=INTERNAL)
def gather_blocks(
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: int,
    block_size: int,
    axes: tuple[int, int],
    context: LoweringContext,
) -> Array:
    gather_axis, quantize_axis = (normalize_axis(axis, data.ndim) for axis in axes)
    size, is_packed, flat_indices = data.shape[gather_axis], data.dtype == np.uint8, indices.ravel()
    require_in_range(context, flat_indices, size)
    flat_indices = jnp.where(flat_indices < 0, flat_indices + size, flat_indices)
    block_size = block_size or data.shape[quantize_axis]

    def gather_as_float(x: Array, positions: Array) -> Array:
        x = x.take(positions, gather_axis, mode="clip")
        return (unpack_codes(x, bits) if x.dtype == np.uint8 else x).astype(np.float32)

    def gather_parameter(parameter: Array) -> Array:
        if gather_axis == quantize_axis:
            return gather_as_float(parameter, flat_indices // block_size)
        return gather_as_float(parameter, flat_indices).take(
            np.arange(codes.shape[quantize_axis]) // block_size, quantize_axis
        )

    codes = gather_as_float(data, flat_indices)
    offsets = (
        2 ** (bits - 1) * is_packed
        if zeros is None
        else gather_parameter(zeros)[
            *map(slice, codes.shape[:gather_axis]), :, *map(slice, codes.shape[gather_axis + 1 :])
        ]
    )
    y = ((codes - offsets) * gather_parameter(scales)).astype(scales.dtype)
    return y.reshape(*y.shape[:gather_axis], *indices.shape, *y.shape[gather_axis + 1 :])
