"""Packs convolution weights into the layouts that the kernels read."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort import pallas_cpu
from jaxort.kernels.precision import cast_to_precision
from jaxort.typing import Array

_SIGN_OFFSET = np.int8(-128)
_BLOCK_BYTES = 20 * 1024  # A block of a panel stays in the L1 cache while all tiles use it.


@dataclasses.dataclass(frozen=True)
class PackedWeights:
    """Represents an array of `dtype` and `shape`, which is [outputs, inputs per group, *window].

    Integers are stored as `to_signed` returns them, and `sums` holds each output's sum of weights.
    """

    data: Any
    sums: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def accumulator_dtype(self) -> np.dtype:
        return np.dtype(np.int32) if self.dtype.kind in "iu" else self.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowMajorWeights(PackedWeights):
    """`data` is [outputs, *window, inputs per group], the layout that tensor cores read."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PanelWeights(PackedWeights):
    """Weights packed for the CPU's GEMM microkernel.

    `data` is [groups, panels, blocks, depth, width, pack]. A panel holds `width` outputs, and the
    blocks, depth and pack axes together run over the window and the inputs. The pack axis holds the
    elements that one dot instruction accumulates into one lane. Depthwise weights are
    [*window, channels], and those of narrow groups [*window, rotation, channels], as the stencil
    kernel reads them.

    float32 weights may be stored in 16 bits. With a pack size of 1 that is lossless, and they are
    multiplied in float32. With a pack size of 2 they are multiplied in bfloat16.
    """

    groups: int = dataclasses.field(metadata={"static": True})
    target: pallas_cpu.Target = dataclasses.field(metadata={"static": True})

    @property
    def patch_dtype(self) -> np.dtype:
        """The dtype of the patches that these weights multiply."""
        if self.dtype.kind in "iu":
            return self.target.integer_dot.lhs
        return self.dtype if self.data.shape[-1] == 1 else self.data.dtype


type Weights = Array | PackedWeights


def is_depthwise(shape: tuple[int, ...], groups: int) -> bool:
    return groups > 1 and shape[:2] == (groups, 1)


def has_narrow_groups(w: Weights, groups: int, target: pallas_cpu.Target) -> bool:
    """Whether gathering a group's patches would take longer than multiplying them."""
    outputs, inputs, *window = w.shape
    has_square_groups = groups > 1 and outputs == groups * inputs and math.prod(window) > 1
    return (
        has_square_groups
        and w.dtype == np.float32
        and inputs < target.lanes
        and target.lanes % inputs == 0
    )


def to_signed[ArrayT: Array](x: ArrayT) -> ArrayT:
    """Returns a uint8 `x` minus 128 as int8, and any other `x` unchanged."""
    return x.__array_namespace__().add(x.view(np.int8), _SIGN_OFFSET) if x.dtype == np.uint8 else x


def to_unsigned(x: jax.Array) -> jax.Array:
    """Inverts `to_signed`. XLA cancels the two additions, but would not cancel two XORs."""
    return (x + _SIGN_OFFSET).view(np.uint8)


