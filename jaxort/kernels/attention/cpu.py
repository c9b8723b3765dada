"""Attention on the CPU.

A grid step processes one head and a block of queries. It packs that head's keys into transposed
panels, and then computes the scores, the softmax and the output for one tile of queries at a time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, operands, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

_F32 = np.dtype(np.float32)


def compute_attention(
    cpu: Cpu,
    q: Array,
    k: Array,
    v: Array,
    scale: Array,
    bias: Array | None,
    nan_value: Array | None,
    *,
    true_sizes: DynamicSizes = (),
) -> Array:
    if q.dtype != _F32:
        raise pallas_cpu.UnsupportedError(f"attention requires float32, not {q.dtype}")
    (batch, queries, heads, head_size), keys, value_size = q.shape, k.shape[1], v.shape[-1]
    lanes = cpu.target.lanes
    key_width, value_width = (
        min(n, tiling.choose_tile_width(n, _F32, cpu.target)) for n in (keys, value_size)
    )
    height = tiling.choose_tile_height(queries, max(key_width, value_width), _F32, cpu.target)
    # A head is split only to occupy all threads, since each block repacks the keys.
    query_blocks = min(pl.cdiv(cpu.threads, batch * heads), queries // height)
    sizes = RuntimeShape((batch, queries, keys), true_sizes)

    def make_head_spec(x: Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        return pl.BlockSpec((None, x.shape[1], None, x.shape[3]), lambda b, h, _: (b, 0, h, 0))

    result = jax.ShapeDtypeStruct((batch, queries, heads, value_size), _F32)
    biases = [] if bias is None else [jnp.expand_dims(bias, range(4 - bias.ndim))]
    score_spec = pl.BlockSpec((None, None, queries, keys), lambda b, h, _: (b, h, 0, 0))
    return cpu.launch_kernel(
        functools.partial(_run_grid_step, sizes, value_width, lanes),
        result,
        q,
        k,
        v,
        jnp.stack([scale] if nan_value is None else [scale, nan_value]),
        sizes.operand,
        *biases,
        grid=(batch, heads, query_blocks),
        in_specs=[
            *map(make_head_spec, (q, k, v)),
            *[pl.no_block_spec] * 2,
            *operands.make_block_specs(biases, score_spec),
        ],
        out_specs=make_head_spec(result),
        shares_blocks=True,
        scratch_shapes=[
            pl.ANY((pl.cdiv(keys, key_width), head_size, key_width), _F32),
            pl.ANY((keys, value_size), _F32),
            pl.ANY((height, keys + lanes + -keys % lanes), _F32),
        ],
    )


def _run_grid_step(sizes: RuntimeShape, value_width: int, lanes: int, *refs: Ref) -> None:
    """`scalars_ref` holds the scale, and then the replacement for NaN weights if there is one."""
    q_ref, k_ref, v_ref, scalars_ref, sizes_ref, *bias_refs, out_ref = refs[:-3]
    panels_ref, values_ref, scores_ref = refs[-3:]
    head_size, (key_extent, value_size) = q_ref.shape[1], v_ref.shape
    key_width, height = panels_ref.shape[2], scores_ref.shape[0]
    batch, queries, keys = sizes.read_sizes(sizes_ref)
    panels, vectors = loops.cdiv(keys, key_width), loops.cdiv(keys, lanes)
    query_shape = RuntimeShape(sizes.extents[1:2], sizes.true_sizes[1:2])
    tiles = query_shape.partition_tiles([queries], height, pl.program_id(2), pl.num_programs(2))

    def transpose_keys(panel: Array) -> None:
        first_key = loops.clamp_slice(panel * key_width, key_width, key_extent).start

        def transpose_rows(rows: pl.Slice) -> None:
            def transpose_tile(chunk: pl.Slice) -> None:
                panels_ref[panel, chunk, rows] = k_ref[
                    pl.ds(first_key + rows.start, rows.size), chunk
                ].T

            loops.iterate_slices(head_size, 8, transpose_tile)

        loops.iterate_slices(key_width, 8, transpose_rows)

    def copy_values(key: Array) -> None:
        """Packs a row of values. In `v`, the stride of a head's rows causes cache conflicts."""

        def copy_chunk(chunk: pl.Slice) -> None:
            values_ref[key, chunk] = v_ref[key, chunk]

        loops.iterate_slices(value_size, 8 * lanes, copy_chunk)

    def compute_query_tile(tile: Array) -> None:
        rows = pl.Slice(tiles.get_start_row(tile), height)

        def compute_scores(panel: Array) -> None:
            columns = loops.clamp_slice(panel * key_width, key_width, key_extent)
            scores = loops.compute_matmul_tile(
                (height, key_width), head_size, lambda d: (q_ref[rows, d], panels_ref[panel, d])
            )
            scores *= scalars_ref[0]
            for bias_ref in bias_refs:
                scores += operands.read_operand(bias_ref, (rows, columns))
            scores_ref[:, columns] = scores

        loops.run_loop_nest([panels], compute_scores)
        scores_ref[:, pl.ds(keys, lanes)] = jnp.full((height, lanes), -np.inf)
        normalizer = _compute_unnormalized_softmax(scores_ref, vectors, lanes)
        if scalars_ref.size > 1:
            normalizer = _replace_nans(scores_ref, normalizer, scalars_ref[1], lanes)

        def compute_output(block: Array) -> None:
            columns = loops.clamp_slice(block * value_width, value_width, value_size)
            output = loops.compute_matmul_tile(
                (height, value_width), keys, lambda j: (scores_ref[:, j], values_ref[j, columns])
            )
            out_ref[rows, columns] = output * normalizer

        loops.run_loop_nest([pl.cdiv(value_size, value_width)], compute_output)

    @pl.when(pl.program_id(0) < batch)
    def run_if_nonempty() -> None:
        loops.run_loop_nest([panels], transpose_keys)
        loops.run_loop_nest([keys], copy_values)
        loops.run_loop_nest([tiles.count], compute_query_tile)


