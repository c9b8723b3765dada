"""Tree ensembles on the CPU. A row descends several trees at once, so that their loads overlap."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

if TYPE_CHECKING:
    from jaxort.kernels.trees import Forest

REDUCTIONS = {"sum": (0, lax.add), "min": (np.inf, lax.min), "max": (-np.inf, lax.max)}

_INTERLEAVED_TREES = 8
_TARGET_BLOCK_SIZE = 64  # The targets that are processed at once.
_MAX_ROWS = 1024  # Per grid step, so that its features stay in the cache across all trees.


def evaluate_forest(
    cpu: Cpu,
    x: Array,
    forest: "Forest",
    *,
    max_depth: int,
    targets: int,
    reduction: str,
    true_sizes: DynamicSizes = (),
) -> Array:
    rows = RuntimeShape(x.shape[:1], true_sizes)
    rows_per_step = tiling.choose_block_size(
        len(x), 4 * len(forest.depths) * (max_depth + 1), cpu.threads
    )
    rows_per_step = min(rows_per_step, _MAX_ROWS)
    return cpu.launch_kernel(
        functools.partial(_run_grid_step, rows, reduction),
        jax.ShapeDtypeStruct((len(x), targets), forest.leaf_values.dtype),
        x,
        rows.operand,
        *jax.tree.leaves(forest),
        grid=(pl.cdiv(len(x), rows_per_step),),
        shares_blocks=True,
        scratch_shapes=[pl.ANY((rows_per_step, targets), forest.leaf_values.dtype)],
    )


def _run_grid_step(
    rows: RuntimeShape, reduction: str, x_ref: Ref, sizes_ref: Ref, *refs: Ref
) -> None:
    (
        links_ref,
        thresholds_ref,
        depths_ref,
        leaf_values_ref,
        *tree_target_refs,
        out_ref,
        scores_ref,
    ) = refs
    tiles = rows.partition_tiles(
        rows.read_sizes(sizes_ref), 1, pl.program_id(0), pl.num_programs(0)
    )
    (identity, combine), targets = REDUCTIONS[reduction], out_ref.shape[1]

    def clear_scores(local_row: Array, target_slice: pl.Slice) -> None:
        scores_ref[local_row, target_slice] = lax.full(
            (target_slice.size,), identity, out_ref.dtype
        )

    def store_scores(local_row: Array, target_slice: pl.Slice) -> None:
        out_ref[tiles.get_start_row(local_row), target_slice] = scores_ref[local_row, target_slice]

    def add_leaf_values(local_row: Array, leaves: list[Array], target_slice: pl.Slice) -> None:
        leaf_values = (leaf_values_ref[leaf, target_slice] for leaf in leaves)
        scores_ref[local_row, target_slice] = functools.reduce(
            combine, leaf_values, scores_ref[local_row, target_slice]
        )

    def apply_to_targets(function: Callable[..., None], *arguments: object) -> None:
        loops.iterate_slices(targets, _TARGET_BLOCK_SIZE, functools.partial(function, *arguments))

    def walk_trees(trees: pl.Slice) -> None:
        """Accumulates the leaf values of `trees` for each row, without branches."""
        roots: list[Any] = [trees.start + np.int32(i) for i in range(trees.size)]
        depth = depths_ref[trees].max()

        def walk_row(local_row: Array) -> None:
            def get_child(node: Index) -> Index:
                is_above = x_ref[row, links_ref[node, 0]] > thresholds_ref[node]
                return links_ref[node, 1] + is_above.astype(np.int32)

            row = tiles.get_start_row(local_row)
            leaf_nodes = loops.run_loop(depth, lambda _, nodes: list(map(get_child, nodes)), roots)
            leaves = [links_ref[leaf_node, 0] for leaf_node in leaf_nodes]
            if not tree_target_refs:
                return apply_to_targets(add_leaf_values, local_row, leaves)
            for root, leaf in zip(roots, leaves, strict=True):
                index = local_row, tree_target_refs[0][root]
                scores_ref[index] = combine(scores_ref[index], leaf_values_ref[leaf, 0])

        loops.run_loop_nest([tiles.count], walk_row)

    loops.run_loop_nest([tiles.count], functools.partial(apply_to_targets, clear_scores))
    loops.iterate_slices(depths_ref.shape[0], _INTERLEAVED_TREES, walk_trees)
    loops.run_loop_nest([tiles.count], functools.partial(apply_to_targets, store_scores))
