"""Classification losses."""

import jax
import jax.numpy as jnp

from jaxort.kernels.backends import KernelConfig
from jaxort.ops.common import select_option, widen_to_float32
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.ops.standard.indexing import gather, gather_elements
from jaxort.ops.standard.normalization import log_softmax


@op("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    x: jax.Array,
    target: jax.Array,
    weight: jax.Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    context: LoweringContext,
) -> jax.Array:
    is_counted = jnp.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    classes = jnp.where(is_counted, target, 0)
    target_log_probs = widen_to_float32(
        gather_elements(x, classes[:, None], axis=1, context=context)
    )[:, 0]
    weights = jnp.where(
        is_counted,
        1 if weight is None else widen_to_float32(gather(weight, classes, context=context)),
        0,
    )
    weights = weights.astype(target_log_probs.dtype)
    losses = jnp.where(is_counted, -target_log_probs * weights, 0)
    reductions = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}
    return select_option("reduction", reduction, reductions).astype(x.dtype)


@op("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    scores: jax.Array,
    labels: jax.Array,
    weight: jax.Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    config: KernelConfig,
    context: LoweringContext,
) -> tuple[jax.Array, jax.Array]:
    log_probs = log_softmax(widen_to_float32(scores), axis=1, config=config)
    loss = negative_log_likelihood_loss(
        log_probs, labels, weight, ignore_index=ignore_index, reduction=reduction, context=context
    )
    return loss.astype(scores.dtype), log_probs.astype(scores.dtype)
