"""Lowering rules for elementwise lax primitives on vectors. They match XLA in every edge case.

The integer rules also propagate bounds, which prove that most indices need no clamp.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable

import numpy as np
from jax import lax

from jaxort.pallas_cpu.codegen.builder import (
    BF16,
    BOOL,
    F32,
    I32,
    Builder,
    UnsupportedError,
    Value,
    get_integer_range,
    make_constant,
)

Rule = Callable[..., Value]
RULES: dict[str, Rule] = {}

_U16, _U32 = np.dtype(np.uint16), np.dtype(np.uint32)


def _register_rule(name: str) -> Callable[[Rule], Rule]:
    return lambda rule: RULES.setdefault(name, rule)


def _is_float(x: Value) -> bool:
    """Returns whether `x` is a float. Raises `UnsupportedError` for 16-bit floats."""
    if x.dtype.kind not in "biu" and x.dtype.itemsize < 4:
        raise UnsupportedError(f"arithmetic in {x.dtype} is not supported: convert to float32")
    return x.dtype.kind == "f"


def _get_sign_prefix(x: Value) -> str:
    return "s" if x.dtype.kind == "i" else "u"


def _with_bounds(x: Value, low: int, high: int) -> Value:
    if low == high:
        return x.make_constant(low)
    return dataclasses.replace(x, bounds=(low, high))


def _compute_bounds(function: Callable[[int, int], int], x: Value, y: Value) -> tuple[int, int]:
    """Returns the bounds of `function(x, y)`, whose extrema must lie at the operands' bounds."""
    corners = list(itertools.starmap(function, itertools.product(x.range, y.range)))
    return min(corners), max(corners)


def _is_representable(bounds: tuple[int, int], dtype: np.dtype) -> bool:
    low, high = get_integer_range(dtype)
    return low <= bounds[0] and bounds[1] <= high


def _lower_add_sub_mul(opcode: str, b: Builder, x: Value, y: Value, **_: object) -> Value:
    if _is_float(x):
        return b.emit_binary(f"f{opcode} contract", x, y)
    bounds = _compute_bounds(getattr(operator, opcode), x, y)
    if not _is_representable(bounds, x.dtype):
        return b.emit_binary(opcode, x, y)
    if bounds[0] == bounds[1]:
        return x.make_constant(bounds[0])
    return _with_bounds(b.emit_binary(f"{opcode} n{_get_sign_prefix(x)}w", x, y), *bounds)


lower_add, lower_sub, lower_mul = (
    _register_rule(name)(functools.partial(_lower_add_sub_mul, name))
    for name in ("add", "sub", "mul")
)


def _lower_min_max(name: str, b: Builder, x: Value, y: Value) -> Value:
    reduce = {"min": min, "max": max}[name]
    if not _is_float(x):
        for selected, other in ((x, y), (y, x)):
            if all(reduce(p, q) == p for p in selected.range for q in other.range):
                return selected
        return _with_bounds(
            b.emit_call(f"llvm.{_get_sign_prefix(x)}{name}", x, y), *_compute_bounds(reduce, x, y)
        )
    if x.is_constant:
        x, y = y, x
    # The first comparison propagates a NaN in x. A NaN in y needs a second one, which LLVM folds if
    # y is a constant.
    selects_y = b.emit_compare("fcmp olt" if name == "min" else "fcmp ogt", y, x)
    result = b.emit_select(b.emit_compare("fcmp uno", y, y), y, b.emit_select(selects_y, y, x))
    return dataclasses.replace(result, bounds=_compute_bounds(reduce, x, y))


lower_min, lower_max = (
    _register_rule(name)(functools.partial(_lower_min_max, name)) for name in ("min", "max")
)


@_register_rule("clamp")
def lower_clamp(b: Builder, low: Value, x: Value, high: Value) -> Value:
    return lower_min(b, lower_max(b, x, low), high)


def _lower_comparison(name: str, b: Builder, x: Value, y: Value) -> Value:
    if _is_float(x):
        return b.emit_compare(f"fcmp {'u' if name == 'ne' else 'o'}{name}", x, y)
    if name in ("eq", "ne"):
        return b.emit_compare(f"icmp {name}", x, y)
    result = b.emit_compare(f"icmp {_get_sign_prefix(x)}{name}", x, y)
    return _with_bounds(result, *_compute_bounds(getattr(operator, name), x, y))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    RULES[_name] = functools.partial(_lower_comparison, _name)
