"""The reference implementation of convolution, in lax."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels.convolution import weights
from jaxort.kernels.convolution.weights import Weights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.precision import cast_to_precision, multiply_with_precision
from jaxort.kernels.window import Window


def compute_convolution(
    precision: lax.Precision,
    x: Array,
    w: Weights,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    groups: int,
) -> Array:
    if zero_point is not None:
        return epilogue(_compute_integer_convolution(x, w, zero_point, window, groups))
    w = weights.to_hwio(w)
    if window.is_pointwise and groups == 1:  # A convolution's gradient is slow on XLA:CPU.
        return epilogue(multiply_with_precision(jnp.matmul, x, w.reshape(w.shape[-2:]), precision))
    rank = x.ndim
    channels_last = (0, rank - 1, *range(1, rank - 1))
    axes = lax.ConvDimensionNumbers(
        channels_last, (rank - 1, rank - 2, *range(rank - 2)), channels_last
    )
    y = lax.conv_general_dilated(
        cast_to_precision(x, precision),
        cast_to_precision(w, precision),  # type: ignore[arg-type]  # lax accepts NumPy arrays too.
        window.strides,
        window.padding,
        rhs_dilation=window.dilations,
        dimension_numbers=axes,
        feature_group_count=groups,
        precision=precision,
    )
    return epilogue(y.astype(x.dtype))


def _compute_integer_convolution(
    x: Array, w: Weights, zero_point: Array, window: Window, groups: int
) -> Array:
    """Uses an int8 matmul, because XLA:GPU cannot compile an int8 convolution to int32."""
    x, zero_point = weights.to_signed(x), weights.to_signed(zero_point)
    weight_sums, w = getattr(w, "sums", None), weights.to_hwio(w)
    if weight_sums is None:
        weight_sums = w.sum(tuple(range(w.ndim - 1)), dtype=np.int32)
    inputs, outputs = w.shape[-2:]
    patches = window.extract_patches(x, zero_point)
    patches = patches.reshape(*patches.shape[:-1], math.prod(window.shape), groups, inputs)
    matrix = w.reshape(math.prod(window.shape), inputs, groups, outputs // groups)
    accumulator = jnp.einsum("...tgi,tigo->...go", patches, matrix, preferred_element_type=np.int32)
    accumulator = accumulator.reshape(*accumulator.shape[:-2], outputs)
    return accumulator - zero_point.astype(np.int32) * weight_sums
