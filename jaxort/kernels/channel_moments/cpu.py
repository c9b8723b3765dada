"""Moments on the CPU. A grid step makes two passes over its pixels, and XLA combines the steps."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

_MAX_PIXELS = 1024  # Per grid step, to limit rounding error and keep the second pass in cache.


def compute_moments(cpu: Cpu, x: Array, *, true_sizes: DynamicSizes = ()) -> tuple[Array, Array]:
    if x.dtype != np.float32:
        raise pallas_cpu.UnsupportedError(f"the moments require float32, not {x.dtype}")
    batch, *spatial, channels = x.shape
    spatial_shape, pixels = RuntimeShape(tuple(spatial), true_sizes[1:]), math.prod(spatial)
    step_count = pl.cdiv(
        pixels, min(tiling.choose_block_size(pixels, channels, cpu.threads), _MAX_PIXELS)
    )
    partial_moments = cpu.launch_kernel(
        functools.partial(_run_grid_step, spatial_shape, 4 * cpu.target.lanes),
        jax.ShapeDtypeStruct((3, batch, step_count, channels), x.dtype),
        x.reshape(batch, pixels, channels),
        spatial_shape.operand,
        grid=(batch, step_count),
        in_specs=[pl.BlockSpec((None, pixels, channels), lambda b, _: (b, 0, 0)), pl.no_block_spec],
        out_specs=pl.BlockSpec((3, None, None, channels), lambda b, i: (0, b, i, 0)),
    )
    counts, means, squares = partial_moments
    count = counts.sum(1, keepdims=True)
    mean = (counts * means).sum(1, keepdims=True) / count
    variance = (squares + counts * jnp.square(means - mean)).sum(1, keepdims=True) / count
    shape = (batch, *[1] * len(spatial), channels)
    return mean.reshape(shape), variance.reshape(shape)


def _run_grid_step(
    spatial_shape: RuntimeShape, width: int, x_ref: Ref, sizes_ref: Ref, out_ref: Ref
) -> None:
    pixels = spatial_shape.partition_tiles(
        spatial_shape.read_sizes(sizes_ref), 1, pl.program_id(1), pl.num_programs(1)
    )

    def compute_channels(channel_slice: pl.Slice) -> None:
        zeros = jnp.zeros(channel_slice.size, np.float32)

        def sum_pixels(function: Callable[[Array], Array]) -> Array:
            def add_pixel(i: Array, accumulator: Array) -> Array:
                return accumulator + function(x_ref[pixels.get_start_row(i), channel_slice])

            return loops.run_loop(pixels.count, add_pixel, zeros)

        out_ref[0, channel_slice] = count = zeros + pixels.count
        out_ref[1, channel_slice] = mean = sum_pixels(lambda x: x) / jnp.maximum(count, 1)
        out_ref[2, channel_slice] = sum_pixels(lambda x: jnp.square(x - mean))

    loops.iterate_slices(x_ref.shape[1], width, compute_channels)
