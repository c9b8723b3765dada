"""im2col inside a CPU kernel: gathers the input patch of an output position."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.window import Window


def cast_for_dot(x: Array, dtype: np.dtype) -> Array:
    """Casts `x` to the dot instruction's `dtype`. A change of signedness shifts it by 128."""
    if x.dtype != dtype and dtype.itemsize == 1:
        return lax.bitcast_convert_type(x ^ np.array(-128).astype(x.dtype), dtype)
    return x.astype(dtype)


def gather_patch(
    target: pallas_cpu.Target,
    input_shape: tuple[int, ...],
    window: Window,
    groups: int,
    x_ref: Ref,
    sizes: Sequence[Index],
    fill: Array,
    patch_ref: Ref,
    position: Array,
    group: Array,
) -> None:
    """Copies the patch of output `position` into `patch_ref`. Padding reads as `fill`.

    `x_ref` is the input with its last two axes merged, so that adjacent taps form one contiguous
    run. `sizes` are the run-time sizes of its spatial axes.
    """
    channels = input_shape[-1]
    group_channels, width = channels // groups, 16 * target.lanes // patch_ref.dtype.itemsize
    fill = cast_for_dot(fill, patch_ref.dtype)
    image, *output_coordinates = loops.unravel_index(position, window.get_output_shape(input_shape))
    origins = [
        i * stride - pads[0]
        for i, stride, pads in zip(output_coordinates, window.strides, window.padding, strict=True)
    ]

    def get_tap_coordinates(tap: Sequence[Index]) -> list[Index]:
        return [
            o + i * dilation for o, i, dilation in zip(origins, tap, window.dilations, strict=True)
        ]

    def is_in_bounds(coordinates: Sequence[Index], spans: Sequence[int]) -> Array:
        ends = zip(coordinates, spans, sizes, strict=True)
        return functools.reduce(lax.min, (lax.min(i, n - span - i) for i, span, n in ends)) >= 0

    def write_run(
        tap: Sequence[Index], length: int, read_vector: Callable[[pl.Slice], Array]
    ) -> None:
        def store_vector(vector: pl.Slice) -> None:
            patch_ref[pl.ds(offset + vector.start, vector.size)] = read_vector(vector)

        offset = loops.ravel_index(tap, window.shape) * group_channels
        loops.iterate_slices(length, width, store_vector)

    def copy_run(length: int, *tap: Index) -> None:
        def read_vector(vector: pl.Slice) -> Array:
            x = x_ref[
                image,
                *outer,
                pl.ds(last * channels + group * group_channels + vector.start, vector.size),
            ]
            return cast_for_dot(x, patch_ref.dtype)

        *outer, last = get_tap_coordinates(tap)
        write_run(tap, length, read_vector)

    def copy_or_pad(*tap: Index) -> None:
        lax.cond(
            is_in_bounds(get_tap_coordinates(tap), [1] * len(tap)),
            lambda: copy_run(group_channels, *tap),
            lambda: write_run(tap, group_channels, lambda vector: lax.full((vector.size,), fill)),
        )

    def copy_interior() -> None:
        # Contiguous taps are copied as one run.
        merged_taps = window.shape[-1] if groups == window.dilations[-1] == 1 else 1
        counts = (*window.shape[:-1], window.shape[-1] // merged_taps)
        loops.run_loop_nest(counts, functools.partial(copy_run, merged_taps * group_channels))

    copy_border = functools.partial(loops.run_loop_nest, window.shape, copy_or_pad)
    if not window.is_padded:
        copy_interior()
    elif window.spans[-1] > input_shape[-2]:
        copy_border()
    else:
        lax.cond(is_in_bounds(origins, window.spans), copy_interior, copy_border)
    # The weights of the tail are 0, but 0 times a stale NaN would be NaN.
    depth = math.prod(window.shape) * group_channels
    if tail := patch_ref.shape[0] - depth:
        patch_ref[pl.ds(depth, tail)] = lax.full((tail,), 0, patch_ref.dtype)
