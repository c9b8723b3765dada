"""Normalizations and softmax."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels import rows
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.channel_moments import channel_moments
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.rearrange import mark_materialized
from jaxort.kernels.rows import normalizations
from jaxort.ops.common import (
    Array,
    cast_array,
    get_array_namespace,
    get_numpy_dtype,
    make_index_grid,
    normalize_axis,
    widen_to_float32,
)
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard.reductions import arg_max
from jaxort.ops.standard.shapes import flatten
from jaxort.shapes import sizes


def _normalize_along_axis(
    config: KernelConfig,
    method: Callable[..., normalizations.ElementwiseFunction],
    x: jax.Array,
    axis: int,
) -> jax.Array:
    x, axis = mark_materialized(config, x), normalize_axis(axis, x.ndim)
    if axis == x.ndim - 1:
        return rows.normalize_rows(config, x, (), IDENTITY, method=method)
    return rows.normalize_columns(config, x, method=method, axis=axis)


@op("Softmax", since=13)
def softmax(x: jax.Array, *, axis: int = -1, config: KernelConfig) -> jax.Array:
    return _normalize_along_axis(config, normalizations.softmax, x, axis)


@op("LogSoftmax", since=13)
def log_softmax(x: jax.Array, *, axis: int = -1, config: KernelConfig) -> jax.Array:
    return _normalize_along_axis(config, normalizations.log_softmax, x, axis)


@op("Hardmax", since=13)
def hardmax(x: jax.Array, *, axis: int = -1, config: KernelConfig) -> jax.Array:
    axis = normalize_axis(axis, x.ndim)
    if sizes.is_empty(x):
        return x
    max_indices = arg_max(x, axis=axis, config=config).astype(np.int32)
    return jnp.equal(make_index_grid(jnp, x.shape)[axis], max_indices).astype(x.dtype)


def apply_flattened(
    function: Callable[..., jax.Array], x: jax.Array, *, axis: int = 1, config: KernelConfig
) -> jax.Array:
    """Applies Softmax, LogSoftmax or Hardmax as before opset 13: over all axes from `axis` on."""
    return function(flatten(x, axis=axis), config=config).reshape(x.shape)


for _name, _function in {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}.items():
    op(_name)(functools.partial(apply_flattened, _function))


@op("Standardize", domain=INTERNAL)
def standardize(
    x: jax.Array,
    epsilon: jax.Array,
    *,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
    channels_last: bool = False,
) -> jax.Array:
    """Normalizes to zero mean and unit variance along the last channels-first axis of `x`."""
    if not channels_last:
        return rows.normalize_rows(
            config, x, [epsilon.reshape(())], epilogue, method=normalizations.normalize_by_moments
        )
    batched = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    statistics = _compute_channel_statistics(config, batched, epsilon.reshape(()))
    shape = (*x.shape[:-2], 1, x.shape[-1])
    normalization = Epilogue.from_function(
        _apply_statistics, *(statistic.reshape(shape) for statistic in statistics)
    )
    return elementwise(config, x, normalization + epilogue)


@op("DivideByRms", domain=INTERNAL)
def divide_by_rms(
    x: jax.Array, epsilon: jax.Array, *, config: KernelConfig, epilogue: Epilogue = IDENTITY
) -> jax.Array:
    parameters = [epsilon.reshape(())]
    return rows.normalize_rows(
        config, x, parameters, epilogue, method=normalizations.normalize_by_rms
    )


def _compute_channel_statistics(
    config: KernelConfig, x: jax.Array, epsilon: jax.Array, group_size: int = 1
) -> tuple[jax.Array, jax.Array]:
    """Returns each channel's mean and inverse standard deviation.

    The statistics are shared by groups of `group_size` adjacent channels.
    """
    mean, variance = channel_moments(config, widen_to_float32(x))

    def compute_group_means(y: jax.Array) -> jax.Array:
        groups = y.reshape(*y.shape[:-1], y.shape[-1] // group_size, group_size)
        return jnp.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(y.shape)

    if group_size > 1:
        group_mean = compute_group_means(mean)
        mean, variance = group_mean, compute_group_means(variance + jnp.square(mean - group_mean))
    return mean, 1 / jnp.sqrt(variance + epsilon.astype(variance.dtype))


def _apply_statistics(x: jax.Array, mean: jax.Array, factor: jax.Array) -> jax.Array:
    return ((widen_to_float32(x) - mean) * factor).astype(x.dtype)


@op("LayerNormalization")
def layer_normalization(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
) -> tuple[jax.Array, ...]:
    axis, epsilon_array = normalize_axis(axis, x.ndim), jnp.float32(epsilon)
    affine = Epilogue.from_function(jnp.multiply, scale) + (
        IDENTITY if bias is None else Epilogue.from_function(jnp.add, bias)
    )
    y = _normalize_trailing_axes(
        config, normalizations.normalize_by_moments, x, axis, epsilon_array, affine + epilogue
    )
    moments = (
        normalizations.compute_moments(_make_trailing_row(x, axis), epsilon) if outputs > 1 else ()
    )
    return y, *(cast_array(moment, get_numpy_dtype(stash_type)) for moment in moments)


def _make_trailing_row(x: jax.Array, first_axis: int) -> normalizations.Row:
    return normalizations.Row.from_array(widen_to_float32(x), tuple(range(first_axis, x.ndim)))


def _normalize_trailing_axes(
    config: KernelConfig,
    method: Callable[..., normalizations.ElementwiseFunction],
    x: jax.Array,
    first_axis: int,
    epsilon: jax.Array,
    epilogue: Epilogue,
) -> jax.Array:
    if first_axis == x.ndim - 1:
        return rows.normalize_rows(config, x, [epsilon], epilogue, method=method)
    merged = x.reshape(*x.shape[:first_axis], math.prod(x.shape[first_axis:]))
    y = rows.normalize_rows(config, merged, [epsilon], IDENTITY, method=method)
    return epilogue(y.reshape(x.shape))


@op("RMSNormalization")
@op("SimplifiedLayerNormalization")
def rms_normalization(
    x: jax.Array,
    scale: jax.Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    config: KernelConfig,
) -> tuple[jax.Array, jax.Array]:
    axis, epsilon_array = normalize_axis(axis, x.ndim), jnp.float32(epsilon)
    scaling = Epilogue.from_function(_apply_scale, scale)
    y = _normalize_trailing_axes(
        config, normalizations.normalize_by_rms, widen_to_float32(x), axis, epsilon_array, scaling
    )
    return y, cast_array(
        normalizations.compute_inverse_rms(_make_trailing_row(x, axis), epsilon),
        get_numpy_dtype(stash_type),
    )


def _apply_scale(y: jax.Array, scale: jax.Array) -> jax.Array:
    return y.astype(scale.dtype) * scale


@op("GroupNormalization")
def group_normalization(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = 1,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
    channels_last: bool = False,
) -> jax.Array:
    """`scale` and `bias` are per group in opset 18, and per channel in later opsets."""
    channels, scale_count = x.shape[-1 if channels_last else 1], scale.shape[0]
    if channels_last and channels % num_groups == channels % scale_count == 0:
        mean, factor = _compute_channel_statistics(
            config, x, jnp.float32(epsilon), channels // num_groups
        )
        scale, bias = (
            jnp.repeat(parameter, channels // scale_count) for parameter in (scale, bias)
        )
        normalization = Epilogue.from_function(
            _apply_statistics, mean, factor * widen_to_float32(scale)
        )
        return elementwise(
            config, x, normalization + Epilogue.from_function(jnp.add, bias) + epilogue
        )
    channels_first = jnp.moveaxis(x, -1, 1) if channels_last else x
    batch, size = channels_first.shape[0], math.prod(channels_first.shape[1:])
    groups = channels_first.reshape(batch, num_groups, size // num_groups)
    y = standardize(groups, jnp.float32(epsilon), config=config).reshape(
        batch, scale_count, size // scale_count
    )
    y = (y * scale[None, :, None] + bias[None, :, None]).reshape(channels_first.shape)
    return epilogue(jnp.moveaxis(y, 1, -1) if channels_last else y)


@op("MeanVarianceNormalization")
def mean_variance_normalization(
    x: jax.Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> jax.Array:
    centered = widen_to_float32(x) - widen_to_float32(x).mean(axes or None, keepdims=True)
    deviation = jnp.sqrt(jnp.square(centered).mean(axes or None, keepdims=True))
    return (centered / (deviation + epsilon)).astype(x.dtype)


@op("LpNormalization")
def lp_normalization(x: jax.Array, *, axis: int = -1, p: int = 2) -> jax.Array:
    norm = (abs(widen_to_float32(x)) ** p).sum(axis, keepdims=True) ** (1 / p)
    return (widen_to_float32(x) / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


@op("LRN")
def lrn(
    x: jax.Array, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> jax.Array:
    window = [size if axis == 1 else 1 for axis in range(x.ndim)]
    padding = [((n - 1) // 2, n // 2) for n in window]
    total = lax.reduce_window(
        jnp.square(widen_to_float32(x)), 0.0, lax.add, window, [1] * x.ndim, padding
    )
    return (widen_to_float32(x) / (bias + alpha / size * total) ** beta).astype(x.dtype)


@op("InstanceNormalization")
def instance_normalization(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    *,
    epsilon: float = 1e-5,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
    channels_last: bool = False,
) -> jax.Array:
    if channels_last:
        return group_normalization(
            x,
            scale,
            bias,
            epsilon=epsilon,
            num_groups=x.shape[-1],
            config=config,
            epilogue=epilogue,
            channels_last=True,
        )
    planes = widen_to_float32(x).reshape(*x.shape[:2], math.prod(x.shape[2:]))
    affine = Epilogue.from_function(jnp.multiply, widen_to_float32(scale)[None, :, None])
    affine += Epilogue.from_function(jnp.add, widen_to_float32(bias)[None, :, None])
    y = standardize(planes, jnp.float32(epsilon), config=config, epilogue=affine)
    return epilogue(y.astype(x.dtype).reshape(x.shape))


@op("BatchNormalizationTerms", domain=INTERNAL, numpy=True)
def batch_normalization_terms(
    scale: Array, bias: Array, mean: Array, variance: Array, *, epsilon: float, trailing_axes: int
) -> tuple[Array, Array]:
    """Returns the scale factor and the shift that equal a batch normalization."""
    factor = widen_to_float32(scale) / get_array_namespace(variance).sqrt(
        widen_to_float32(variance) + epsilon
    )
    shift = widen_to_float32(bias) - widen_to_float32(mean) * factor
    shape = (*scale.shape, *[1] * trailing_axes)
    return factor.reshape(shape), shift.reshape(shape)


@op("BatchNormalization", since=14)
def batch_normalization(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
) -> tuple[Array, ...]:
    statistics: tuple[jax.Array, ...] = ()
    if training_mode:
        reduced_axes = (0, *range(2, x.ndim))
        batch_moments = (
            widen_to_float32(x).mean(reduced_axes),
            widen_to_float32(x).var(reduced_axes),
        )
        pairs = zip((mean, variance), batch_moments, strict=True)
        statistics = tuple(
            old * momentum + (new * (1 - momentum)).astype(old.dtype) for old, new in pairs
        )
        mean, variance = batch_moments
        # Before opset 14, the batch's moments are outputs too.
        statistics += tuple(moment.astype(x.dtype) for moment in batch_moments)
    trailing_axes = max(x.ndim - 1 - scale.ndim, 0)
    factor, shift = batch_normalization_terms(
        scale, bias, mean, variance, epsilon=epsilon, trailing_axes=trailing_axes
    )
    return (x.astype(factor.dtype) * factor + shift).astype(x.dtype), *statistics


@op("BatchNormalization", since=7)
def batch_normalization_7(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    outputs: int,
) -> tuple[Array, ...]:
    """Several outputs imply training mode. The parameters' rank implies `spatial`."""
    inputs = x, scale, bias, mean, variance
    return batch_normalization(
        *inputs, epsilon=epsilon, momentum=momentum, training_mode=outputs > 1
    )
