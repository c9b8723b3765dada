"""Lowers decision trees with any comparison mode to the single node type of the trees kernel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.trees import Forest, evaluate_forest
from jaxort.kernels.trees.cpu import REDUCTIONS
from jaxort.ops.common import GraphBuilder, Value, select_option
from jaxort.ops.ml.scores import get_compute_dtype
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard.division import true_divide

MODES = LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
# The reduction of each aggregate function, in the order of TreeEnsemble's enumeration.
AGGREGATES = {"AVERAGE": "sum", "SUM": "sum", "MIN": "min", "MAX": "max"}
_MAX_TREE_DEPTH = 10_000


@dataclasses.dataclass(frozen=True)
class Splits:
    """The inner nodes, one array entry each. A child is an inner node's index, or `~leaf_index`."""

    features: np.ndarray
    modes: np.ndarray
    values: np.ndarray
    nan_is_true: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray

    def __post_init__(self) -> None:
        if len(set(map(len, vars(self).values()))) > 1:
            raise ValueError("the nodes_* attributes differ in length")
        if not np.isin(self.modes, MODES).all() or (self.features < 0).any():
            raise ValueError("a tree node has an unknown mode or a negative feature index")
        if (np.maximum(self.if_true, self.if_false) >= len(self.modes)).any():
            raise ValueError("a branch refers to an undefined tree node")

    def append_copies(self, source_indices: np.ndarray, **overrides: npt.ArrayLike) -> "Splits":
        """Returns these splits plus copies of `source_indices`, with the fields in `overrides`."""
        return Splits(
            *(
                np.append(
                    x,
                    np.broadcast_to(
                        overrides.get(name, x[source_indices]), source_indices.shape
                    ).astype(x.dtype),
                )
                for name, x in vars(self).items()
            )
        )

    def expand_membership_tests(self, members: np.ndarray) -> "Splits":
        """Expands each membership test into a chain of equalities. NaN ends a set in `members`."""
        heads, is_end = np.flatnonzero(self.modes == MEMBER), np.isnan(members)
        if is_end.sum() != len(heads) or not is_end[-1:].all():
            raise ValueError("membership_values must have one set for each BRANCH_MEMBER node")
        member_heads, chain_indices = (
            heads[np.cumsum(is_end) - is_end],
            len(self.modes) + np.arange(len(members)),
        )
        next_indices = np.where(is_end, self.if_false[member_heads], chain_indices + 1)
        chained = self.append_copies(member_heads, modes=EQ, values=members, if_false=next_indices)
        chained.modes[heads], chained.values[heads] = EQ, np.nan
        chained.if_false[heads] = chain_indices[np.roll(is_end, 1)]
        return chained

    def expand_equality_tests(self) -> "Splits":
        """Expands `x == t` into `x <= t` and then `x >= t`. `x != t` also swaps the children."""
        is_not_equal = self.modes == NEQ
        swapped = dataclasses.replace(
            self,
            nan_is_true=~is_not_equal & self.nan_is_true,  # NaN is unequal to every threshold.
            if_true=np.where(is_not_equal, self.if_false, self.if_true),
            if_false=np.where(is_not_equal, self.if_true, self.if_false),
        )
        heads = np.flatnonzero(is_not_equal | (self.modes == EQ))
        chained = swapped.append_copies(heads, modes=GTE)
        chained.modes[heads], chained.if_true[heads] = LEQ, len(self.modes) + np.arange(len(heads))
        return chained


@dataclasses.dataclass(frozen=True)
class LeafWeights:
    """The leaf outputs as a sparse [leaf_count, target_count] matrix in coordinate format."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    leaf_count: int
    target_count: int


def emit_prediction(
    builder: GraphBuilder,
    x: Value,
    splits: Splits,
    roots: np.ndarray,
    leaf_weights: LeafWeights,
    aggregate: str,
) -> Value:
    """Emits the scores as [row, target]. A target with no weight from any reached leaf is 0."""
    if not len(roots):
        raise ValueError("the ensemble has no trees")
    if not leaf_weights.leaves.shape == leaf_weights.targets.shape == leaf_weights.weights.shape:
        raise ValueError("the leaf attributes differ in length")
    if not np.isin(leaf_weights.targets, range(leaf_weights.target_count)).all():
        raise ValueError(f"a target index is out of range for {leaf_weights.target_count} targets")
    dtype, reduction = (
        get_compute_dtype(builder, x),
        select_option("aggregate_function", aggregate, AGGREGATES),
    )
    x, splits = builder.FlattenToRows(builder.emit_cast(x, dtype)), splits.expand_equality_tests()
    x, children, columns, thresholds = _canonicalize_splits(builder, x, splits, dtype)
    nodes = _build_node_table(children, columns, thresholds, roots, leaf_weights.leaf_count)
    depths, leaf_trees = _walk_trees(children, roots, leaf_weights.leaf_count)
    leaf_table = _build_leaf_table(leaf_weights, leaf_trees, len(roots), reduction, dtype)
    return builder.AggregateTrees(
        x,
        *nodes,
        depths,
        *leaf_table,
        max_depth=int(depths.max()),
        target_count=leaf_weights.target_count,
        aggregate=aggregate,
    )


def _build_leaf_table(
    leaf_weights: LeafWeights,
    leaf_trees: np.ndarray,
    tree_count: int,
    reduction: str,
    dtype: np.dtype,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the kernel's `leaf_values` and `tree_targets`.

    If each tree has a single target, as in boosting, a leaf stores one value. Otherwise it stores
    one for each target, and `tree_targets` is None.
    """
    tree_targets, weight_trees = np.zeros(tree_count, np.int32), leaf_trees[leaf_weights.leaves]
    tree_targets[weight_trees] = leaf_weights.targets
    is_compact = (leaf_trees >= 0).all() and (
        tree_targets[weight_trees] == leaf_weights.targets
    ).all()
    is_compact = is_compact and leaf_weights.target_count > 1
    ufunc = {"sum": np.add, "min": np.minimum, "max": np.maximum}[reduction]
    table = np.full(
        (leaf_weights.leaf_count, 1 if is_compact else leaf_weights.target_count),
        REDUCTIONS[reduction][0],
        dtype,
    )
    ufunc.at(
        table,
        (leaf_weights.leaves, leaf_weights.targets * (not is_compact)),
        leaf_weights.weights.astype(dtype),
    )
    return table, tree_targets if is_compact else None


