"""Conversions between element types."""

import decimal

import jax.numpy as jnp
import numpy as np

from jaxort.ops.common import Array, cast_array, get_array_namespace, get_numpy_dtype, is_float
from jaxort.ops.registry import op

_NUMPY_DTYPES = frozenset(map(np.dtype, "?bBhHiIqQefd"))  # NumPy casts among these as ONNX does.


@op("Cast", since=6, numpy=True, elementwise=True)
def cast(x: Array, *, to: int, saturate: bool = True, round_mode: str = "up") -> Array:
    return convert_dtype(x, get_numpy_dtype(to), saturate, round_mode)


@op("CastLike", numpy=True)
def cast_like(x: Array, target: Array, *, saturate: bool = True, round_mode: str = "up") -> Array:
    return convert_dtype(x, target.dtype, saturate, round_mode)


def convert_dtype(
    x: Array, dtype: np.dtype, saturate: bool = True, round_mode: str = "up"
) -> Array:
    if x.dtype == dtype:
        return x
    if type(x) is np.ndarray and x.dtype in _NUMPY_DTYPES and dtype in _NUMPY_DTYPES:
        return x.astype(dtype)
    if dtype.kind == "O":
        strings = [_format_number(number) for number in np.asarray(x).flat]
        return np.array(strings, object).reshape(x.shape)
    if x.dtype == bool and is_float(dtype) and get_array_namespace(x) is jnp:
        # XLA rewrites a multiplication by a converted mask as a select, which would drop NaNs.
        x = jnp.where(x, np.float32(1), np.float32(0))
    elif x.dtype.kind == "O":
        x = _parse_numbers(np.asarray(x), dtype)
    elif x.dtype.itemsize == 1 and x.dtype.kind not in "biu":  # Some pairs have no direct cast.
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if dtype == jnp.float8_e8m0fnu:
        return _to_float8_e8m0(cast_array(x, np.float32), saturate, round_mode)
    if is_float(dtype) and dtype.itemsize == 1:
        x = x if is_float(x.dtype) and x.dtype.itemsize >= 4 else x.astype(np.float32)
        max_value = float(jnp.finfo(dtype).max)
        x = x.clip(-max_value, max_value) if saturate else x
    elif dtype.kind not in "biuf" and not is_float(dtype):  # Integers of 2 and 4 bits.
        if is_float(x.dtype):  # An out-of-range cast is undefined; ml_dtypes returns 0.
            limits = jnp.iinfo(dtype)
            x = get_array_namespace(x).where((x > limits.min - 1) & (x < limits.max + 1), x, 0)
        x = cast_array(x, np.int32)
    return cast_array(x, dtype)


def _to_float8_e8m0(x: Array, saturate: bool, round_mode: str) -> Array:
    """Casts float32 to float8e8m0, which is its exponent field, with 255 for NaN."""
    xp = get_array_namespace(x)
    bits = x.view(np.uint32) & np.uint32(0x7FFFFFFF)
    carry = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}[round_mode]
    exponent = (bits + np.uint32(carry)) >> 23
    exponent = xp.minimum(exponent, 254) if saturate else xp.where(bits == 0, 255, exponent)
    return xp.where(xp.isnan(x), 255, exponent).astype(np.uint8).view(jnp.float8_e8m0fnu)


def _format_number(number: np.generic) -> str:
    if not is_float(number.dtype):
        return str(int(number))
    text = f"{float(number):.8g}" if number.itemsize < 8 else repr(float(number))
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _parse_numbers(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind not in "iu":
        return x.astype(np.float64)
    # Parsing as a float would lose digits of integers above 2^53.
    return np.array([int(decimal.Decimal(text)) % 2**64 for text in x.flat], np.uint64).reshape(
        x.shape
    )
