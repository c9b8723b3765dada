"""Linear models and support vector machines."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.distances import squared_distances
from jaxort.ops.common import GraphBuilder, Value, select_option
from jaxort.ops.ml import scores
from jaxort.ops.registry import INTERNAL, MICROSOFT, ML, op


def _to_float32(numbers: npt.ArrayLike) -> np.ndarray:
    return np.array(numbers, np.float32)


def _emit_affine(
    builder: GraphBuilder,
    x: Value,
    coefficients: npt.ArrayLike,
    offsets: Sequence[float] | np.ndarray,
) -> Value:
    """Emits `x @ coefficients.T + offsets`, with one row of coefficients for each offset."""
    matrix = _to_float32(coefficients).reshape(len(offsets), -1)
    return builder.Gemm(
        builder.FlattenToRows(builder.emit_cast(x, np.float32)),
        matrix,
        _to_float32(offsets),
        transB=1,
    )


@op("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
    builder: GraphBuilder,
) -> Value:
    y = _emit_affine(builder, x, coefficients, intercepts or np.zeros(targets))
    return builder.TransformScores(y, name=post_transform)


@op("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
    builder: GraphBuilder,
) -> tuple[Value, Value]:
    class_count = len(classlabels_ints or classlabels_strings)
    y = _emit_affine(builder, x, coefficients, intercepts or np.zeros(class_count))
    if (len(intercepts), class_count) == (1, 2):
        y = scores.emit_binary_scores(builder, y)
    label = scores.emit_labels(
        builder, scores.emit_argmax(builder, y), classlabels_ints, classlabels_strings
    )
    return label, builder.TransformScores(y, name=post_transform)


@op("CDist", domain=MICROSOFT)
def cdist(
    a: jax.Array, b: jax.Array, *, metric: str = "sqeuclidean", config: KernelConfig
) -> jax.Array:
    if not a.ndim == b.ndim == 2 or a.shape[1] != b.shape[1]:
        raise ValueError("the inputs must be matrices with the same number of columns")
    takes_root = select_option("metric", metric, {"sqeuclidean": False, "euclidean": True})
    squares = squared_distances(config, a, b)
    return jnp.sqrt(squares) if takes_root else squares


def _emit_svm_kernel(
    builder: GraphBuilder,
    x: Value,
    support_vectors: Sequence[float],
    vector_count: int,
    kernel_type: str,
    kernel_params: Sequence[float],
) -> Value:
    """Emits the SVM kernel function of each row of `x` and each support vector."""
    gamma, offset, degree = _to_float32(kernel_params or (0, 0, 0))
    if kernel_type == "RBF":
        rows = builder.FlattenToRows(builder.emit_cast(x, np.float32))
        return builder.Exp(
            builder.Mul(
                builder.CDist(rows, _to_float32(support_vectors).reshape(vector_count, -1)), -gamma
            )
        )
    dot_products = _emit_affine(builder, x, support_vectors, np.zeros(vector_count))
    if not select_option(
        "kernel_type", kernel_type, {"LINEAR": False, "POLY": True, "SIGMOID": True}
    ):
        return dot_products
    scaled = builder.Add(builder.Mul(dot_products, gamma), offset)
    return builder.Pow(scaled, degree) if kernel_type == "POLY" else builder.Tanh(scaled)


@op("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: bool = False,
    post_transform: str = "NONE",
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    builder: GraphBuilder,
) -> Value:
    if n_supports:
        x = _emit_svm_kernel(builder, x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _emit_affine(builder, x, coefficients, rho[:1])
    if one_class:
        y = builder.Where(builder.Greater(y, np.float32(0)), np.float32(1), np.float32(-1))
    return builder.TransformScores(y, name=post_transform)


@op("SVMClassifier", domain=ML)
def svm_classifier(
    x: Value,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    builder: GraphBuilder,
) -> tuple[Value, Value]:
    """With support vectors, each class pair has a score, and the pairs vote for the label."""
    class_count, vector_count = len(classlabels_ints or classlabels_strings), sum(vectors_per_class)
    if not vector_count:
        votes = y = _emit_affine(builder, x, coefficients, [rho[0]] * class_count)
    else:
        first, second = np.triu_indices(class_count, 1)
        vector_classes = np.repeat(range(class_count), vectors_per_class)
        table = np.reshape(coefficients, (class_count - 1, vector_count))
        in_first, in_second = vector_classes == first[:, None], vector_classes == second[:, None]
        matrix = table[second - 1] * in_first + table[first] * in_second
        x = _emit_svm_kernel(builder, x, support_vectors, vector_count, kernel_type, kernel_params)
        y = _emit_affine(builder, x, matrix, rho)
        votes = builder.CountPairwiseVotes(y, class_count=class_count)
        if prob_a:
            logits = builder.Add(builder.Mul(y, -_to_float32(prob_a)), -_to_float32(prob_b))
            y = builder.CoupleProbabilities(builder.Sigmoid(logits), class_count=class_count)
        elif class_count == 2:
            y = scores.emit_binary_scores(builder, y)
    label = scores.emit_labels(
        builder, scores.emit_argmax(builder, votes), classlabels_ints, classlabels_strings
    )
    return label, builder.TransformScores(y, name=post_transform)


def _to_pairwise_matrix(first_probabilities: jax.Array, class_count: int) -> jax.Array:
    """Expands the probability of each pair's first class to [row, class, other class]."""
    pair_indices = np.zeros((class_count, class_count), np.int32)
    pair_indices[np.triu_indices(class_count, 1)] = range(first_probabilities.shape[1])
    probabilities = first_probabilities[:, pair_indices + pair_indices.T]
    triangle_sign = np.sign(np.subtract.outer(*[range(class_count)] * 2))[None]
    return jnp.where(
        triangle_sign < 0, probabilities, jnp.where(triangle_sign > 0, 1 - probabilities, 0)
    )


