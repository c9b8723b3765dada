"""The tree ensemble operators, which convert their attributes to the structures in `forests`."""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np
import numpy.typing as npt

from jaxort.ops.common import GraphBuilder, HostArray, Value, select_option
from jaxort.ops.ml import forests, scores
from jaxort.ops.registry import ML, op

_LEAF = -1
_MODES = {"LEAF": _LEAF} | {
    f"BRANCH_{name}": getattr(forests, name) for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
}


def _to_int64(x: npt.ArrayLike) -> np.ndarray:
    return np.array(x, np.int64)


@op("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Value,
    *,
    aggregate_function: int = 1,
    leaf_targetids: Sequence[int],
    leaf_weights: HostArray,
    membership_values: npt.ArrayLike = (),
    n_targets: int,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_hitrates: HostArray | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_modes: HostArray,
    nodes_splits: HostArray,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    post_transform: int = 0,
    tree_roots: Sequence[int],
    builder: GraphBuilder,
) -> Value:
    splits = forests.Splits(
        _to_int64(nodes_featureids),
        _to_int64(nodes_modes),
        nodes_splits.astype(np.float64),
        np.array(nodes_missing_value_tracks_true or [0] * len(nodes_modes), bool),
        np.where(nodes_trueleafs, ~_to_int64(nodes_truenodeids), nodes_truenodeids),
        np.where(nodes_falseleafs, ~_to_int64(nodes_falsenodeids), nodes_falsenodeids),
    ).expand_membership_tests(np.array(membership_values, np.float64))
    leaf_count = len(leaf_weights)
    weights = forests.LeafWeights(
        np.arange(leaf_count), _to_int64(leaf_targetids), leaf_weights, leaf_count, n_targets
    )
    aggregate = select_option(
        "aggregate_function", aggregate_function, dict(enumerate(forests.AGGREGATES))
    )
    y = forests.emit_prediction(builder, x, splits, _to_int64(tree_roots), weights, aggregate)
    transform_name = select_option(
        "post_transform", post_transform, dict(enumerate(scores.TRANSFORMS))
    )
    return builder.CastLike(builder.TransformScores(y, name=transform_name), x)


class NodeAttributes(TypedDict, total=False):
    """The older operators' node attributes. Nodes include leaves, and have a tree and node ID."""

    base_values: Sequence[float]
    base_values_as_tensor: HostArray
    nodes_falsenodeids: Sequence[int]
    nodes_featureids: Sequence[int]
    nodes_hitrates: Sequence[float]
    nodes_hitrates_as_tensor: HostArray
    nodes_missing_value_tracks_true: Sequence[int]
    nodes_modes: Sequence[str]
    nodes_nodeids: Sequence[int]
    nodes_treeids: Sequence[int]
    nodes_truenodeids: Sequence[int]
    nodes_values: Sequence[float]
    nodes_values_as_tensor: HostArray


def _emit_legacy_ensemble(
    builder: GraphBuilder,
    x: Value,
    nodes: NodeAttributes,
    weight_attributes: Sequence[npt.ArrayLike],
    target_count: int,
    aggregate: str = "SUM",
) -> Value:
    """`weight_attributes` are the tree IDs, node IDs, target indices and values of the weights."""
    tree_ids, node_ids = _to_int64(nodes["nodes_treeids"]), _to_int64(nodes["nodes_nodeids"])
    modes = _to_int64(list(map(_MODES.__getitem__, nodes["nodes_modes"])))
    node_keys, is_split = (tree_ids << 32) + node_ids, modes != _LEAF
    order = np.argsort(node_keys, kind="stable")
    renumbered = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))

    def find_nodes(tree_ids: npt.ArrayLike, node_ids: npt.ArrayLike) -> np.ndarray:
        query_keys = (_to_int64(tree_ids) << 32) + _to_int64(node_ids)
        positions = order.take(np.searchsorted(node_keys, query_keys, sorter=order), mode="clip")
        if (node_keys[positions] != query_keys).any():
            raise ValueError("an attribute refers to an undefined tree node")
        return renumbered[positions]

    branches = nodes["nodes_truenodeids"], nodes["nodes_falsenodeids"]
    splits = forests.Splits(
        _to_int64(nodes["nodes_featureids"])[is_split],
        modes[is_split],
        np.array(nodes.get("nodes_values") or nodes["nodes_values_as_tensor"], np.float64)[
            is_split
        ],
        np.array(nodes.get("nodes_missing_value_tracks_true") or np.zeros_like(modes), bool)[
            is_split
        ],
        *(find_nodes(tree_ids[is_split], _to_int64(each)[is_split]) for each in branches),
    )
    roots = renumbered[np.sort(np.unique(tree_ids, return_index=True)[1])]
    weight_nodes = find_nodes(*weight_attributes[:2])
    is_leaf = weight_nodes < 0  # Old converters also assign weights to inner nodes.
    leaf_entries = (
        ~weight_nodes[is_leaf],
        _to_int64(weight_attributes[2])[is_leaf],
        np.array(weight_attributes[3])[is_leaf],
    )
    y = forests.emit_prediction(
        builder,
        x,
        splits,
        roots,
        forests.LeafWeights(*leaf_entries, (~is_split).sum(), target_count),
        aggregate,
    )
    base_values = np.array(nodes.get("base_values") or nodes.get("base_values_as_tensor", ()))
    return (
        builder.Add(y, builder.emit_constant_like(base_values[-target_count:], y))
        if len(base_values)
        else y
    )


@op("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    x: Value,
    *,
    aggregate_function: str = "SUM",
    n_targets: int,
    post_transform: str = "NONE",
    target_ids: Sequence[int],
    target_nodeids: Sequence[int],
    target_treeids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: HostArray | Sequence[float] = (),
    builder: GraphBuilder,
    **nodes: Unpack[NodeAttributes],
) -> Value:
    weight_attributes = (
        target_treeids,
        target_nodeids,
        target_ids,
        target_weights or target_weights_as_tensor,
    )
    y = _emit_legacy_ensemble(builder, x, nodes, weight_attributes, n_targets, aggregate_function)
    return builder.TransformScores(builder.emit_cast(y, np.float32), name=post_transform)


@op("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(
    x: Value,
    *,
    class_ids: Sequence[int],
    class_nodeids: Sequence[int],
    class_treeids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: HostArray | Sequence[float] = (),
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    builder: GraphBuilder,
    **nodes: Unpack[NodeAttributes],
) -> tuple[Value, Value]:
    """A binary classifier often scores only the second class, with a probability or a margin."""
    class_count = len(classlabels_int64s or classlabels_strings)
    weights = class_weights or class_weights_as_tensor
    has_one_score = class_count == 2 and len(set(class_ids)) == 1
    weight_attributes = (
        class_treeids,
        class_nodeids,
        np.multiply(class_ids, not has_one_score),
        weights,
    )
    y = _emit_legacy_ensemble(builder, x, nodes, weight_attributes, class_count - has_one_score)
    if has_one_score:
        is_probability = min(weights) >= 0 and post_transform in ("NONE", "PROBIT")
        y = scores.emit_binary_scores(builder, y, total=is_probability)
    label = scores.emit_labels(
        builder, scores.emit_argmax(builder, y), classlabels_int64s, classlabels_strings
    )
    return label, builder.TransformScores(builder.emit_cast(y, np.float32), name=post_transform)