def _canonicalize_splits(
    builder: GraphBuilder, x: Value, splits: Splits, dtype: np.dtype
) -> tuple[Value, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the kernel's input, and each split's children, column index and threshold.

    The kernel evaluates only `column > threshold`. So a column is a feature times 1, -1 or 0, with
    NaN replaced by an infinity.
    """
    signs = np.where(np.isin(splits.modes, (LT, GTE)), -1, 1)
    thresholds = signs * splits.values.astype(dtype)
    above_is_true = np.isin(splits.modes, (LT, GT))
    children = np.stack([splits.if_true, splits.if_false], 1)
    children[above_is_true] = children[above_is_true, ::-1]
    nan_is_above = splits.nan_is_true == above_is_true
    # If no number exceeds the threshold, the feature is zeroed. A NaN threshold compares false.
    is_constant = ~(thresholds < np.inf)
    needs_swap = np.isnan(thresholds) & ~above_is_true
    children[needs_swap] = children[needs_swap, ::-1]
    nan_is_above[needs_swap] = ~nan_is_above[needs_swap]
    signs[is_constant], thresholds[is_constant] = 0, 1
    column_keys, columns = np.unique(
        splits.features * 6 + (signs + 1) * 2 + nan_is_above, return_inverse=True
    )
    column_keys = column_keys if len(column_keys) else np.zeros(1, np.int64)
    features = builder.Gather(x, column_keys // 6, axis=1)
    signed = builder.Mul(features, (column_keys % 6 // 2 - 1).astype(dtype))
    nan_replacements = np.where(column_keys % 2, np.inf, -np.inf).astype(dtype)
    return (
        builder.Where(builder.IsNaN(features), nan_replacements, signed),
        children,
        columns,
        thresholds.astype(dtype),
    )


def _build_node_table(
    children: np.ndarray,
    columns: np.ndarray,
    thresholds: np.ndarray,
    roots: np.ndarray,
    leaf_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel's links and thresholds: the roots, then each split's two children."""
    node_ids = np.concatenate([roots, children.ravel()])
    if (~node_ids >= leaf_count).any() or (node_ids >= len(children)).any():
        raise ValueError("a branch refers to an undefined tree node or leaf")
    is_split, split_indices = node_ids >= 0, node_ids[node_ids >= 0]
    links = np.stack([~node_ids, np.arange(len(node_ids))], 1).astype(np.int32)
    links[is_split] = np.stack([columns[split_indices], len(roots) + 2 * split_indices], 1)
    node_thresholds = np.full(len(node_ids), np.inf, thresholds.dtype)
    node_thresholds[is_split] = thresholds[split_indices]
    return links, node_thresholds


def _walk_trees(
    children: np.ndarray, roots: np.ndarray, leaf_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each tree's depth, and each leaf's tree index, which is -1 for a shared leaf."""
    depths, leaf_trees = np.zeros(len(roots), np.int32), np.zeros(leaf_count, np.int64)
    nodes, tree_indices, visited_leaves = roots, np.arange(len(roots)), []
    for depth in range(min(len(children), _MAX_TREE_DEPTH) + 1):
        depths[tree_indices] = depth
        visited_leaves.append((~nodes[nodes < 0], tree_indices[nodes < 0]))
        inner = np.unique(nodes[nodes >= 0] * len(roots) + tree_indices[nodes >= 0])
        if not len(inner):
            leaves, tree_indices = map(np.concatenate, zip(*visited_leaves, strict=True))
            leaf_trees[leaves] = tree_indices
            leaf_trees[leaves[leaf_trees[leaves] != tree_indices]] = -1
            return depths, leaf_trees
        nodes = children[inner // len(roots)].ravel()
        tree_indices = np.repeat(inner % len(roots), 2)
    raise ValueError(f"a tree has a cycle, or its depth exceeds {_MAX_TREE_DEPTH}")


@op("AggregateTrees", domain=INTERNAL)
def aggregate_trees(
    x: jax.Array,
    *arrays: jax.Array,
    max_depth: int,
    target_count: int,
    aggregate: str,
    config: KernelConfig,
) -> jax.Array:
    forest, reduction = Forest(*arrays), AGGREGATES[aggregate]
    y = evaluate_forest(
        config, x, forest, max_depth=max_depth, targets=target_count, reduction=reduction
    )
    if aggregate == "AVERAGE":
        return true_divide(y, len(forest.depths))
    return jnp.where(y == REDUCTIONS[reduction][0], 0, y)
