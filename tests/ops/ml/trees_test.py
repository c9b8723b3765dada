import numpy as np
import onnx
from absl.testing import parameterized

import jaxort
from tests import models

VALUES = np.float32([-np.inf, -1, -0.0, 0, 0.5, 1, np.inf, np.nan])
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]


def make_tree_model(op_type, x, outputs=1, version=3, **attributes):
    model, _ = models.make_node_model(
        op_type, [x], domain="ai.onnx.ml", outputs=outputs, **attributes
    )
    model.opset_import[1].version = version
    return models.clear_input_sizes(model)


def make_stump_attributes(**overrides):
    return {
        "n_targets": 1,
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [1.0, 0.0],
    } | overrides


def sample_ensemble(rng, tree_count, dtype):
    """Returns TreeEnsemble attributes. A child is a leaf or a later node, and may be shared."""
    node_count, leaf_count = 6 * tree_count, 9
    modes = rng.integers(0, 7, node_count).astype(np.uint8)
    sets = [[*rng.choice(VALUES[1:6], rng.integers(1, 4)), np.nan] for _ in range(sum(modes == 6))]
    attributes = {}
    for side in ("true", "false"):
        child_indices = np.arange(node_count) + rng.integers(1, 4, node_count)
        is_leaf = child_indices // 6 != np.arange(node_count) // 6
        attributes[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(
            is_leaf, rng.integers(0, leaf_count, node_count), child_indices
        ).tolist()
    tensors = {
        "nodes_modes": modes,
        "nodes_splits": rng.choice(VALUES[:7], node_count).astype(dtype),
        "leaf_weights": rng.standard_normal(leaf_count).astype(dtype),
        "membership_values": np.concatenate([[], *sets]).astype(dtype),
    }
    return (
        attributes
        | {name: onnx.numpy_helper.from_array(x) for name, x in tensors.items()}
        | {
            "n_targets": 3,
            "tree_roots": list(range(0, node_count, 6)),
            "leaf_targetids": rng.integers(0, 3, leaf_count).tolist(),
            "nodes_featureids": rng.integers(0, 4, node_count).tolist(),
            "nodes_missing_value_tracks_true": rng.integers(0, 2, node_count).tolist(),
            "aggregate_function": int(rng.integers(0, 4)),
        }
    )


def evaluate_reference(attributes, x):
    """Yields each row's scores, evaluating one tree at a time as the specification describes."""
    a = {
        k: onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v
        for k, v in attributes.items()
    }
    members = np.split(a["membership_values"], np.flatnonzero(np.isnan(a["membership_values"])) + 1)
    sets = dict(zip(np.flatnonzero(a["nodes_modes"] == 6), members, strict=False))
    aggregate = [lambda w: sum(w) / len(a["tree_roots"]), sum, min, max][a["aggregate_function"]]
    for row in x:
        target_weights = [[] for _ in range(a["n_targets"])]
        for i in a["tree_roots"]:
            is_leaf = False
            while not is_leaf:
                v, t = row[a["nodes_featureids"][i]], a["nodes_splits"][i]
                is_true = [v <= t, v < t, v >= t, v > t, v == t, v != t, v in sets.get(i, ())][
                    a["nodes_modes"][i]
                ]
                side = (
                    "true"
                    if is_true or (np.isnan(v) and a["nodes_missing_value_tracks_true"][i])
                    else "false"
                )
                is_leaf, i = a[f"nodes_{side}leafs"][i], a[f"nodes_{side}nodeids"][i]
            target_weights[a["leaf_targetids"][i]].append(a["leaf_weights"][i])
        yield [aggregate(each or [0]) for each in target_weights]


class TreesTest(parameterized.TestCase):
    @parameterized.product(mode=MODES, nan_is_true=[0, 1])
    def test_comparison_modes_match_onnxruntime_at_boundary_values(self, mode, nan_is_true):
        x = VALUES[:, None]
        for threshold in (0.0, np.inf, -np.inf, np.nan):
            attributes = make_stump_attributes(
                nodes_modes=[f"BRANCH_{mode}", "LEAF", "LEAF"],
                nodes_values=[threshold, 0.0, 0.0],
                nodes_missing_value_tracks_true=[nan_is_true, 0, 0],
            )
            models.assert_agrees(
                make_tree_model("TreeEnsembleRegressor", x, **attributes), {"x0": x}
            )

    @parameterized.product(seed=[0, 1, 2, 3], kernels=["auto", "xla"])
    def test_random_ensemble_matches_reference(self, seed, kernels):
        rng, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed % 2]
        attributes = sample_ensemble(rng, [1, 5, 8, 19][seed], dtype)
        x = rng.choice(VALUES, (90, 4)).astype(dtype)
        session = jaxort.InferenceSession(
            make_tree_model("TreeEnsemble", x, version=5, **attributes), kernels=kernels
        )
        with models.use_poisoned_padding():
            for rows in (x, x[:1], x[:41]):
                (y,) = session.run(None, {"x0": rows})
                models.assert_close(y, np.array(list(evaluate_reference(attributes, rows)), dtype))

    def test_single_leaf_tree_returns_its_weight(self):
        attributes = {
            k: v[1:2] if isinstance(v, list) else v for k, v in make_stump_attributes().items()
        }
        attributes |= {"target_nodeids": [1], "target_weights": [7.0]}
        x = VALUES[:3, None]
        (y,) = jaxort.InferenceSession(
            make_tree_model("TreeEnsembleRegressor", x, **attributes)
        ).run(None, {"x0": x})
        self.assertEqual(y.tolist(), [[7.0]] * 3)

    @parameterized.parameters(
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "undefined tree node"),
        ({"nodes_featureids": [-1, 0, 0]}, "negative feature"),
        ({"target_ids": [0, 5]}, "out of range for 1 targets"),
        ({"nodes_values": [0.0]}, "malformed"),
    )
    def test_malformed_tree_is_rejected_at_load(self, overrides, message):
        with self.assertRaisesRegex(jaxort.errors.InvalidGraph, f"'node'.*{message}"):
            jaxort.InferenceSession(
                make_tree_model(
                    "TreeEnsembleRegressor", VALUES[:, None], **make_stump_attributes(**overrides)
                )
            )

    def test_out_of_range_feature_index_raises(self):
        x = VALUES[:, None]
        session = jaxort.InferenceSession(
            make_tree_model(
                "TreeEnsembleRegressor", x, **make_stump_attributes(nodes_featureids=[3, 0, 0])
            )
        )
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'node'.*index 3 is out"):
            session.run(None, {"x0": x})
