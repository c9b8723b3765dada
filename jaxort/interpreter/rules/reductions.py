"""lax primitives that reduce, accumulate or sort along axes, in NumPy."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from jaxort.interpreter.rules.registry import register_rule

# NumPy sums along most axes sequentially, so more terms than this are summed in float64.
_MAX_FLOAT32_TERMS = 1024

COMBINERS: dict[str, np.ufunc] = {
    "and": np.bitwise_and,
    "max": np.maximum,
    "min": np.minimum,
    "or": np.bitwise_or,
    "prod": np.multiply,
    "sum": np.add,
    "xor": np.bitwise_xor,
}


def get_identity(ufunc: np.ufunc, dtype: np.dtype) -> np.ndarray:
    if ufunc.identity is not None:
        return np.array(ufunc.identity).astype(dtype)
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).min if ufunc is np.maximum else np.iinfo(dtype).max, dtype)
    if dtype.kind == "b":
        return np.array(ufunc is np.minimum)
    return np.array(-np.inf if ufunc is np.maximum else np.inf, dtype)


def _get_accumulator_dtype(ufunc: np.ufunc, dtype: np.dtype, term_count: int) -> np.dtype:
    is_long_sum = ufunc is np.add and dtype == np.float32 and term_count > _MAX_FLOAT32_TERMS
    return np.dtype(np.float64) if is_long_sum else dtype


def evaluate_reduction(
    ufunc: np.ufunc, x: np.ndarray, *, axes: Sequence[int], **_: object
) -> np.ndarray:
    dtype = _get_accumulator_dtype(ufunc, x.dtype, math.prod(x.shape[axis] for axis in axes))
    result = ufunc.reduce(x, tuple(axes), dtype, initial=get_identity(ufunc, dtype))
    return result.astype(x.dtype, copy=False)


def _evaluate_accumulation(
    ufunc: np.ufunc, x: np.ndarray, *, axis: int, reverse: bool
) -> np.ndarray:
    if reverse:
        return np.flip(
            _evaluate_accumulation(ufunc, np.flip(x, axis), axis=axis, reverse=False), axis
        )
    dtype = _get_accumulator_dtype(ufunc, x.dtype, x.shape[axis])
    return ufunc.accumulate(x, axis, dtype).astype(x.dtype, copy=False)


def _evaluate_arg_reduction(
    function: Callable[..., np.ndarray],
    x: np.ndarray,
    *,
    axes: Sequence[int],
    index_dtype: np.dtype,
) -> np.ndarray:
    return function(x, *axes).astype(index_dtype)


for _name, _ufunc in COMBINERS.items():
    register_rule(f"reduce_{_name}", computes=True)(functools.partial(evaluate_reduction, _ufunc))
for _name, _ufunc in (COMBINERS | {"logsumexp": np.logaddexp}).items():
    register_rule(f"cum{_name}", computes=True)(functools.partial(_evaluate_accumulation, _ufunc))
register_rule("argmax", computes=True)(functools.partial(_evaluate_arg_reduction, np.argmax))
register_rule("argmin", computes=True)(functools.partial(_evaluate_arg_reduction, np.argmin))


@register_rule("sort", computes=True)
def _evaluate_sort(
    *operands: np.ndarray, dimension: int, num_keys: int, **_: object
) -> list[np.ndarray]:
    order = np.lexsort(operands[:num_keys][::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands]


@register_rule("top_k", computes=True)
def _evaluate_top_k(x: np.ndarray, *, k: int, axis: int, **_: object) -> list[np.ndarray]:
    """Equal elements come in the order of their indices."""
    ascending = np.argsort(np.flip(x, axis), axis, kind="stable")
    indices = x.shape[axis] - 1 - np.flip(ascending, axis).take(np.arange(k), axis)
    return [np.take_along_axis(x, indices, axis), indices.astype(np.int32)]


@register_rule("fft", computes=True)
def _evaluate_fft(
    x: np.ndarray, *, fft_type: lax.FftType, fft_lengths: Sequence[int]
) -> np.ndarray:
    transform = getattr(np.fft, f"{fft_type.name.lower()}n")
    return transform(x, fft_lengths, range(-len(fft_lengths), 0))
