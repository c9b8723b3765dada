"""Kernels that run along one axis: normalizations, such as softmax, and reductions."""

import math
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels.backends import Cpu, KernelConfig
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.rows import cpu
from jaxort.kernels.rows.normalizations import ElementwiseFunction, Row
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.sizes import has_symbolic_size

_SUPPORTED_ROW_LENGTHS = range(32, 65_536)  # XLA sums longer rows pairwise, which is more accurate.


def normalize_along(
    axes: int | Sequence[int],
    method: Callable[..., ElementwiseFunction],
    x: Array,
    *parameters: Array,
) -> Array:
    """Applies the normalization `method` along `axes`, in lax and in at least float32."""
    upcast = x.astype(jnp.promote_types(x.dtype, np.float32))
    function = method(
        Row.from_array(upcast, axes), *(each.astype(upcast.dtype) for each in parameters)
    )
    return function(upcast).astype(x.dtype)


def _compute_reference(
    precision: lax.Precision,
    x: Array,
    parameters: Sequence[Array],
    epilogue: Epilogue,
    *,
    method: Callable[..., ElementwiseFunction],
) -> Array:
    return epilogue(normalize_along(-1, method, x, *parameters))


def _get_dynamic_sizes(x: Array, *_: object, **__: object) -> tuple[int, ...]:
    require_static("row length", x.shape[-1:])
    return x.shape[:-1]


normalize_rows = Kernel(
    "rows",
    _compute_reference,
    cpu.normalize_rows,
    padding=PaddingRule(_get_dynamic_sizes),
    row_arguments=(0,),
)


def _compute_column_reference(
    precision: lax.Precision, x: Array, *, method: Callable[..., ElementwiseFunction], axis: int
) -> Array:
    return normalize_along(axis, method, x)


def _get_column_dynamic_sizes(
    x: Array, *, method: Callable[..., ElementwiseFunction], axis: int
) -> tuple[int, ...]:
    require_static("column length", x.shape[axis : axis + 1])
    return x.shape[:axis]


# Normalizes along any axis but the last.
normalize_columns = Kernel(
    "columns",
    _compute_column_reference,
    cpu.normalize_columns,
    padding=PaddingRule(_get_column_dynamic_sizes),
)


def restore_nans(
    extreme: Array | np.ndarray, x: Array | np.ndarray, axes: tuple[int, ...]
) -> Array:
    """Restores the NaNs that XLA:CPU's maximum or minimum of a large `x` drops from `extreme`."""
    xp = x.__array_namespace__()
    return xp.where(xp.isnan(x).any(axes), np.nan, extreme)


def _reduce_with_lax(
    precision: lax.Precision,
    x: Array,
    *,
    reduction: str,
    transform: ElementwiseFunction,
    axis_count: int = 1,
) -> Array:
    axes = tuple(range(x.ndim - axis_count, x.ndim))
    y = getattr(transform(x), reduction)(axes)
    return y if reduction == "sum" else restore_nans(y, x, axes)


def _reduce_on_cpu(
    backend: Cpu, x: Array, *, reduction: str, transform: ElementwiseFunction, axis_count: int = 1
) -> Array:
    shape = x.shape[: x.ndim - axis_count]
    return cpu.reduce_rows(
        backend, x.reshape(math.prod(shape), -1), reduction=reduction, transform=transform
    ).reshape(shape)


REDUCE_ROWS = Kernel(
    "reduce_rows", _reduce_with_lax, _reduce_on_cpu, padding=PaddingRule(lambda x, **_: ())
)


def try_reduce_rows(
    config: KernelConfig,
    reduction: str,
    x: Array | np.ndarray,
    axes: tuple[int, ...],
    transform: ElementwiseFunction = operator.pos,
) -> Array | None:
    """Returns the "sum", "max" or "min" of `transform(x)` over `axes`, or None if unsupported."""
    first_axis = x.ndim - len(axes)
    if not isinstance(x, Array) or x.dtype != np.float32 or has_symbolic_size(x.shape):
        return None
    if axes != tuple(range(first_axis, x.ndim)):
        return None
    if math.prod(x.shape[first_axis:]) not in _SUPPORTED_ROW_LENGTHS:
        return None
    return REDUCE_ROWS(config, x, reduction=reduction, transform=transform, axis_count=len(axes))