def to_hwio(w: Weights) -> Array:
    """Returns packed or unpacked `w` as a signed array of [*window, inputs per group, outputs]."""
    if isinstance(w, RowMajorWeights):
        return w.data.transpose(*range(1, w.ndim), 0)
    if not isinstance(w, PackedWeights):
        return to_signed(w).transpose(*range(2, w.ndim), 1, 0)
    assert isinstance(w, PanelWeights)
    outputs, inputs, *window = w.shape
    if is_depthwise(w.shape, w.groups):
        return w.data[..., None, :]
    if has_narrow_groups(w, w.groups, w.target):
        return _from_rotation_order(w.data)
    _, panels, _, _, width, _ = w.data.shape
    matrix = w.data.transpose(2, 3, 5, 0, 1, 4).reshape(-1, w.groups, panels * width)
    matrix = matrix[: math.prod(w.shape[1:]), :, : outputs // w.groups]
    matrix = matrix.astype(w.dtype) if w.dtype == np.float32 else matrix
    return matrix.reshape(*window, inputs, outputs)


def pack_rows(w: Weights, precision: lax.Precision = lax.Precision.HIGHEST) -> RowMajorWeights:
    """Packs `w` for tensor cores, keeping its kind of array (NumPy or JAX)."""
    if isinstance(w, RowMajorWeights):
        return w
    data = cast_to_precision(to_hwio(w), precision).transpose(-1, *range(w.ndim - 1))
    sums = data.sum(tuple(range(1, w.ndim)), dtype=np.int32) if w.dtype.kind in "iu" else None
    return RowMajorWeights(data, sums, w.shape, w.dtype)


def pack_panels(
    w: Weights,
    groups: int,
    target: pallas_cpu.Target,
    *,
    round_to_bfloat16: bool = False,
    compress: bool = False,
) -> PanelWeights:
    """Packs `w` for the CPU `target`, keeping its kind of array (NumPy or JAX).

    float32 is stored in 16 bits with `round_to_bfloat16` if `target` has a bfloat16 dot
    instruction, and with `compress` if that is lossless.
    """
    if isinstance(w, PanelWeights):
        return w
    is_float = w.dtype.kind not in "iu"
    data, sums = to_hwio(w), None
    data, xp = data.astype(w.dtype, copy=False) if is_float else data, data.__array_namespace__()
    if is_depthwise(w.shape, groups):
        return PanelWeights(data[..., 0, :], None, w.shape, w.dtype, groups, target)
    if has_narrow_groups(w, groups, target):
        return PanelWeights(_to_rotation_order(data), None, w.shape, w.dtype, groups, target)

    # Quantizers often restrict weights to 7 bits, so that `vpmaddubsw` cannot saturate.
    if not is_float and xp is np and data.min() >= -64 and data.max() <= 64:
        target = target.with_seven_bit_dot()
    from jaxort.kernels import tiling  # It imports Pallas, which cached weights do not need.

    depth, columns = math.prod(w.shape[1:]), w.shape[0] // groups
    pack_size = 1 if is_float else target.integer_dot.group
    width = tiling.choose_tile_width(columns, data.dtype, target)
    if data.dtype == np.float32 and round_to_bfloat16 and target.bfloat16_dot:
        data, pack_size = data.astype(jnp.bfloat16), 2
    block_count, block_depth = _choose_depth_blocks(
        -(-depth // pack_size), width * pack_size * data.dtype.itemsize
    )
    if data.dtype == np.float32 and compress and xp is np:
        data = try_narrow_to_16_bits(np.asarray(data))
    data = data.reshape(depth, groups, columns)
    if not is_float:
        sums = data.sum(axis=0, dtype=np.int32).reshape(-1)
    padding = [(0, block_count * block_depth * pack_size - depth), (0, 0), (0, -columns % width)]
    if any(after for _, after in padding):
        data = xp.pad(data, padding)
    data = data.reshape(block_count, block_depth, pack_size, groups, -1, width).transpose(
        3, 4, 0, 1, 5, 2
    )
    return PanelWeights(data, sums, w.shape, w.dtype, groups, target)


def _to_rotation_order(w: Array) -> Array:
    """Orders narrow-group weights for the stencil kernel, as [*window, rotation, channels].

    In each rotation, an input's weight is that of the output whose accumulator is then in its lane.
    """
    rotation, source = np.indices([w.shape[-2]] * 2)
    return _permute_within_groups(w, source, source - 1 - rotation)


def _from_rotation_order(w: Array) -> Array:
    """Inverts `_to_rotation_order`."""
    source, output = np.indices([w.shape[-2]] * 2)
    return _permute_within_groups(w, source - 1 - output, source)


def _permute_within_groups(w: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    """Permutes each group's square weight matrix by the indices `rows` and `columns`."""
    size = len(rows)
    permuted = w.reshape(-1, size, w.shape[-1] // size, size)[:, rows % size, :, columns % size]
    return permuted.transpose(2, 0, 3, 1).reshape(w.shape)


def try_narrow_to_16_bits(w: np.ndarray) -> np.ndarray:
    """Returns `w` in 16 bits if that is lossless, which halves the time to read it.

    Many models are published in 16 bits and exported in 32.
    """
    # The first 64 values rule out most arrays.
    if np.bitwise_or.reduce(w.flat[:64].view(np.uint32)) & 0x1FFF:
        return w
    if not np.bitwise_or.reduce(w.view(np.uint32), axis=None) & 0xFFFF:
        return w.astype(jnp.bfloat16)
    with np.errstate(all="ignore"):
        half = w.astype(np.float16)
    return half if np.array_equal(half, w) else w


def _choose_depth_blocks(depth: int, row_bytes: int) -> tuple[int, int]:
    """Returns the count and size of the blocks that cover `depth`, minimizing the padding."""
    min_count = -(-depth * row_bytes // _BLOCK_BYTES)
    block_count = min(range(min_count, 2 * min_count + 1), key=lambda count: -depth % count)
    return block_count, -(-depth // block_count)
