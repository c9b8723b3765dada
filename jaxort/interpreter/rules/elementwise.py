"""Elementwise lax primitives in NumPy, with XLA's results at the edges of their domains."""

import functools
import importlib
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.interpreter.rules.registry import is_narrow, register_rule

_UFUNCS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "acos": np.arccos,
    "acosh": np.arccosh,
    "add": np.add,
    "and": np.bitwise_and,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "atanh": np.arctanh,
    "ceil": np.ceil,
    "conj": np.conj,
    "cos": np.cos,
    "cosh": np.cosh,
    "eq": np.equal,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "imag": np.imag,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "ne": np.not_equal,
    "neg": np.negative,
    "nextafter": np.nextafter,
    "not": np.invert,
    "or": np.bitwise_or,
    "real": np.real,
    "shift_left": np.left_shift,
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tan": np.tan,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}


def _call_ufunc(ufunc: Callable[..., np.ndarray], *operands: np.ndarray, **_: object) -> np.ndarray:
    return ufunc(*operands)


def _call_special_function(name: str, x: np.ndarray) -> np.ndarray:
    return getattr(importlib.import_module("scipy.special"), name)(x)  # It is slow to import.


for _name, _ufunc in _UFUNCS.items():
    register_rule(_name, computes=True)(functools.partial(_call_ufunc, _ufunc))
for _name, _function in {"erf": "erf", "erfc": "erfc", "erf_inv": "erfinv"}.items():
    register_rule(_name, computes=True)(functools.partial(_call_special_function, _function))


@register_rule("mul", computes=True)
def _evaluate_mul(x: np.ndarray, y: np.ndarray, *, out_dtype: np.dtype | None = None) -> np.ndarray:
    return np.multiply(x, y, dtype=out_dtype)


@register_rule("div", computes=True)
def _evaluate_div(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "iu":
        return np.divide(x, y)
    return np.where(y == 0, ~np.zeros((), x.dtype), (x - np.fmod(x, y)) // y)


@register_rule("rem", computes=True)
def _evaluate_rem(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


@register_rule("pow", computes=True)
def _evaluate_pow(x: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return np.power(x, exponent.astype(x.dtype))


@register_rule("integer_pow", computes=True)
def _evaluate_integer_pow(x: np.ndarray, *, y: int) -> np.ndarray:
    return x * x * x if y == 3 else x**y


@register_rule("rsqrt", computes=True)
def _evaluate_rsqrt(x: np.ndarray, **_: object) -> np.ndarray:
    return 1 / np.sqrt(x)


@register_rule("logistic", computes=True)
def _evaluate_logistic(x: np.ndarray, **_: object) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


@register_rule("sign", computes=True)
def _evaluate_sign(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, x, np.sign(x))


@register_rule("round", computes=True)
def _evaluate_round(x: np.ndarray, *, rounding_method: lax.RoundingMethod) -> np.ndarray:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return np.rint(x)
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


@register_rule("clamp", computes=True)
def _evaluate_clamp(minimum: np.ndarray, x: np.ndarray, maximum: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(x, minimum), maximum)


def _shift_right(kind: str, x: np.ndarray, count: np.ndarray) -> np.ndarray:
    """NumPy shifts arithmetically if the dtype's `kind` is "i", and logically if it is "u"."""
    dtype = f"{kind}{x.dtype.itemsize}"
    return np.right_shift(x.view(dtype), count.view(dtype)).view(x.dtype)


register_rule("shift_right_arithmetic", computes=True)(functools.partial(_shift_right, "i"))
register_rule("shift_right_logical", computes=True)(functools.partial(_shift_right, "u"))


@register_rule("complex", computes=True)
def _evaluate_complex(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    parts = np.stack(np.broadcast_arrays(real, imaginary), -1)
    return np.ascontiguousarray(parts).view(f"c{2 * real.dtype.itemsize}")[..., 0]


@register_rule("select_n")
def _evaluate_select_n(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if which.dtype == bool:
        return np.where(which, cases[-1], cases[0])
    return np.choose(which, cases, mode="clip")


@register_rule("convert_element_type")
def _evaluate_convert(x: np.ndarray, *, new_dtype: np.dtype, **_: object) -> np.ndarray:
    """A float saturates when it becomes an integer, and NaN becomes 0."""
    if x.dtype == new_dtype:
        return x
    if is_narrow(x.dtype):
        # NumPy cannot cast between all pairs of the narrow types.
        x = x.astype(np.int32 if jnp.issubdtype(x.dtype, np.integer) else np.float32)
    if x.dtype.kind != "f" or not jnp.issubdtype(new_dtype, np.integer):
        return x.astype(new_dtype)
    limits = jnp.iinfo(new_dtype)
    x = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    result = np.asarray(np.maximum(x, limits.min)).astype(new_dtype)
    np.copyto(result, np.array(limits.max, new_dtype), where=x >= limits.max)
    np.copyto(result, np.zeros((), new_dtype), where=np.isnan(x))
    return result


@register_rule("bitcast_convert_type", needs_whole_bytes=True)
def _evaluate_bitcast(x: np.ndarray, *, new_dtype: np.dtype) -> np.ndarray:
    if new_dtype.itemsize == x.dtype.itemsize:
        return x.view(new_dtype)
    if new_dtype.itemsize < x.dtype.itemsize:
        return x[..., None].view(new_dtype)
    return np.ascontiguousarray(x).view(new_dtype)[..., 0]
