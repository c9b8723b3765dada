"""Tree ensemble inference: reduces the values of the leaves that each row of features reaches."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.trees import cpu
from jaxort.shapes.dynamic_padder import require_static


class Forest(NamedTuple):
    """Decision trees as arrays. Tree `i` has its root at node `i`, and a depth <= `depths[i]`.

    A node's `links` are a feature index and a child. Traversal continues at that child, or at the
    next node if the feature exceeds the node's threshold. A leaf is its own child, and stores its
    row of `leaf_values` as the feature index. That row has one value per target or, if
    `tree_targets` is given, a single value for the tree's target.
    """

    links: Array
    thresholds: Array
    depths: Array
    leaf_values: Array
    tree_targets: Array | None = None


def _compute_reference(
    precision: lax.Precision,
    x: Array,
    forest: Forest,
    *,
    max_depth: int,
    targets: int,
    reduction: str,
) -> Array:
    def visit_nodes(_: Array, nodes: Array) -> Array:
        columns, children = jnp.unstack(forest.links.take(nodes, 0, mode="clip"), axis=-1)
        features = jnp.take_along_axis(x, columns, 1, mode="clip")
        return children + (features > forest.thresholds.take(nodes, mode="clip")).astype(np.int32)

    roots = lax.broadcasted_iota(np.int32, (x.shape[0], *forest.depths.shape), 1)
    leaves = forest.links[:, 0].take(lax.fori_loop(0, max_depth, visit_nodes, roots), mode="clip")
    leaf_values = forest.leaf_values.take(leaves, 0, mode="clip")
    if forest.tree_targets is not None:
        is_tree_target = forest.tree_targets[:, None] == np.arange(targets)[None]
        leaf_values = jnp.where(is_tree_target[None], leaf_values, cpu.REDUCTIONS[reduction][0])
    return getattr(leaf_values, reduction)(1)


def _get_dynamic_sizes(x: Array, *_: object, **__: object) -> tuple[int, ...]:
    require_static("feature count", x.shape[1:])
    return x.shape[:1]


evaluate_forest = Kernel(
    "trees", _compute_reference, cpu.evaluate_forest, padding=PaddingRule(_get_dynamic_sizes)
)
