"""Input conversion, score transforms and label selection, shared by the predictors."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import softmax
from jax.scipy.special import ndtri

from jaxort.ops.common import Array, GraphBuilder, Value, select_option
from jaxort.ops.registry import INTERNAL, op


@op("FlattenToRows", domain=INTERNAL, numpy=True)
def flatten_to_rows(x: Array) -> Array:
    """Flattens `x` to [rows, features]. A vector becomes one row."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:])) if x.ndim > 1 else x.reshape(1, x.size)


def get_compute_dtype(builder: GraphBuilder, x: Value) -> np.dtype:
    return np.dtype(np.float64 if builder.get_dtype(x) == np.float64 else np.float32)


def _compute_nonzero_softmax(x: jax.Array) -> jax.Array:
    is_zero = abs(x) <= 1e-7
    return jnp.where(is_zero, 0, softmax(jnp.where(is_zero, -np.inf, x)))


# The values of post_transform, in the order of TreeEnsemble's enumeration.
TRANSFORMS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "NONE": lambda x: x,
    "SOFTMAX": softmax,
    "LOGISTIC": lax.logistic,
    "SOFTMAX_ZERO": _compute_nonzero_softmax,
    "PROBIT": ndtri,
}


@op("TransformScores", domain=INTERNAL)
def transform_scores(x: jax.Array, *, name: str) -> jax.Array:
    """Applies the post_transform `name`. A softmax leaves a single score unchanged."""
    is_single_softmax = x.shape[1] == 1 and name.startswith("SOFTMAX")
    return x if is_single_softmax else select_option("post_transform", name, TRANSFORMS)(x)


def emit_labels(
    builder: GraphBuilder,
    class_indices: Value,
    int_labels: Sequence[int],
    string_labels: Sequence[str],
) -> Value:
    if bool(int_labels) == bool(string_labels):
        raise ValueError("exactly one of the classlabels_* attributes must be set")
    return builder.Gather(np.array(string_labels or int_labels), class_indices)


def emit_argmax(builder: GraphBuilder, scores: Value) -> Value:
    return builder.ArgMax(scores, axis=1, keepdims=0)


def emit_binary_scores(builder: GraphBuilder, second_score: Value, total: float = 0) -> Value:
    """Emits the scores of both classes, which sum to `total`, from that of the second."""
    return builder.Concat(
        builder.Sub(builder.emit_constant_like(total, second_score), second_score),
        second_score,
        axis=1,
    )
