"""Bit shifts, bit casts and bit packing."""

import math

import numpy as np
from jax.typing import DTypeLike

from jaxort.ops.common import (
    Array,
    HostArray,
    cast_array,
    get_array_namespace,
    get_numpy_dtype,
    normalize_axis,
    select_option,
)
from jaxort.ops.registry import op


@op("BitShift", elementwise=True, numpy=True)
def bit_shift(x: Array, y: Array, *, direction: str) -> Array:
    xp = get_array_namespace(x, y)
    return select_option("direction", direction, {"LEFT": xp.left_shift, "RIGHT": xp.right_shift})(
        x, y
    )


@op("BitCast", numpy=True)
def bit_cast(x: Array, *, to: int) -> Array:
    if x.dtype.itemsize != get_numpy_dtype(to).itemsize:
        raise ValueError(f"{x.dtype} and {get_numpy_dtype(to)} have different bit widths")
    return x.view(get_numpy_dtype(to))


def _get_group_layout(
    bits: int | None, radix: int | None, group_size: int | None
) -> tuple[int, int, int]:
    """Returns the radix, the number of codes in a group, and the group's width in bits."""
    if bits is not None and radix is group_size is None and 1 <= bits <= 8:
        return 2**bits, 1, bits
    if (
        bits is None
        and radix
        and group_size
        and 2 <= radix <= 256
        and 0 < group_size < 63
        and radix**group_size < 2**63
    ):
        return radix, group_size, (radix**group_size - 1).bit_length()
    raise ValueError(
        "expected either bits from 1 to 8, or a radix and a group_size that fit in int64"
    )


def _to_digits(x: Array, base: int, digit_count: int) -> Array:
    """Expands each number on the last axis to `digit_count` digits, least significant first."""
    powers = np.array([base**i for i in range(digit_count)], x.dtype)
    powers = powers.reshape(*[1] * x.ndim, digit_count)
    digits = x[..., None] // powers % np.array(min(base, np.iinfo(x.dtype).max), x.dtype)
    return digits.reshape(*x.shape[:-1], x.shape[-1] * digit_count)


def _from_digits(digits: Array, base: int, digit_count: int, dtype: DTypeLike) -> Array:
    """Inverts `_to_digits`. An incomplete last number is padded with zero digits."""
    xp, length = get_array_namespace(digits), (digits.shape[-1] + digit_count - 1) // digit_count
    padding = [(0, 0)] * (digits.ndim - 1) + [(0, length * digit_count - digits.shape[-1])]
    digits = cast_array(xp.pad(digits, padding), dtype).reshape(
        *digits.shape[:-1], length, digit_count
    )
    powers = np.array([base**i for i in range(digit_count)], digits.dtype)
    return (digits * powers[(None,) * (digits.ndim - 1)]).sum(-1, dtype=digits.dtype)


@op("Pack", numpy=True)
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Array:
    xp, axis, word_dtype = (
        get_array_namespace(x),
        normalize_axis(axis, x.ndim),
        get_numpy_dtype(output_type),
    )
    radix, codes_per_group, group_bits = _get_group_layout(bits, radix, group_size)
    group_dtype = np.int64 if group_bits > 31 else np.int32
    groups = _from_digits(xp.moveaxis(x, axis, -1), radix, codes_per_group, group_dtype)
    words = _from_digits(_to_digits(groups, 2, group_bits), 2, 8 * word_dtype.itemsize, word_dtype)
    return xp.moveaxis(words, -1, axis)


@op("Unpack", host=["count"], numpy=True)
def unpack(
    x: Array,
    count: HostArray,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    xp, axis, length = get_array_namespace(x), normalize_axis(axis, x.ndim), int(count.item())
    radix, codes_per_group, group_bits = _get_group_layout(bits, radix, group_size)
    word_bits, group_count = 8 * x.dtype.itemsize, math.ceil(length / codes_per_group)
    if length < 0 or x.shape[axis] != math.ceil(group_count * group_bits / word_bits):
        raise ValueError(f"count {length} does not match an axis of {x.shape[axis]} words")
    bit_stream = _to_digits(xp.moveaxis(x, axis, -1), 2, word_bits)
    groups = _from_digits(bit_stream, 2, group_bits, np.int64 if group_bits > 31 else np.int32)
    codes = _to_digits(groups, radix, codes_per_group)[..., :length]
    return xp.moveaxis(codes.astype(np.uint8), -1, axis)
