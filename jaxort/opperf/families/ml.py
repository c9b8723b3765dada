"""Cases for classical machine learning and text operators."""

from typing import Any

import numpy as np
from onnx import numpy_helper

from jaxort.opperf.cases import Case, TensorSpec, make_case, make_floats, make_integers
from jaxort.opperf.families import Cases, SizeSelector, register_family, with_microsoft_domain

_WORDS = [f"word{n}" for n in range(100)]


def _make_ml_case(name: str, *inputs: object, **attributes: object) -> Case:
    return make_case(f"ai.onnx.ml.{name}", *inputs, **attributes)


def _generate_floats(count: int) -> list[float]:
    return np.random.default_rng(count).standard_normal(count).tolist()


def _make_strings(*shape: int, words: int = 1) -> TensorSpec:
    phrases = [" ".join(np.roll(_WORDS, n)[:words]) for n in range(len(_WORDS))]
    return TensorSpec(shape, np.dtype(object), lambda rng, shape: rng.choice(phrases, shape))


@register_family
def features(select_size: SizeSelector) -> Cases:
    rows, columns = select_size((16, 16), (10000, 100))
    x, ids, keys = (
        make_floats(rows, columns),
        make_integers(rows, within=(0, 100)),
        list(range(100)),
    )
    yield _make_ml_case("ArrayFeatureExtractor", x, np.arange(0, columns, 2))
    yield _make_ml_case("Binarizer", x)
    yield _make_ml_case("FeatureVectorizer", x, x, inputdimensions=[columns] * 2)
    yield _make_ml_case(
        "Imputer", x, imputed_value_floats=_generate_floats(columns), replaced_value_float=np.nan
    )
    yield _make_ml_case("Normalizer", x, norm="L2")
    yield _make_ml_case(
        "Scaler", x, offset=_generate_floats(columns), scale=_generate_floats(columns)
    )
    yield _make_ml_case("OneHotEncoder", ids, cats_int64s=keys)
    yield _make_ml_case(
        "LabelEncoder", ids, keys_int64s=keys, values_floats=_generate_floats(100)
    ).with_fields(opset=2)
    yield _make_ml_case(
        "CategoryMapper", _make_strings(rows), cats_strings=_WORDS, cats_int64s=keys
    )


@register_family
def linear_model(select_size: SizeSelector) -> Cases:
    rows, columns, vector_count = select_size((16, 16, 8), (10000, 100, 128))
    x, small_batch = make_floats(rows, columns), make_floats(rows // 8, columns)
    attributes: dict[str, Any] = {
        "coefficients": _generate_floats(10 * columns),
        "intercepts": _generate_floats(10),
    }
    yield _make_ml_case("LinearRegressor", x, targets=10, **attributes)
    yield _make_ml_case(
        "LinearClassifier", x, classlabels_ints=range(10), **attributes
    ).with_fields(outputs=2)
    attributes = {"kernel_type": "RBF", "kernel_params": [1 / columns, 0.0, 3.0], "rho": [0.1]}
    attributes |= {
        "support_vectors": _generate_floats(vector_count * columns),
        "coefficients": _generate_floats(vector_count),
    }
    yield _make_ml_case("SVMRegressor", small_batch, n_supports=vector_count, **attributes)
    attributes |= {"classlabels_ints": [0, 1], "vectors_per_class": [vector_count // 2] * 2}
    yield _make_ml_case("SVMClassifier", small_batch, **attributes).with_fields(outputs=2)


@register_family
def trees(select_size: SizeSelector) -> Cases:
    """The trees are complete binary trees, in which node n has the children 2n + 1 and 2n + 2."""
    rows, columns, tree_count, depth = select_size((16, 16, 4, 3), (2000, 100, 100, 6))
    x, branch_count = make_floats(rows, columns), 2**depth - 1
    tree, node = np.indices((tree_count, 2 * branch_count + 1)).reshape(2, -1)
    is_branch, children = node < branch_count, {"true": 2 * node + 1, "false": 2 * node + 2}
    feature = np.random.default_rng(0).integers(columns, size=node.size)
    value = np.array(_generate_floats(node.size), np.float32)

    nodes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": feature,
        "nodes_values": value,
        "nodes_modes": np.where(is_branch, "BRANCH_LEQ", "LEAF"),
        **{f"nodes_{side}nodeids": child * is_branch for side, child in children.items()},
    }

    def make_leaf_attributes(kind: str, targets: int) -> dict[str, np.ndarray]:
        columns = {"treeids": tree, "nodeids": node, "ids": node % targets, "weights": value}
        return {f"{kind}_{name}": column[~is_branch] for name, column in columns.items()}

    yield _make_ml_case(
        "TreeEnsembleRegressor", x, n_targets=1, **nodes, **make_leaf_attributes("target", 1)
    )
    classes = {"classlabels_int64s": range(3), **make_leaf_attributes("class", 3)}
    yield _make_ml_case("TreeEnsembleClassifier", x, **nodes, **classes).with_fields(outputs=2)

    attributes: dict[str, Any] = {  # This operator indexes branches and leaves separately.
        "tree_roots": range(0, tree_count * branch_count, branch_count),
        "nodes_featureids": feature[is_branch],
        "nodes_splits": numpy_helper.from_array(value[is_branch]),
        "nodes_modes": numpy_helper.from_array(np.zeros(tree_count * branch_count, np.uint8)),
        "leaf_targetids": [0] * tree_count * (branch_count + 1),
        "leaf_weights": numpy_helper.from_array(value[~is_branch]),
    }
    for side, child in children.items():
        child_index = np.where(
            child < branch_count,
            tree * branch_count + child,
            tree * (branch_count + 1) + child - branch_count,
        )
        attributes[f"nodes_{side}nodeids"] = child_index[is_branch]
        attributes[f"nodes_{side}leafs"] = (child >= branch_count)[is_branch].astype(int)
    yield _make_ml_case("TreeEnsemble", x, n_targets=1, **attributes).with_fields(opset=5)


@register_family
def text(select_size: SizeSelector) -> Cases:
    count = select_size(16, 10000)
    words, phrases = _make_strings(count), _make_strings(count, words=4)
    yield make_case("StringConcat", words, words)
    yield make_case("StringNormalizer", words, case_change_action="UPPER", locale="C")
    yield make_case("StringSplit", phrases).with_fields(outputs=2)
    yield make_case("RegexFullMatch", phrases, pattern="word1.*")
    tokenizer_attributes = {"mark": 0, "mincharnum": 1, "pad_value": "", "separators": [" "]}
    yield make_case(with_microsoft_domain("Tokenizer"), phrases, **tokenizer_attributes)
    ngram_attributes = {
        "min_gram_length": 1,
        "max_gram_length": 1,
        "max_skip_count": 0,
        "ngram_counts": [0],
    }
    pool = {"pool_int64s": range(100), "ngram_indexes": range(100)}
    yield make_case(
        "TfIdfVectorizer",
        make_integers(count, 16, within=(0, 200)),
        mode="TF",
        **ngram_attributes,
        **pool,
    )