@op("CountPairwiseVotes", domain=INTERNAL)
def count_pairwise_votes(margins: jax.Array, *, class_count: int) -> jax.Array:
    return _to_pairwise_matrix((margins > 0).astype(margins.dtype), class_count).sum(2)


@op("CoupleProbabilities", domain=INTERNAL)
def couple_probabilities(first_probabilities: jax.Array, *, class_count: int) -> jax.Array:
    """Wu, Lin and Weng's second method, with LIBSVM's stopping rule to reproduce its results."""
    r = _to_pairwise_matrix(first_probabilities.clip(1e-7, 1 - 1e-7), class_count)
    q = jnp.where(np.eye(class_count, dtype=bool)[None], jnp.square(r).sum(1)[:, None], -r * r.mT)

    def compute_residuals(p: jax.Array) -> jax.Array:
        qp = (q * p[:, None]).sum(2)
        return qp - (p * qp).sum(1, keepdims=True)

    def is_unconverged(p: jax.Array) -> jax.Array:
        return (abs(compute_residuals(p)) >= 0.005 / class_count).any(1, keepdims=True)

    def update_class(i: jax.Array, p: jax.Array) -> jax.Array:
        is_selected = jnp.arange(class_count)[None] == i
        p -= jnp.where(is_selected, compute_residuals(p) / jnp.square(r).sum(1), 0)
        return p / p.sum(1, keepdims=True)

    def run_iteration(state: tuple[int, jax.Array]) -> tuple[int, jax.Array]:
        iteration, p = state
        return iteration + 1, jnp.where(
            is_unconverged(p), lax.fori_loop(0, class_count, update_class, p), p
        )

    initial_state = 0, jnp.full(r.shape[:2], 1 / class_count, r.dtype)
    return lax.while_loop(
        lambda s: (s[0] < 100) & is_unconverged(s[1]).any(), run_iteration, initial_state
    )[1]
