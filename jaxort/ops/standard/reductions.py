"""Reductions along axes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxort.kernels import rows
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.top_k import SortOrder, select_top_k
from jaxort.ops.common import (
    Array,
    HostArray,
    cast_array,
    get_array_namespace,
    is_float,
    normalize_axis,
    to_static_ints,
    widen_to_float32,
)
from jaxort.ops.registry import op
from jaxort.ops.standard.elementwise import log
from jaxort.shapes import sizes

Reducer = Callable[[Array, tuple[int, ...], KernelConfig], Array]


def _reduce_extremum_reference(
    name: Literal["min", "max"], x: Array, axes: tuple[int, ...]
) -> Array:
    """Returns the minimum or maximum of `x`, which may be empty, along `axes`. NaN propagates."""
    if x.dtype == np.bool_:
        return x.all(axes) if name == "min" else x.any(axes)
    limits = (
        (-np.inf, np.inf) if is_float(x.dtype) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )
    result = getattr(x, name)(axes, initial=x.dtype.type(limits[name == "min"]))
    return rows.restore_nans(result, x, axes) if is_float(x.dtype) else result


def _reduce_extremum(
    name: Literal["min", "max"], x: Array, axes: tuple[int, ...], config: KernelConfig
) -> Array:
    y = rows.try_reduce_rows(config, name, x, axes)
    return _reduce_extremum_reference(name, x, axes) if y is None else y


def _reduce_sum(
    x: Array,
    axes: tuple[int, ...],
    config: KernelConfig,
    transform: Callable[[Any], Any] = operator.pos,
) -> Array:
    """Returns the sum of `transform(x)` along `axes`."""
    y = rows.try_reduce_rows(config, "sum", x, axes, transform)
    return transform(widen_to_float32(x)).sum(axes) if y is None else y


def _compute_square(x: Array) -> Array:
    return x * x


def _reduce_mean(x: Array, axes: tuple[int, ...], config: KernelConfig) -> Array:
    total, count = _reduce_sum(x, axes, config), math.prod(x.shape[axis] for axis in axes)
    if is_float(x.dtype):
        return total / count
    xp = get_array_namespace(x)
    return xp.sign(total) * (xp.abs(total) // max_dim(count, 1))  # Rounds toward zero.


def _to_float(x: Array) -> Array:
    return widen_to_float32(x) if is_float(x.dtype) else cast_array(x, np.float64)


def _reduce_log_sum_exp(x: Array, axes: tuple[int, ...], _: KernelConfig) -> Array:
    x, xp = _to_float(x), get_array_namespace(x)
    maximum = x.max(axes, initial=-np.inf)
    maximum = xp.where(xp.isfinite(maximum), maximum, 0)
    return xp.log(xp.exp(x - xp.expand_dims(maximum, axes)).sum(axes)) + maximum


def _apply_reducer(
    reducer: Reducer,
    data: Array,
    axes: HostArray | Sequence[int] | None = None,
    *,
    keepdims: bool = True,
    noop_with_empty_axes: bool = False,
    config: KernelConfig,
    channels_last: bool = False,
) -> Array:
    requested_axes = to_static_ints(() if axes is None else axes)
    normalized_axes = {normalize_axis(axis, data.ndim, channels_last) for axis in requested_axes}
    reduces_all = not (normalized_axes or noop_with_empty_axes)
    reduced_axes = tuple(range(data.ndim) if reduces_all else sorted(normalized_axes))
    result = reducer(data, reduced_axes, config).astype(data.dtype)
    return get_array_namespace(data).expand_dims(result, reduced_axes) if keepdims else result


def _apply_reducer_opset_1(
    reducer: Reducer,
    data: Array,
    *,
    axes: Sequence[int] | None = None,
    keepdims: bool = True,
    config: KernelConfig,
    channels_last: bool = False,
) -> Array:
    return _apply_reducer(
        reducer, data, axes, keepdims=keepdims, config=config, channels_last=channels_last
    )


# Maps an operator's name to the opset in which `axes` became an input, and to its reducer.
_REDUCTIONS: dict[str, tuple[int, Reducer]] = {
    "ReduceL1": (18, functools.partial(_reduce_sum, transform=abs)),
    "ReduceL2": (
        18,
        lambda x, axes, config: get_array_namespace(x).sqrt(
            _reduce_sum(_to_float(x), axes, config, _compute_square)
        ),
    ),
    "ReduceLogSum": (18, lambda x, *rest: log(_reduce_sum(_to_float(x), *rest))),
    "ReduceLogSumExp": (18, _reduce_log_sum_exp),
    "ReduceMax": (18, functools.partial(_reduce_extremum, "max")),
    "ReduceMean": (18, _reduce_mean),
    "ReduceMin": (18, functools.partial(_reduce_extremum, "min")),
    "ReduceProd": (18, lambda x, axes, _: widen_to_float32(x).prod(axes)),
    "ReduceSum": (13, _reduce_sum),
    "ReduceSumSquare": (18, functools.partial(_reduce_sum, transform=_compute_square)),
}
for _name, (_since, _reducer) in _REDUCTIONS.items():
    op(_name, numpy=True)(functools.partial(_apply_reducer_opset_1, _reducer))
    op(_name, since=_since, host=["axes"], numpy=True)(functools.partial(_apply_reducer, _reducer))

reduce_max = functools.partial(_apply_reducer, functools.partial(_reduce_extremum, "max"))
reduce_mean = functools.partial(_apply_reducer, _reduce_mean)


def _find_extremum_index(
    order: SortOrder,
    data: jax.Array,
    *,
    axis: int = 0,
    keepdims: bool = True,
    select_last_index: bool = False,
    config: KernelConfig,
) -> Array:
    axis = normalize_axis(axis, data.ndim)
    x = jnp.flip(data, axis) if select_last_index else data
    _, index = select_top_k(config, x, axis=axis, k=1, order=order)
    index = cast_array(data.shape[axis] - 1 - index if select_last_index else index, np.int64)
    return index if keepdims else index.squeeze(axis)


arg_max = op("ArgMax")(
    functools.partial(_find_extremum_index, SortOrder(descending=True, nan_first=True))
)
op("ArgMin")(functools.partial(_find_extremum_index, SortOrder(descending=False, nan_first=True)))


def _accumulate_axis(
    scan: Callable[..., Array],
    identity: int,
    x: jax.Array,
    axis: HostArray,
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> Array:
    scan_axis = normalize_axis(int(axis.item()), x.ndim)
    if exclusive and not sizes.is_empty(x):
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        padding = [shift if i == scan_axis else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, x.dtype.type(identity), padding)
    return scan(widen_to_float32(x), scan_axis, bool(reverse)).astype(x.dtype)


op("CumSum", host=["axis"])(functools.partial(_accumulate_axis, lax.cumsum, 0))
op("CumProd", host=["axis"])(functools.partial(_accumulate_axis, lax.cumprod, 1))


@op("LogCumSumExp")
def log_cum_sum_exp(x: jax.Array, *, axis: int = 0) -> jax.Array:
    return lax.cumlogsumexp(widen_to_float32(x), normalize_axis(axis, x.ndim)).astype(x.dtype)
