"""Decomposes primitives that have no instruction into primitives that have one.

The coefficients, in order of increasing degree, are minimax or Chebyshev fits. In float32 each
function has a relative error of at most 4e-7.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array, lax

from jaxort.pallas_cpu.codegen.builder import UnsupportedError

_EXP = (1.0, 1.0, 0.49999994, 0.1666643, 0.041668005, 0.008374184, 0.001384362)
_ERF_NUMERATOR = (1.1283791, 0.19040704, 0.052748803, 0.0037656426, 0.00028488354, 2.050086e-06)
_ERF_DENOMINATOR = (1.0, 0.50207657, 0.11410935, 0.014969268, 0.0011625421, 3.8091744e-05)
_TANH_NUMERATOR = (1.0, 0.1337972, 0.003494036, 2.0583504e-05, 1.33191005e-08)
_TANH_DENOMINATOR = (1.0, 0.46713033, 0.02587108, 0.0003283095, 7.762032e-07)

# ln 2 in two terms. The first has so few bits that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = float(np.log(2) - _LN2_HIGH)
# Adding this rounds to an integer, and leaves the exponent of 2^(n-1) in the low bits.
_ROUNDING_BIAS = 1.5 * 2**23 + 126

# 1 / (2 pi), in terms so short that their products with a float32 are exact in float64.
_INVERSE_TWO_PI = [
    digits / 2 ** (28 * i + 29)
    for i, digits in enumerate(
        (0x517CC1B, 0x727220A, 0x94FE13A, 0xBE8FA9A, 0x6EE06DB, 0x14ACC9E, 0x21C820F)
    )
]
# pi in four terms. The products of the first three with the half-turn count are exact for angles
# below `_SMALL_ANGLE_LIMIT`.
_PI = [3.1416015625, -8.907169103622437e-06, -1.7412276065442711e-09, 1.2446743939339977e-13]
_SMALL_ANGLE_LIMIT = 3000
# The Taylor series of sin(x) / x, as a polynomial in x^2.
_SIN = [(-1) ** i / math.factorial(2 * i + 1) for i in range(7)]

_f32 = np.float32


def _compute_chebyshev_fit(
    function: Callable[[np.ndarray], np.ndarray], degree: int, *domain: float
) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain)
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _compute_odd_fit(function: np.ufunc, degree: int, limit: float) -> list[float]:
    """Returns the coefficients of `function(x) / x` on [0, `limit`], as a polynomial in x^2."""
    return _compute_chebyshev_fit(
        lambda square: function(square**0.5) / square**0.5, degree, 0, limit**2
    )


_ATAN, _ASIN = _compute_odd_fit(np.arctan, 8, 1), _compute_odd_fit(np.arcsin, 5, 0.5)
_ATANH = _compute_odd_fit(np.arctanh, 3, 3 - 8**0.5)
_EXPM1 = _compute_chebyshev_fit(lambda x: np.expm1(x) / x, 7, -0.7, 0.7)


def _evaluate_polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = lax.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = lax.add(lax.mul(total, x), _f32(coefficient))
    return total


def _clamp_float32(low: float, x: Array, high: float) -> Array:
    return lax.clamp(_f32(low), _require_float32(x), _f32(high))


def _require_float32(x: Array) -> Array:
    if x.dtype != np.float32:
        raise UnsupportedError(f"transcendental functions take float32, not {x.dtype}")
    return x


def _compute_exp(x: Array) -> Array:
    """Computes 2^(n-1) * 2 exp(x - n ln 2), since 2^128 overflows float32.

    Results below 2e-38 are flushed to 0.
    """
    x = _clamp_float32(-87.5, x, 89.0)
    rounded = x * _f32(1 / np.log(2)) + _f32(_ROUNDING_BIAS)
    n = rounded - _f32(_ROUNDING_BIAS)
    power = lax.shift_left(lax.bitcast_convert_type(rounded, np.int32), np.int32(23))
    doubled_mantissa = _evaluate_polynomial(
        x - n * _f32(_LN2_HIGH) - n * _f32(_LN2_LOW), [2 * c for c in _EXP]
    )
    return doubled_mantissa * lax.bitcast_convert_type(power, np.float32)


def _compute_expm1(x: Array) -> Array:
    return lax.select(
        lax.abs(x) < 0.7, x * _evaluate_polynomial(_require_float32(x), _EXPM1), _compute_exp(x) - 1
    )


def _compute_log(x: Array) -> Array:
    """Computes n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and 2^-0.5 <= m < 2^0.5."""
    bits = lax.bitcast_convert_type(_require_float32(x), np.int32)
    n = lax.shift_right_arithmetic(bits - _f32(0.5**0.5).view(np.int32), np.int32(23))
    m = lax.bitcast_convert_type(bits - lax.shift_left(n, np.int32(23)), np.float32)
    ratio = (m - 1) / (m + 1)
    y = n.astype(np.float32) * _f32(np.log(2)) + 2 * ratio * _evaluate_polynomial(
        ratio * ratio, _ATANH
    )
    y = lax.select(x < np.inf, y, x)
    y = lax.select(x < 0, lax.full_like(x, np.nan), y)
    return lax.select(lax.abs(x) < np.finfo(np.float32).tiny, lax.full_like(x, -np.inf), y)


def _compute_log1p(x: Array) -> Array:
    """The factor `x / (total - 1)` compensates for the rounding error of `1 + x`."""
    total = 1 + x
    y = _compute_log(total) * lax.select(total < np.inf, x / (total - 1), lax.full_like(x, 1))
    return lax.select(total == 1, x, y)


def _compute_atan(x: Array) -> Array:
    magnitude = lax.abs(_require_float32(x))
    ratio = lax.min(magnitude, 1 / magnitude)
    y = ratio * _evaluate_polynomial(ratio * ratio, _ATAN)
    return _copy_sign(x, lax.select(magnitude > 1, _f32(np.pi / 2) - y, y))


def _compute_reduced_asin(x: Array) -> tuple[Array, Array]:
    """Returns |x| > 0.5, and acos(|x|) / 2 where that is true and asin(|x|) elsewhere."""
    magnitude = lax.abs(_require_float32(x))
    is_large = magnitude > 0.5
    square = lax.select(is_large, (1 - magnitude) / 2, magnitude * magnitude)
    return is_large, lax.select(is_large, lax.sqrt(square), magnitude) * _evaluate_polynomial(
        square, _ASIN
    )


def _compute_asin(x: Array) -> Array:
    is_large, arc = _compute_reduced_asin(x)
    return _copy_sign(x, lax.select(is_large, _f32(np.pi / 2) - 2 * arc, arc))


def _compute_acos(x: Array) -> Array:
    is_large, arc = _compute_reduced_asin(x)
    large_result = lax.select(x < 0, _f32(np.pi) - 2 * arc, 2 * arc)
    return lax.select(is_large, large_result, _f32(np.pi / 2) - _copy_sign(x, arc))


def _copy_sign(x: Array, magnitude: Array) -> Array:
    return lax.select(lax.bitcast_convert_type(x, np.int32) < 0, -magnitude, magnitude)


def _evaluate_odd_rational(
    limit: float, numerator: Sequence[float], denominator: Sequence[float], x: Array
) -> Array:
    """Evaluates an odd rational function that saturates at 1 for `x >= limit`."""
    x = _clamp_float32(-limit, x, limit)
    square = x * x
    return _clamp_float32(
        -1,
        x * _evaluate_polynomial(square, numerator) / _evaluate_polynomial(square, denominator),
        1,
    )


def _compute_sin(phase: float, x: Array) -> Array:
    """Computes `sin(x + phase * pi)`."""
    is_small = lax.abs(_require_float32(x)) < _SMALL_ANGLE_LIMIT
    is_small = lax.reduce_min(is_small.astype(np.int32), range(x.ndim)) > 0
    reductions = (
        functools.partial(reduce, phase) for reduce in (_reduce_small_angle, _reduce_large_angle)
    )
    reduced = lax.cond(is_small, *reductions, x)
    y = _clamp_float32(-1, reduced * _evaluate_polynomial(reduced * reduced, _SIN), 1)
    return y if phase else lax.select(lax.abs(x) < 2**-12, x, y)


def _reduce_small_angle(phase: float, x: Array) -> Array:
    """Returns the angle in [-pi/2, pi/2] that has the same sine as `x + phase * pi`."""
    half_turns = lax.round(x * _f32(1 / np.pi) + _f32(phase), lax.RoundingMethod.TO_NEAREST_EVEN)
    for term in _PI:
        x -= (half_turns - _f32(phase)) * _f32(term)
    is_odd = lax.bitcast_convert_type(half_turns + _f32(_ROUNDING_BIAS), np.int32) & 1
    return lax.select(is_odd > 0, -x, x)


def _reduce_large_angle(phase: float, x: Array) -> Array:
    """Like `_reduce_small_angle`, but subtracts whole turns exactly for `x` of any magnitude."""
    with jax.enable_x64(True):
        products = (x.astype(np.float64) * term for term in _INVERSE_TWO_PI)
        half_turns = 2 * functools.reduce(lax.add, map(_remove_nearest_integer, products)) + phase
        remainder = _remove_nearest_integer(half_turns)
        is_odd = lax.ne(_remove_nearest_integer((half_turns - remainder) / 2), 0.0)
        return (lax.select(is_odd, -remainder, remainder) * np.pi).astype(np.float32)


def _remove_nearest_integer(x: Array) -> Array:
    return x - lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _compute_threefry(key: Array, other_key: Array, x: Array, y: Array) -> list[Array]:
    """The Threefry-2x32 block cipher of Salmon, Moraes, Dror and Shaw, with 20 rounds."""
    keys = [key, other_key, key ^ other_key ^ np.uint32(0x1BD11BDA)]
    x, y = x + key, y + other_key
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x += y
            y = x ^ (y << np.uint32(bits) | y >> np.uint32(32 - bits))
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + np.uint32(group)
    return [x, y]


def _compute_integer_pow(x: Array, y: int) -> Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else lax.full_like(x, 1)
    return 1 / power if y < 0 else power


# Maps a primitive's name to its decomposition and the names of the parameters that it takes.
DECOMPOSITIONS: dict[str, tuple[Callable[..., Array | list[Array]], tuple[str, ...]]] = {
    "exp": (_compute_exp, ()),
    "expm1": (_compute_expm1, ()),
    "log": (_compute_log, ()),
    "log1p": (_compute_log1p, ()),
    "atan": (_compute_atan, ()),
    "asin": (_compute_asin, ()),
    "acos": (_compute_acos, ()),
    "erf": (functools.partial(_evaluate_odd_rational, 3.92, _ERF_NUMERATOR, _ERF_DENOMINATOR), ()),
    "tanh": (
        functools.partial(_evaluate_odd_rational, 9.02, _TANH_NUMERATOR, _TANH_DENOMINATOR),
        (),
    ),
    "sin": (functools.partial(_compute_sin, 0.0), ()),
    "cos": (functools.partial(_compute_sin, 0.5), ()),
    "logistic": (lambda x: 1 / (1 + _compute_exp(-x)), ()),
    "rsqrt": (lambda x: 1 / lax.sqrt(x), ()),
    "threefry2x32": (_compute_threefry, ()),
    "square": (lambda x: x * x, ()),
    "integer_pow": (_compute_integer_pow, ("y",)),
}