for _name in ("and", "or", "xor"):
    RULES[_name] = lambda b, x, y, opcode=_name: b.emit_binary(opcode, x, y)
for _name in ("sqrt", "floor", "ceil"):
    RULES[_name] = lambda b, x, name=_name, **_: _emit_float_intrinsic(b, name, x)


def _emit_float_intrinsic(b: Builder, name: str, x: Value) -> Value:
    _is_float(x)
    return b.emit_call(f"llvm.{name}", x)


def _divide_integers(b: Builder, opcode: str, x: Value, y: Value, by_zero: Value) -> Value:
    """Emits a `div` or `rem` that does not trap for a divisor of 0 or for INT_MIN / -1."""
    is_zero = b.emit_compare("icmp eq", y, y.make_constant(0))
    would_trap = is_zero
    if x.dtype.kind == "i":
        is_min = b.emit_compare("icmp eq", x, x.make_constant(get_integer_range(x.dtype)[0]))
        overflows = b.emit_binary("and", is_min, b.emit_compare("icmp eq", y, y.make_constant(-1)))
        would_trap = b.emit_binary("or", is_zero, overflows)
    result = b.emit_binary(
        _get_sign_prefix(x) + opcode, x, b.emit_select(would_trap, y.make_constant(1), y)
    )
    return b.emit_select(is_zero, by_zero, result)


@_register_rule("div")
def lower_div(b: Builder, x: Value, y: Value) -> Value:
    if _is_float(x):
        return b.emit_binary("fdiv", x, y)
    if x.range[0] >= 0 and y.range[0] > 0:
        return _with_bounds(b.emit_binary("udiv", x, y), *_compute_bounds(operator.floordiv, x, y))
    return _divide_integers(b, "div", x, y, by_zero=_lower_not(b, x.make_constant(0)))


@_register_rule("rem")
def lower_rem(b: Builder, x: Value, y: Value) -> Value:
    if _is_float(x):
        raise UnsupportedError("the remainder of floats is not supported")
    if x.range[0] >= 0 and y.range[0] > 0:
        return _with_bounds(b.emit_binary("urem", x, y), 0, min(x.range[1], y.range[1] - 1))
    return _divide_integers(b, "rem", x, y, by_zero=x)


@_register_rule("not")
def _lower_not(b: Builder, x: Value) -> Value:
    return b.emit_binary(
        "xor", x, x.make_constant(-1 if x.dtype.kind == "i" else get_integer_range(x.dtype)[1])
    )


@_register_rule("neg")
def _lower_neg(b: Builder, x: Value) -> Value:
    return (
        b.emit_value(f"fneg {x}", x.dtype, x.lanes)
        if _is_float(x)
        else lower_sub(b, x.make_constant(0), x)
    )


@_register_rule("abs")
def _lower_abs(b: Builder, x: Value) -> Value:
    return b.emit_call("llvm.fabs", x) if _is_float(x) else lower_max(b, x, _lower_neg(b, x))


@_register_rule("round")
def _lower_round(b: Builder, x: Value, *, rounding_method: lax.RoundingMethod) -> Value:
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return _emit_float_intrinsic(b, "roundeven" if to_even else "round", x)


def _lower_shift(opcode: str, b: Builder, x: Value, amount: Value) -> Value:
    if amount.range[0] < 0 or amount.range[1] >= 8 * x.dtype.itemsize:
        raise UnsupportedError("a shift's amount must be provably less than the type's width")
    return b.emit_binary(opcode, x, amount)


RULES["shift_left"] = functools.partial(_lower_shift, "shl")
RULES["shift_right_logical"] = functools.partial(_lower_shift, "lshr")
RULES["shift_right_arithmetic"] = functools.partial(_lower_shift, "ashr")


@_register_rule("select_n")
def _lower_select_n(b: Builder, predicate: Value, *cases: Value) -> Value:
    if predicate.dtype != BOOL or len(cases) != 2:
        raise UnsupportedError("select_n requires a boolean predicate and two cases")
    if predicate.range[0] == predicate.range[1]:
        return cases[predicate.range[0]]
    return b.emit_select(predicate, cases[1], cases[0])


