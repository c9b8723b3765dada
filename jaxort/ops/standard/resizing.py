"""Resize, one axis at a time. Coordinates are float32, so that ties round as in onnxruntime."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.rearrange import mark_materialized
from jaxort.kernels.resample import resample
from jaxort.ops.common import HostArray, is_float, normalize_axis, widen_to_float32
from jaxort.ops.registry import op
from jaxort.ops.standard.division import true_divide
from jaxort.shapes.sizes import SymbolicSize, apply_on_host

_TIE_TOLERANCE = 1e-6  # Absorbs the rounding error of a coordinate that is exactly halfway.
_ROUNDING: dict[str, Callable[[jax.Array], jax.Array]] = {
    "ceil": jnp.ceil,
    "floor": jnp.floor,
    "round_prefer_ceil": lambda x: jnp.floor(x) + (x - jnp.floor(x) >= 0.5 - _TIE_TOLERANCE),
    "round_prefer_floor": lambda x: jnp.floor(x) + (x - jnp.floor(x) > 0.5 + _TIE_TOLERANCE),
}


@dataclasses.dataclass(frozen=True)
class _ResizedAxis:
    index: int
    input_size: int
    output_size: int
    scale: float | None  # None means the ratio of the output size to the input size.
    roi: tuple[jax.Array | float, jax.Array | float] = (0, 1)

    def compute_coordinates(self, mode: str) -> jax.Array:
        """Returns the input coordinate of each output element."""
        input_size, output_size = (
            jnp.zeros((), np.float32) + n for n in (self.input_size, self.output_size)
        )
        scale = (
            true_divide(output_size, input_size) if self.scale is None else jnp.float32(self.scale)
        )
        i = jnp.arange(self.output_size, dtype=np.int32).astype(np.float32)
        centered = true_divide(i + 0.5, scale) - 0.5
        match mode:
            case "asymmetric":
                return true_divide(i, scale)
            case "half_pixel":
                return centered
            case "half_pixel_symmetric":
                return centered + input_size / 2 * (1 - output_size / (scale * input_size))
            case "pytorch_half_pixel":
                return jnp.where(output_size > 1, centered, 0)
            case "tf_half_pixel_for_nn":
                return true_divide(i + 0.5, scale)
            case "align_corners":
                return true_divide(i * (input_size - 1), jnp.maximum(output_size - 1, 1))
            case "tf_crop_and_resize":
                start, end = self.roi
                offset = true_divide(i * (end - start) * (input_size - 1), output_size - 1)
                middle = (start + end) * (input_size - 1) / 2
                return jnp.where(output_size > 1, start * (input_size - 1) + offset, middle)
        raise ValueError(f"coordinate_transformation_mode {mode!r} is unknown")


def _scale_size(size: int, scale: float, rounding: float = 0) -> int:
    return int(np.float32(size) * np.float32(scale) + np.float32(rounding))


def compute_linear_weight(distance: jax.Array) -> jax.Array:
    """Returns the weight of a tap at `distance` under the triangle filter."""
    return jnp.maximum(1 - distance, 0)


def compute_cubic_weight(a: float, d: jax.Array) -> jax.Array:
    """Returns the weight of a tap at distance `d` under Keys' cubic filter with coefficient `a`."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return jnp.where(d <= 1, near, jnp.where(d < 2, far, 0))


def _expand_along_axis(x: jax.Array, axis: _ResizedAxis, rank: int) -> jax.Array:
    """Returns the vector `x` as an array of `rank` that extends along `axis`."""
    return jnp.expand_dims(x, [i for i in range(rank) if i != axis.index])


def _resample_axis(
    config: KernelConfig,
    x: jax.Array,
    axis: _ResizedAxis,
    coordinates: jax.Array,
    filter_function: Callable[[jax.Array], jax.Array],
    radius: int,
    *,
    antialias: bool,
    exclude_outside: bool,
) -> jax.Array:
    filter_scale = (
        min(axis.scale or int(axis.output_size) / int(axis.input_size), 1) if antialias else 1
    )
    support, floor = math.ceil(radius / filter_scale), jnp.floor(coordinates)
    taps = [floor.astype(np.int32) + offset for offset in range(1 - support, support + 1)]
    weights = [filter_function(abs(tap - coordinates) * filter_scale) for tap in taps]
    if exclude_outside:
        pairs = zip(taps, weights, strict=True)
        weights = [jnp.where((tap >= 0) & (tap < axis.input_size), w, 0) for tap, w in pairs]
    total = sum(weights) if exclude_outside or filter_scale < 1 else 1
    indices = (
        jnp.stack(taps).clip(0, jnp.zeros((), np.int32) + (axis.input_size - 1)).astype(np.int32)
    )
    normalized_weights = jnp.stack([w / total for w in weights]).astype(x.dtype)
    return resample(config, x, indices, normalized_weights, axis=axis.index)


