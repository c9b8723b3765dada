"""Cost models that choose the register tiles and grid steps of the CPU kernels."""

import math

import numpy as np
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels.runtime_shapes import RuntimeShape

_STEPS_PER_THREAD = 8  # Enough steps to balance the load if one thread is delayed.
MIN_STEP_ELEMENTS = 16_384  # In elements. Less work finishes before another thread can start it.


def choose_block_size(count: int, elements_per_item: int, threads: int) -> int:
    """Returns how many of `count` items one grid step should process."""
    step_count = min(count * elements_per_item // MIN_STEP_ELEMENTS, threads * _STEPS_PER_THREAD)
    if step_count > threads:
        step_count -= step_count % threads
    return pl.cdiv(count, max(step_count, 1))


def list_block_sizes(count: int, max_size: int) -> list[int]:
    """Returns the most even block size, up to `max_size`, for each way to split `count`."""
    sizes = range(1, min(count, max_size) + 1)
    return sorted({pl.cdiv(count, pl.cdiv(count, size)) for size in sizes})


def estimate_grid_cost(step_cost: float, step_count: int, threads: int) -> float:
    """Estimates the run time of a grid. The unit of time is one multiplication."""
    # Load imbalance idles a thread for part of a step, and dispatch to threads has a fixed cost.
    return (pl.cdiv(step_count, threads) + 0.2 * (threads > 1)) * (step_cost + 4000) + 50_000 * (
        step_count > 1
    )


def _get_max_tile_height(vectors: int, dtype: np.dtype, target: pallas_cpu.Target) -> int:
    """Returns the most accumulator rows of `vectors` vectors that fit beside the operands."""
    temporary_registers = 1 if dtype == np.float32 or target.integer_dot.accumulates else 2
    return min(12, (target.registers - vectors - temporary_registers) // vectors)


def _estimate_tile_cost(rows: int, vectors: int) -> float:
    """Estimates the cost per multiplication. Small tiles are bound by loads and by latency."""
    return max(1, 8 / (rows * vectors)) + 0.3 * (rows + vectors) / (rows * vectors)


def choose_tile_width(columns: int, dtype: np.dtype, target: pallas_cpu.Target) -> int:
    """Returns the register tile's width in elements for a result with `columns` columns."""

    def estimate_cost(vectors: int) -> float:
        padded = columns + -columns % (vectors * target.lanes)
        straddles_cache_lines = vectors == 3
        return padded * (
            _estimate_tile_cost(_get_max_tile_height(vectors, dtype, target), vectors)
            + 0.05 * straddles_cache_lines
        )

    return min((4, 3, 2, 1), key=estimate_cost) * target.lanes


def choose_tile_height(
    rows: int | RuntimeShape, width: int, dtype: np.dtype, target: pallas_cpu.Target
) -> int:
    """Returns the height of the cheapest register tile of `width` columns to cover `rows`."""
    shape = RuntimeShape((rows,)) if isinstance(rows, int) else rows
    vectors = pl.cdiv(width, target.lanes)
    heights = range(
        min(math.prod(shape.extents), _get_max_tile_height(vectors, dtype, target)), 0, -1
    )
    return min(
        heights, key=lambda n: shape.estimate_tile_count(n) * n * _estimate_tile_cost(n, vectors)
    )