@_register_rule("bitcast_convert_type")
def lower_bitcast(b: Builder, x: Value, new_dtype: np.dtype) -> Value:
    if x.dtype.itemsize != new_dtype.itemsize:
        raise UnsupportedError(f"a bitcast from {x.dtype} to {new_dtype} changes the width")
    return b.emit_cast("bitcast", x, new_dtype)


@_register_rule("convert_element_type")
def lower_convert(b: Builder, x: Value, new_dtype: np.dtype, **_: object) -> Value:
    if x.dtype == new_dtype:
        return x
    if x.dtype == BF16:
        bits = b.emit_cast("zext", x, _U32)
        return lower_convert(
            b, lower_bitcast(b, b.emit_binary("shl", bits, bits.make_constant(16)), F32), new_dtype
        )
    if new_dtype == BF16:
        return _convert_to_bfloat16(b, lower_convert(b, x, F32))
    if x.dtype == np.float16 and new_dtype != F32:
        return lower_convert(b, lower_convert(b, x, F32), new_dtype)
    if new_dtype == np.float16 and x.dtype != F32:
        raise UnsupportedError(f"only float32 converts to float16, not {x.dtype}")
    if new_dtype == BOOL:
        return _lower_comparison("ne", b, x, x.make_constant(0))
    if x.dtype.kind == "f" and new_dtype.kind == "f":
        return b.emit_cast(
            "fpext" if new_dtype.itemsize > x.dtype.itemsize else "fptrunc", x, new_dtype
        )
    if x.dtype.kind == "f":
        return _convert_float_to_integer(b, x, new_dtype)
    if new_dtype.kind == "f" and x.is_constant and x.bounds:
        return make_constant(x.bounds[0], new_dtype, x.lanes)
    if new_dtype.kind == "f":
        return b.emit_cast(f"{_get_sign_prefix(x)}itofp", x, new_dtype)
    if x.dtype == BOOL or new_dtype.itemsize > x.dtype.itemsize:
        result = b.emit_cast("sext" if x.dtype.kind == "i" else "zext", x, new_dtype)
    else:
        result = b.emit_cast(
            "trunc" if new_dtype.itemsize < x.dtype.itemsize else "bitcast", x, new_dtype
        )
    return _with_bounds(result, *x.range) if _is_representable(x.range, new_dtype) else result


def _convert_float_to_integer(b: Builder, x: Value, dtype: np.dtype) -> Value:
    """Converts `x` to `dtype` with saturation. NaN becomes 0."""
    if dtype == I32 and x.lanes > 1:  # LLVM would scalarize the intrinsic.
        y, limit = b.emit_cast("fptosi", x, dtype), 2**31
        cases = ("oge", limit, limit - 1), ("olt", -limit, -limit), ("uno", 0, 0)
        for predicate, bound, value in cases:
            is_outside = b.emit_compare(f"fcmp {predicate}", x, x.make_constant(bound))
            y = b.emit_select(is_outside, y.make_constant(value), y)
        return y
    if dtype.itemsize >= 4:
        return b.emit_call(
            f"llvm.fpto{'u' if dtype.kind == 'u' else 's'}i.sat",
            x,
            like=make_constant(0, dtype, x.lanes),
        )
    # LLVM would scalarize the intrinsic for narrow integers.
    if not _is_representable(x.range, dtype):
        low, high = map(x.make_constant, get_integer_range(dtype))
        x = lower_clamp(b, low, x, high)
    x = b.emit_select(b.emit_compare("fcmp ord", x, x), x, x.make_constant(0))
    return b.emit_cast("trunc", b.emit_cast("fptosi", x, I32), dtype)


def _convert_to_bfloat16(b: Builder, x: Value) -> Value:
    bits = lower_bitcast(b, x, _U32)
    is_odd = b.emit_binary(
        "and", b.emit_binary("lshr", bits, bits.make_constant(16)), bits.make_constant(1)
    )
    rounded = b.emit_binary("add", b.emit_binary("add", bits, bits.make_constant(0x7FFF)), is_odd)
    rounded = b.emit_select(
        b.emit_compare("fcmp uno", x, x), bits.make_constant(0x7FC00000), rounded
    )
    return lower_bitcast(
        b, b.emit_cast("trunc", b.emit_binary("lshr", rounded, bits.make_constant(16)), _U16), BF16
    )