def _resolve_axes(
    x: jax.Array,
    axis_indices: Sequence[int],
    scales: HostArray | None,
    sizes: HostArray | None,
    aspect_ratio_policy: str,
) -> list[_ResizedAxis]:
    given = [each for each in (scales, sizes) if each is not None and each.size]
    if len(given) != 1 or given[0].shape != (len(axis_indices),):
        raise ValueError(
            f"exactly one of scales and sizes must be given, with {len(axis_indices)} elements"
        )
    (target,) = given
    input_sizes, rounding = [x.shape[index] for index in axis_indices], 0.0
    if target is scales:
        factors = list(map(float, target))
    elif aspect_ratio_policy == "stretch":
        return list(
            map(_ResizedAxis, axis_indices, input_sizes, target.tolist(), [None] * len(target))
        )
    else:
        ratios = [int(n) / int(size) for n, size in zip(target, input_sizes, strict=True)]
        common_ratio = {"not_larger": min, "not_smaller": max}[aspect_ratio_policy](ratios)
        factors, rounding = [common_ratio] * len(target), 0.5
    if min(factors) <= 0:
        raise ValueError(f"the scales {factors} are not all positive")
    output_sizes = [
        n * int(s) if s % 1 == 0 else apply_on_host("Resize", _scale_size, n, s, rounding)
        for n, s in zip(input_sizes, factors, strict=True)
    ]
    return list(map(_ResizedAxis, axis_indices, input_sizes, output_sizes, factors))


@op("Resize", since=11, host=["scales", "sizes"], static=["roi"])
def resize(
    x: jax.Array,
    roi: jax.Array | None = None,
    scales: HostArray | None = None,
    sizes: HostArray | None = None,
    *,
    antialias: bool = False,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    config: KernelConfig,
    channels_last: bool = False,
) -> jax.Array:
    axis_indices = [normalize_axis(axis, x.ndim, channels_last) for axis in axes or range(x.ndim)]
    is_cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    y = (
        x
        if mode == "nearest"
        else widen_to_float32(x)
        if is_float(x.dtype)
        else x.astype(np.float32)
    )
    is_outside = jnp.zeros((1,) * x.ndim, bool)
    indexed_axes = list(
        enumerate(_resolve_axes(x, axis_indices, scales, sizes, keep_aspect_ratio_policy))
    )
    # Gathering along the last axis is slowest, so it runs before upsampling enlarges the image.
    for i, axis in reversed(indexed_axes):
        if is_cropping:
            if roi is None:
                raise ValueError("the mode tf_crop_and_resize requires the input roi")
            region = roi.astype(np.float32)
            axis = dataclasses.replace(axis, roi=(region[i], region[len(axis_indices) + i]))
        elif _is_identity(axis):
            continue
        coordinates = axis.compute_coordinates(coordinate_transformation_mode)
        if is_cropping:
            is_outside |= _expand_along_axis(
                (coordinates < 0) | (coordinates > axis.input_size - 1), axis, x.ndim
            )
        if mode == "nearest":
            nearest = _ROUNDING[nearest_mode](coordinates).astype(np.int32)
            indexer = jnp.asarray(y).at[*[slice(None)] * axis.index, nearest]
            y = mark_materialized(config, indexer.get(mode="clip", wrap_negative_indices=False))
        else:
            filters: dict[str, tuple[Callable[[jax.Array], jax.Array], int]] = {
                "linear": (compute_linear_weight, 1),
                "cubic": (functools.partial(compute_cubic_weight, cubic_coeff_a), 2),
            }
            y = _resample_axis(
                config,
                y,
                axis,
                coordinates,
                *filters[mode],
                antialias=antialias,
                exclude_outside=exclude_outside,
            )
    if is_cropping:
        y = jnp.where(is_outside, np.array(extrapolation_value).astype(y.dtype), y)
    if y.dtype != x.dtype and not is_float(x.dtype):
        y = jnp.rint(y).clip(jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    return y.astype(x.dtype)


def _is_identity(axis: _ResizedAxis) -> bool:
    """Returns whether resizing along `axis` is statically known to be the identity.

    Symbolic sizes that are equal only in some calls are resized, which is also correct.
    """
    difference = axis.output_size - axis.input_size
    return axis.scale in (1, None) and not isinstance(difference, SymbolicSize) and difference == 0


@op("Resize", since=10, host=["scales"])
@op("Upsample", since=9, host=["scales"])
def resize_10(
    x: jax.Array,
    scales: HostArray | Sequence[float],
    *,
    mode: str = "nearest",
    config: KernelConfig,
    channels_last: bool = False,
) -> jax.Array:
    for axis, scale in enumerate(map(float, scales)):
        x = resize(
            x,
            scales=np.array([scale]),
            axes=[axis],
            coordinate_transformation_mode="asymmetric",
            mode=mode.removeprefix("bi"),
            nearest_mode="floor" if scale >= 1 else "ceil",
            config=config,
            channels_last=channels_last,
        )
    return x


@op("Upsample", since=7)
def upsample_7(
    x: jax.Array, *, scales: Sequence[float], mode: str = "nearest", config: KernelConfig
) -> jax.Array:
    return resize_10(x, scales, mode=mode, config=config)
