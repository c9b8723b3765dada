"""Elementwise arithmetic, comparison and logical operators."""

import functools
import math

import jax.numpy as jnp
import numpy as np

from jaxort.ops.common import (
    Array,
    as_scalar,
    cast_array,
    get_array_namespace,
    is_float,
    widen_to_float32,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.ops.standard.division import true_divide

_register_elementwise = functools.partial(op, elementwise=True, numpy=True)

_UNARY_FUNCTIONS = {
    "Abs": "abs",
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "BitwiseNot": "invert",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log1p": "log1p",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Round": "rint",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY_FUNCTIONS = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}


def _apply_unary(function_name: str, x: Array) -> Array:
    return getattr(get_array_namespace(x), function_name)(x)


def _apply_binary(function_name: str, a: Array, b: Array) -> Array:
    return getattr(get_array_namespace(a, b), function_name)(a, b)


for _template, _table in ((_apply_unary, _UNARY_FUNCTIONS), (_apply_binary, _BINARY_FUNCTIONS)):
    for _name, _function in _table.items():
        _register_elementwise(_name)(functools.partial(_template, _function))


def _supports_subnormals(x: Array) -> bool:
    return get_array_namespace(x) is np or x.dtype not in (np.float32, np.float64)


@_register_elementwise("Exp")
def exp(x: Array) -> Array:
    """XLA flushes subnormal results to 0, so an `x` that would give one is shifted into range."""
    if _supports_subnormals(x):
        return get_array_namespace(x).exp(x)
    is_tiny = x < math.log(np.finfo(x.dtype).tiny) + 1
    return jnp.exp(jnp.where(is_tiny, x + 64, x)) * jnp.where(
        is_tiny, x.dtype.type(math.exp(-64)), 1
    )


@_register_elementwise("Log")
def log(x: Array) -> Array:
    """XLA's logarithm of a subnormal is wrong, so such an `x` is scaled into the normal range."""
    if _supports_subnormals(x):
        return get_array_namespace(x).log(x)
    is_tiny = x < np.finfo(x.dtype).tiny
    offset = jnp.where(is_tiny, x.dtype.type(math.log(2**64)), 0)
    return jnp.log(jnp.where(is_tiny, x * 2.0**64, x)) - offset


@_register_elementwise("IsInf")
def is_inf(x: Array, *, detect_negative: bool = True, detect_positive: bool = True) -> Array:
    wide = widen_to_float32(x)
    return (wide == -np.inf) & bool(detect_negative) | (wide == np.inf) & bool(detect_positive)


def _require_nonzero(context: LoweringContext, divisor: Array) -> None:
    context.require((divisor != 0).all(), "integer division by zero")


@_register_elementwise("Div")
def div(a: Array, b: Array, *, context: LoweringContext) -> Array:
    if is_float(a.dtype):
        return true_divide(a, b, context.enclosing_kernel)
    _require_nonzero(context, b)
    return (a - get_array_namespace(a, b).fmod(a, b)) // b  # Truncates toward zero.


@op("Mod", numpy=True)
def mod(a: Array, b: Array, *, fmod: bool = False, context: LoweringContext) -> Array:
    xp = get_array_namespace(a, b)
    if not is_float(a.dtype):
        _require_nonzero(context, b)
    elif not fmod:
        return xp.copysign(xp.mod(a, b), b)  # A zero result also has the sign of `b`.
    return xp.fmod(a, b) if fmod else xp.mod(a, b)


@op("Pow", numpy=True, static=["y"])
def pow_(x: Array, y: Array) -> Array:
    xp = get_array_namespace(x, y)
    if is_float(x.dtype):
        base = widen_to_float32(x)
        return xp.power(base, y.astype(base.dtype)).astype(x.dtype)
    if is_float(y.dtype):
        return xp.power(cast_array(x, np.float64), cast_array(y, np.float64)).astype(x.dtype)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    power = xp.power(
        x, cast_array(xp.where(xp.abs(x) > 1, xp.abs(y), y % 2 + 2 * (y != 0)), x.dtype)
    )
    return xp.where((y < 0) & (xp.abs(x) > 1), 0, power)


@_register_elementwise("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    return get_array_namespace(condition, x, y).where(condition, x, y)


@_register_elementwise("Clip", since=11, static=["min_value", "max_value"])
def clip(x: Array, min_value: Array | None = None, max_value: Array | None = None) -> Array:
    xp = get_array_namespace(x, min_value, max_value)
    x = x if min_value is None else xp.maximum(x, as_scalar(min_value))
    return x if max_value is None else xp.minimum(x, as_scalar(max_value))


_FLOAT_MAX = float(np.finfo(np.float32).max)


@_register_elementwise("Clip")
def clip_1(x: Array, *, min: float = -_FLOAT_MAX, max: float = _FLOAT_MAX) -> Array:  # noqa: A002
    with np.errstate(over="ignore"):
        return clip(x, np.array(min).astype(x.dtype), np.array(max).astype(x.dtype))
