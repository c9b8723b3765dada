"""Optimizer steps. Each takes n tensors, their n gradients, and n tensors per state variable."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxort.ops.common import select_option
from jaxort.ops.registry import op

_optimizer_op = functools.partial(op, domain="ai.onnx.preview.training")


def _update_parameters(
    update: Callable[..., tuple[jax.Array, ...]],
    tensors: Sequence[jax.Array],
    inputs_per_parameter: int,
) -> tuple[jax.Array, ...]:
    """Applies `update` to each parameter, and returns the results grouped by output."""
    count = len(tensors) // inputs_per_parameter
    if count * inputs_per_parameter != len(tensors):
        raise ValueError(
            f"expected {inputs_per_parameter} tensors per parameter, got {len(tensors)} in total"
        )
    results = (update(*tensors[i::count]) for i in range(count))
    return tuple(y.astype(tensors[0].dtype) for group in zip(*results, strict=True) for y in group)


@_optimizer_op("Adagrad")
def adagrad(
    rate: jax.Array,
    t: jax.Array,
    *tensors: jax.Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[jax.Array, ...]:
    def update_parameter(
        x: jax.Array, gradient: jax.Array, squared_gradients: jax.Array
    ) -> tuple[jax.Array, ...]:
        gradient = gradient + norm_coefficient * x
        squared_gradients = squared_gradients + gradient**2
        decayed_rate = rate / (1 + t.astype(rate.dtype) * decay_factor)
        delta = decayed_rate * gradient / (jnp.sqrt(squared_gradients) + epsilon)
        return x - delta, squared_gradients

    return _update_parameters(update_parameter, tensors, 3)


@_optimizer_op("Momentum")
def momentum(
    rate: jax.Array,
    t: jax.Array,
    *tensors: jax.Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[jax.Array, ...]:
    def update_parameter(
        x: jax.Array, gradient: jax.Array, velocity: jax.Array
    ) -> tuple[jax.Array, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + jnp.where(t > 0, beta * gradient, gradient)
        directions = {"standard": velocity, "nesterov": gradient + alpha * velocity}
        return x - rate * select_option("mode", mode, directions), velocity

    return _update_parameters(update_parameter, tensors, 3)


@_optimizer_op("Adam")
def adam(
    rate: jax.Array,
    t: jax.Array,
    *tensors: jax.Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[jax.Array, ...]:
    time = t.astype(rate.dtype)
    corrected_rate = jnp.where(t > 0, rate * jnp.sqrt(1 - beta**time) / (1 - alpha**time), rate)

    def update_parameter(
        x: jax.Array, gradient: jax.Array, first_moment: jax.Array, second_moment: jax.Array
    ) -> tuple[jax.Array, ...]:
        gradient = gradient + norm_coefficient * x
        first_moment = alpha * first_moment + (1 - alpha) * gradient
        second_moment = beta * second_moment + (1 - beta) * gradient**2
        updated = x - corrected_rate * first_moment / (jnp.sqrt(second_moment) + epsilon)
        return (1 - norm_coefficient_post) * updated, first_moment, second_moment

    return _update_parameters(update_parameter, tensors, 4)