def _compute_unnormalized_softmax(scores_ref: Ref, vectors: Index, lanes: int) -> Array:
    """Computes an unnormalized softmax in place, and returns each row's reciprocal sum."""
    tile = scores_ref.shape[0], lanes

    def update_max(i: Array, row_max: Array) -> Array:
        return lax.max(row_max, scores_ref[:, pl.ds(i * lanes, lanes)])

    row_max = loops.run_loop(vectors, update_max, jnp.full(tile, -np.inf, _F32))
    row_max = jnp.broadcast_to(row_max.max(axis=1, keepdims=True), tile)

    def accumulate_exp(i: Array, row_sum: Array) -> Array:
        chunk = pl.ds(i * lanes, lanes)
        scores_ref[:, chunk] = weights = lax.exp(scores_ref[:, chunk] - row_max)
        return row_sum + weights

    row_sum = loops.run_loop(vectors, accumulate_exp, jnp.zeros(tile, _F32))
    return 1 / row_sum.sum(axis=1, keepdims=True)


def _replace_nans(scores_ref: Ref, normalizer: Array, nan_value: Array, lanes: int) -> Array:
    """Replaces NaN rows of weights by `nan_value`, and returns the updated normalizer.

    One NaN score makes its whole row NaN, so the row's normalizer identifies it.
    """
    is_nan = jnp.isnan(normalizer)

    def replace_chunk(chunk: pl.Slice) -> None:
        scores_ref[:, chunk] = jnp.where(is_nan, nan_value, scores_ref[:, chunk])

    pl.when(jnp.isnan(normalizer.sum()))(
        lambda: loops.iterate_slices(scores_ref.shape[1], lanes, replace_chunk)
    )
    return jnp.where(is_nan, 1, normalizer)
