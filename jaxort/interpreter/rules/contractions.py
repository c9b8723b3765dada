"""Matmuls, convolutions and pools in NumPy. Floats are multiplied by its BLAS."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.extend.core import Jaxpr
from numpy.lib.stride_tricks import as_strided

from jaxort.interpreter.rules.data_movement import evaluate_pad
from jaxort.interpreter.rules.reductions import COMBINERS, evaluate_reduction, get_identity
from jaxort.interpreter.rules.registry import register_rule

type Shape = Sequence[int]
type Padding = Sequence[tuple[int, int]]

_PATCH_BYTES = 4 * 2**20  # The size of each block of im2col patches.
_MAX_LOOP_TAPS = 64  # A larger pooling window is reduced in one call, and not tap by tap.


def _multiply_matrices(a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if a.dtype.kind in "iu" and max(a.itemsize, b.itemsize) == 1:
        # BLAS is far faster than NumPy's integer loop, and these sums are exact in float64.
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(dtype)
    if a.dtype.kind == "f":
        dtype = np.promote_types(dtype, a.dtype)
    return a.astype(dtype, copy=False) @ b.astype(dtype, copy=False)


@register_rule("dot_general", computes=True)
def _evaluate_dot_general(
    a: np.ndarray,
    b: np.ndarray,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: np.dtype | None,
    **_: object,
) -> np.ndarray:
    (a_contracted, b_contracted), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_contracted, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_contracted, *b_batch)]
    batch_shape = [a.shape[axis] for axis in a_batch]
    rows, columns = [a.shape[axis] for axis in a_free], [b.shape[axis] for axis in b_free]
    depth = math.prod(a.shape[axis] for axis in a_contracted)
    result = _multiply_matrices(
        a.transpose([*a_batch, *a_free, *a_contracted]).reshape(
            *batch_shape, math.prod(rows), depth
        ),
        b.transpose([*b_batch, *b_contracted, *b_free]).reshape(
            *batch_shape, depth, math.prod(columns)
        ),
        preferred_element_type or a.dtype,
    )
    return result.reshape([*batch_shape, *rows, *columns])


def _view_windows(
    x: np.ndarray,
    fill: np.ndarray,
    window_shape: Shape,
    strides: Shape,
    padding: Padding,
    base_dilation: Shape,
    window_dilation: Shape,
) -> np.ndarray:
    """Returns [*positions, *window_shape]. Each parameter has an entry for each axis of `x`."""
    widths = [(*pads, step - 1) for pads, step in zip(padding, base_dilation, strict=True)]
    x = evaluate_pad(x, fill, padding_config=widths)
    axes = zip(x.shape, window_shape, window_dilation, strides, strict=True)
    counts = [max((n - (size - 1) * step - 1) // stride + 1, 0) for n, size, step, stride in axes]
    byte_strides = np.multiply(2 * x.strides, (*strides, *window_dilation))
    return as_strided(x, (*counts, *window_shape), byte_strides)


def _evaluate_pool(
    ufunc: np.ufunc,
    x: np.ndarray,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
    base_dilation: Shape,
    window_dilation: Shape,
) -> np.ndarray:
    identity = get_identity(ufunc, x.dtype)
    windows = _view_windows(
        x, identity, window_dimensions, window_strides, padding, base_dilation, window_dilation
    )
    if math.prod(window_dimensions) > _MAX_LOOP_TAPS:
        return evaluate_reduction(ufunc, windows, axes=range(x.ndim, windows.ndim))
    result = np.full(windows.shape[: x.ndim], identity)
    for tap in np.ndindex(*window_dimensions):
        ufunc(result, windows[..., *tap], out=result)
    return result


for _name in "max", "min", "sum":
    register_rule(f"reduce_window_{_name}", computes=True)(
        functools.partial(_evaluate_pool, COMBINERS[_name])
    )


@register_rule("reduce_window", computes=True)
def _evaluate_general_pool(
    x: np.ndarray, initial: np.ndarray, *, jaxpr: Jaxpr, consts: object, **geometry: Shape | Padding
) -> list[np.ndarray]:
    """JAX uses this for a maximum whose initial value is not the identity."""
    (eqn,) = jaxpr.eqns
    ufunc = COMBINERS[eqn.primitive.name]
    return [ufunc(_evaluate_pool(ufunc, x, **geometry), initial)]  # type: ignore[arg-type]


@register_rule("conv_general_dilated", computes=True)
def _evaluate_convolution(
    x: np.ndarray,
    w: np.ndarray,
    *,
    window_strides: Shape,
    padding: Padding,
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    preferred_element_type: np.dtype | None,
    **_: object,
) -> np.ndarray:
    (batch, channel, *spatial), (output, feature, *taps), result_axes = dimension_numbers
    x, w = x.transpose(batch, *spatial, channel), w.transpose(*taps, feature, output)
    windows = _view_windows(
        x,
        np.zeros((), x.dtype),
        (1, *w.shape[:-2], 1),
        (1, *window_strides, 1),
        ((0, 0), *padding, (0, 0)),
        (1, *lhs_dilation, 1),
        (1, *rhs_dilation, 1),
    )
    # [batch, *positions, *taps, channels]
    windows = np.moveaxis(windows.squeeze((x.ndim, -1)), x.ndim - 1, -1)
    result = np.empty(
        (*windows.shape[: x.ndim - 1], w.shape[-1]), preferred_element_type or x.dtype
    )
    block_length = max(_PATCH_BYTES // max(math.prod(windows.shape[2:]) * x.itemsize, 1), 1)
    w = np.ascontiguousarray(w)
    for image in range(len(result)):
        for start in range(0, result.shape[1], block_length):
            block = image, slice(start, start + block_length)
            _convolve_block(windows[block], w, feature_group_count, result[block])
    return np.moveaxis(result, range(x.ndim), (result_axes[0], *result_axes[2:], result_axes[1]))


def _convolve_block(windows: np.ndarray, w: np.ndarray, group_count: int, out: np.ndarray) -> None:
    *window_shape, input_count, output_count = w.shape
    if input_count == 1 and output_count == group_count:
        taps = list(range(len(window_shape)))
        np.einsum(windows, [..., *taps, 9], w[..., 0, :], [*taps, 9], [..., 9], out=out)
        return
    row_count, tap_count = math.prod(out.shape[:-1]), math.prod(window_shape)
    depth, width = tap_count * input_count, output_count // group_count
    patches = windows.reshape(row_count, tap_count, group_count, input_count).transpose(2, 0, 1, 3)
    matrices = w.reshape(depth, group_count, width).swapaxes(0, 1)
    sums = _multiply_matrices(patches.reshape(group_count, row_count, depth), matrices, out.dtype)
    out[...] = sums.swapaxes(0, 1).reshape(out.shape)
