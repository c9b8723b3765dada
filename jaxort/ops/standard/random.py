"""Random operators. An element's value depends only on its index in the unpadded array."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import Epilogue
from jaxort.ops.common import (
    Array,
    GraphBuilder,
    Value,
    cast_array,
    get_numpy_dtype,
    widen_to_float32,
)
from jaxort.ops.registry import op
from jaxort.ops.standard.normalization import softmax
from jaxort.shapes.sizes import get_upper_bound


def _sample_uniform(
    config: KernelConfig,
    rng_state: Array,
    seed: float | None,
    shape: Sequence[int],
    dtype: np.dtype,
) -> jax.Array:
    """Returns samples in the open interval (0, 1): float64 if `dtype` is, and otherwise float32."""
    key_words = rng_state[:2] if seed is None else np.array([seed], np.float64).view(np.uint32)
    key = threefry2x32_p.bind(*jnp.asarray(key_words), rng_state[2], rng_state[3])
    flat_index = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        stride = jnp.asarray(jnp.zeros((), int) + size).astype(np.uint32)
        flat_index = flat_index * stride + lax.broadcasted_iota(np.uint32, shape, axis)
    if jax.dtypes.canonicalize_dtype(dtype) != np.float64:
        return elementwise(config, flat_index, Epilogue.from_function(_sample_float32, *key))
    high, low = _hash_index(flat_index, *key)
    return (high.astype(dtype) + ((low >> 12).astype(dtype) + 0.5) * 2.0**-20) * 2.0**-32


def _hash_index(flat_index: jax.Array, *key: jax.Array) -> Sequence[jax.Array]:
    return threefry2x32_p.bind(*jnp.broadcast_arrays(*key, flat_index, np.uint32(0)))


def _sample_float32(flat_index: jax.Array, *key: jax.Array) -> jax.Array:
    high, _ = _hash_index(flat_index, *key)
    return ((high >> np.uint32(9)).astype(np.float32) + 0.5) * 2.0**-23


def _get_output_dtype(dtype: int | None, like: Array | jax.ShapeDtypeStruct) -> np.dtype:
    return get_numpy_dtype(dtype) if dtype else like.dtype


@op("RandomUniformLike")
def random_uniform_like(
    x: jax.Array | jax.ShapeDtypeStruct,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    rng_state: Array,
    config: KernelConfig,
) -> Array:
    output_dtype = _get_output_dtype(dtype, x)
    samples = _sample_uniform(config, rng_state, seed, x.shape, output_dtype)
    return cast_array(low + (high - low) * samples, output_dtype)


@op("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    rng_state: Array,
    config: KernelConfig,
) -> Array:
    like = jax.ShapeDtypeStruct(shape, get_numpy_dtype(dtype))
    return random_uniform_like(
        like, low=low, high=high, seed=seed, rng_state=rng_state, config=config
    )


@op("RandomNormalLike")
def random_normal_like(
    x: jax.Array | jax.ShapeDtypeStruct,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    rng_state: Array,
    config: KernelConfig,
) -> Array:
    output_dtype = _get_output_dtype(dtype, x)
    samples = _sample_uniform(config, rng_state, seed, x.shape, output_dtype)
    standard = math.sqrt(2) * lax.erf_inv(2 * samples - 1)
    return cast_array(mean + scale * standard, output_dtype)


@op("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    rng_state: Array,
    config: KernelConfig,
) -> Array:
    like = jax.ShapeDtypeStruct(shape, get_numpy_dtype(dtype))
    return random_normal_like(
        like, mean=mean, scale=scale, seed=seed, rng_state=rng_state, config=config
    )


@op("Bernoulli")
def bernoulli(
    p: jax.Array,
    *,
    dtype: int | None = None,
    seed: float | None = None,
    rng_state: Array,
    config: KernelConfig,
) -> Array:
    return cast_array(
        _sample_uniform(config, rng_state, seed, p.shape, p.dtype) < widen_to_float32(p),
        _get_output_dtype(dtype, p),
    )


@op("Dropout", since=7)
def dropout(
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
    builder: GraphBuilder,
) -> tuple[Value, Value]:
    """This is a composite, so that a model in inference mode contains no random operator."""
    static_training = False if training is None else builder.get_constant(training)
    if static_training is not None and not static_training:
        return x, builder.Expand(True, builder.Shape(x))
    rate = builder.Where(
        training,
        np.float32(0.5) if rate is None else builder.emit_cast(rate, np.float32),
        np.float32(0),
    )
    samples = builder.RandomUniformLike(x, dtype=1, seed=None if seed is None else float(seed))
    mask = builder.GreaterOrEqual(samples, rate)
    scaled = builder.Div(x, builder.CastLike(builder.Sub(np.float32(1), rate), x))
    return builder.Where(mask, scaled, builder.emit_constant_like(0, x)), mask


@op("Multinomial")
def multinomial(
    logits: jax.Array,
    *,
    dtype: int = 6,
    sample_size: int = 1,
    seed: float | None = None,
    rng_state: Array,
    config: KernelConfig,
) -> Array:
    cdf = jnp.cumsum(softmax(widen_to_float32(logits), config=config), axis=1)
    shape = logits.shape[0], sample_size
    samples = _sample_uniform(config, rng_state, seed, shape, cdf.dtype) * cdf[:, -1:]
    # A binary search counts the `cdf` entries that are below each sample.
    counts = jnp.zeros(shape, np.int32)
    for bit in reversed(range(get_upper_bound(logits.shape[1]).bit_length())):
        pivot = jnp.take_along_axis(cdf, counts + (2**bit - 1), 1, mode="clip")
        counts += jnp.where(pivot < samples, np.int32(2**bit), np.int32(0))
    return cast_array(counts, get_numpy_dtype(dtype))
