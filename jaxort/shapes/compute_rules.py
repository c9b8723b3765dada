"""Padding rules for computation and control flow, which either mask the padding or ignore it."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import ArrayLike

from jaxort import jax_internals
from jaxort.shapes import padding
from jaxort.shapes.dynamic_padder import (
    DynamicPadder,
    Results,
    register_padding_rule,
    require_static,
)

# These primitives never combine padding with data, so they run unchanged.
_PADDING_AGNOSTIC_PRIMITIVES = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    complex conj convert_element_type copy cos cosh div eq erf erf_inv erfc exp exp2 expm1 floor ge
    gt imag integer_pow is_finite le log log1p logistic lt max min mul ne neg nextafter not
    optimization_barrier or pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square squeeze stack
    stop_gradient sub tan tanh threefry2x32 transpose unstack xor
"""
register_padding_rule(*_PADDING_AGNOSTIC_PRIMITIVES.split())(DynamicPadder.bind_primitive)


def _get_reduction_identity(operation: str, dtype: np.dtype) -> ArrayLike:
    """Returns the identity element of the reduction `operation` for `dtype`."""
    if operation in ("max", "min"):
        if dtype == np.bool_:
            return operation == "min"
        if jnp.issubdtype(dtype, jnp.integer):
            return jnp.iinfo(dtype).min if operation == "max" else jnp.iinfo(dtype).max
        return -np.inf if operation == "max" else np.inf
    return ~np.zeros((), dtype) if operation == "and" else int(operation == "prod")


@register_padding_rule(
    "reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"
)
@register_padding_rule("argmax", "argmin")
def _pad_reduction(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    identity = _get_reduction_identity(
        eqn.primitive.name.removeprefix("reduce_").removeprefix("arg"), x.dtype
    )
    return padder.bind_primitive(
        eqn, padder.mask_padding(x, eqn.invars[0], eqn.params["axes"], identity)
    )


@register_padding_rule("cumsum", "cumprod", "cummax", "cummin")
def _pad_cumulative(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    identity = _get_reduction_identity(eqn.primitive.name.removeprefix("cum"), x.dtype)
    return padder.bind_primitive(
        eqn, padder.mask_padding(x, eqn.invars[0], [eqn.params["axis"]], identity)
    )


@register_padding_rule("cumlogsumexp")
def _pad_cumlogsumexp(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    return padder.bind_primitive(
        eqn, padder.mask_padding(x, eqn.invars[0], [eqn.params["axis"]], -np.inf)
    )


@register_padding_rule("top_k")
def _pad_top_k(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    """Ties go to the lower index, so masked padding is never selected before data."""
    axis = eqn.params["axis"]
    k, min_value = padder.get_padded_size(eqn.params["k"]), _get_reduction_identity("max", x.dtype)
    x = padding.pad_axis_to_size(x, axis, max(k, x.shape[axis]))
    dynamic_sizes = [None] * axis + [
        padder.compute_int32_size(padder.get_shape(eqn.invars[0])[axis])
    ]
    return padder.bind_primitive(eqn, padding.mask_padding(x, dynamic_sizes, min_value), k=k)


@register_padding_rule("dot_general")
def _pad_dot_general(padder: DynamicPadder, eqn: JaxprEqn, *operands: Array) -> Array:
    contracted, _ = eqn.params["dimension_numbers"]
    return padder.bind_primitive(
        eqn, *map(padder.mask_padding, operands, eqn.invars, contracted, (0, 0))
    )


@register_padding_rule("conv_general_dilated")
def _pad_convolution(padder: DynamicPadder, eqn: JaxprEqn, x: Array, w: Array) -> Array:
    require_static("window", padder.get_shape(eqn.invars[1]))
    require_static("padding", eqn.params["padding"])
    spatial = eqn.params["dimension_numbers"].lhs_spec[2:]
    return padder.bind_primitive(eqn, padder.mask_padding(x, eqn.invars[0], spatial, 0), w)


@register_padding_rule(
    "reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"
)
def _pad_reduce_window(
    padder: DynamicPadder, eqn: JaxprEqn, x: Array, *init_values: Array
) -> Results:
    require_static("window", window := eqn.params["window_dimensions"])
    require_static("padding", eqn.params["padding"])
    (identity,) = init_values or [
        _get_reduction_identity(eqn.primitive.name.removeprefix("reduce_window_"), x.dtype)
    ]
    axes = [i for i, pads in enumerate(eqn.params["padding"]) if window[i] > 1 or any(pads)]
    return padder.bind_primitive(
        eqn, padder.mask_padding(x, eqn.invars[0], axes, identity), *init_values
    )


@register_padding_rule("fft")
def _pad_fft(padder: DynamicPadder, eqn: JaxprEqn, x: Array) -> Array:
    require_static("length", eqn.params["fft_lengths"])
    return padder.bind_primitive(eqn, x)


@register_padding_rule("cond")
def _pad_cond(padder: DynamicPadder, eqn: JaxprEqn, index: Array, *operands: Array) -> list[Array]:
    branches = [
        functools.partial(padder.create_nested_padder().run, branch)
        for branch in eqn.params["branches"]
    ]
    return lax.switch(index, branches, *operands)


@register_padding_rule("while")
def _pad_while(padder: DynamicPadder, eqn: JaxprEqn, *operands: Array) -> list[Array]:
    cond_const_count, body_const_count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    cond_consts, body_consts = (
        operands[:cond_const_count],
        operands[cond_const_count : cond_const_count + body_const_count],
    )
    return lax.while_loop(
        lambda carry: padder.create_nested_padder().run(
            eqn.params["cond_jaxpr"], *cond_consts, *carry
        )[0],
        lambda carry: padder.create_nested_padder().run(
            eqn.params["body_jaxpr"], *body_consts, *carry
        ),
        list(operands[cond_const_count + body_const_count :]),
    )


@register_padding_rule("scan")
def _pad_scan(padder: DynamicPadder, eqn: JaxprEqn, *operands: Array) -> list[Array]:
    """Runs only as many iterations as the actual length."""
    body = eqn.params["jaxpr"]
    const_count, carry_count = jax_internals.count_scan_operands(eqn)
    outputs = list(map(padder.get_type, eqn.outvars))
    consts, initial_carry, xs = (
        operands[:const_count],
        operands[const_count:][:carry_count],
        operands[const_count + carry_count :],
    )
    length = padder.compute_int32_size(padder.canonicalize_size(eqn.params["length"]))

    def run_iteration(iteration: Array, state: list[Array]) -> list[Array]:
        i = length - 1 - iteration if eqn.params["reverse"] else iteration
        slices = [lax.dynamic_index_in_dim(x, i, keepdims=False) for x in xs]
        results = padder.create_nested_padder().run(body, *consts, *state[:carry_count], *slices)
        pairs = zip(state[carry_count:], results[carry_count:], strict=True)
        return results[:carry_count] + [lax.dynamic_update_index_in_dim(*p, i, 0) for p in pairs]

    ys = [jnp.zeros(padder.get_padded_shape(y.shape), y.dtype) for y in outputs[carry_count:]]
    if padder.get_padded_size(eqn.params["length"]) == 0:
        return [*initial_carry, *ys]
    return lax.fori_loop(np.int32(0), length, run_iteration, [*initial_carry, *ys])
