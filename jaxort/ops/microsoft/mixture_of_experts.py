"""MoE and QMoE: a router selects `k` feed-forward networks for each token, and sums their outputs.

An expert has the projections fc1 and fc2, and optionally fc3, which multiplies the activation.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.epilogue import IDENTITY
from jaxort.kernels.matmul_nbits import matmul_nbits
from jaxort.kernels.matmul_nbits.int8 import GROUP_SIZE
from jaxort.kernels.matmul_nbits.panels import PANEL_WIDTH
from jaxort.kernels.precision import multiply_with_precision
from jaxort.ops.common import (
    Array,
    GraphBuilder,
    OptionalArray,
    OptionalValue,
    Value,
    get_array_namespace,
    select_option,
    widen_to_float32,
)
from jaxort.ops.microsoft.block_quantized import pack_panels, supports_int8, unpack_codes
from jaxort.ops.microsoft.expert_dispatch import dispatch_tokens
from jaxort.ops.microsoft.fused import microsoft
from jaxort.ops.registry import INTERNAL, op
from jaxort.shapes import sizes

_ACTIVATIONS = {
    "gelu": jax.nn.gelu,
    "geglu": jax.nn.gelu,
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "silu": jax.nn.silu,
    "swiglu": None,  # It depends on attributes.
}
_ROW_BLOCK_SIZE = 32  # For the kernel, a row with one scale is split into blocks that share it.


class _Attributes(TypedDict, total=False):
    """The attributes that MoE and QMoE share. `_MixtureSpec` has their defaults."""

    activation_alpha: float
    activation_beta: float
    activation_type: str
    k: int
    normalize_routing_weights: int
    swiglu_fusion: int
    swiglu_limit: float
    swiglu_limit_after_activation: int
    use_sparse_mixer: int


@dataclasses.dataclass(frozen=True)
class _MixtureSpec:
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: str = "relu"
    k: int = 1
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0
    use_sparse_mixer: int = 0  # Ignored, as in onnxruntime's CPU provider.

    def compute_weight_shapes(
        self, hidden_size: int, inner_size: int, has_fc3: bool
    ) -> list[tuple[int, int]]:
        """Returns the output size and the input size of each projection."""
        select_option("activation_type", self.activation_type, _ACTIVATIONS)
        is_fused = self.activation_type in ("swiglu", "geglu") and not (
            has_fc3 and self.swiglu_fusion == 0
        )
        if is_fused and (has_fc3 or self.swiglu_fusion not in (1, 2)):
            raise ValueError(
                f"{self.activation_type} requires either a swiglu_fusion of 1 or 2, or fc3"
            )
        shapes = [(inner_size * (1 + is_fused), hidden_size), (hidden_size, inner_size)]
        return shapes + [(inner_size, hidden_size)] * has_fc3

    def apply_activation(self, gate: jax.Array, linear: jax.Array | None = None) -> jax.Array:
        """Combines the outputs of fc1 and fc3. Without fc3, `gate` may hold both."""
        if linear is None and self.activation_type in ("swiglu", "geglu"):
            is_interleaved = self.swiglu_fusion == 1
            halves = gate.reshape(len(gate), *((-1, 2) if is_interleaved else (2, -1)))
            gate, linear = jnp.unstack(halves, axis=2 if is_interleaved else 1)
        if function := _ACTIVATIONS[self.activation_type]:
            return function(gate) if linear is None else function(gate) * linear
        assert linear is not None
        limit = self.swiglu_limit
        gate = gate if self.swiglu_limit_after_activation else jnp.minimum(gate, limit)
        gate *= jax.nn.sigmoid(self.activation_alpha * gate)
        gate = jnp.minimum(gate, limit) if self.swiglu_limit_after_activation else gate
        return gate * (linear.clip(-limit, limit) + self.activation_beta)

    def route_tokens(
        self, logits: jax.Array, router_weights: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the indices and the weights of each token's experts, both [tokens, k].

        As in onnxruntime, a tie goes to the higher index, and a negative weight becomes 0.
        """
        expert_count = logits.shape[1]
        if not 0 < self.k <= expert_count:
            raise ValueError(f"k is {self.k}, but there are {expert_count} experts")
        logits = widen_to_float32(logits)
        indices = expert_count - 1 - lax.top_k(jnp.flip(logits, 1), self.k)[1]
        scores = jax.nn.softmax(logits) if router_weights is None else router_weights
        weights = widen_to_float32(jnp.take_along_axis(scores, indices, 1, mode="clip"))
        if self.normalize_routing_weights:
            total = weights.sum(1, keepdims=True)
            weights /= jnp.where(total == 0, np.inf, total)
        return indices, jnp.maximum(weights, 0)


class _Quantization(NamedTuple):
    """The keywords of the `matmul_nbits` kernel."""

    bits: int
    columns: int
    uses_int8: bool


class _Projection(NamedTuple):
    """A linear layer of every expert. The first axis of each array selects the expert."""

    weights: jax.Array
    bias: jax.Array | None = None
    scales: jax.Array | None = None
    zero_points: jax.Array | None = None
    quantization: _Quantization | None = None

    def project_rows(self, config: KernelConfig, expert: jax.Array, x: jax.Array) -> jax.Array:
        def select_expert(array: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(array, expert, 0, False, allow_negative_indices=False)

        w = select_expert(self.weights)
        if self.quantization is None:
            matmul = functools.partial(jnp.einsum, "rk,nk->rn")
            y = multiply_with_precision(matmul, x.astype(w.dtype), w, config.precision, x.dtype)
        else:
            assert self.scales is not None and self.zero_points is not None
            parameters = map(select_expert, (self.scales, self.zero_points))
            y = matmul_nbits(
                config, x, w, *parameters, None, IDENTITY, **self.quantization._asdict()
            )
        return y if self.bias is None else y + select_expert(self.bias)[None]


def _require_shape(name: str, actual: Sequence[object], expected: Sequence[int]) -> None:
    if tuple(actual) != tuple(expected):
        raise ValueError(f"{name} has shape {list(actual)}, but must have {list(expected)}")


def _mix_experts(
    config: KernelConfig,
    spec: _MixtureSpec,
    x: jax.Array,
    logits: jax.Array,
    router_weights: jax.Array | None,
    projections: Sequence[_Projection],
) -> jax.Array:
    fc1, fc2, *fc3 = projections
    token_count, expert_count = math.prod(x.shape[:-1]), len(fc1.weights)
    for name, scores in ("router_probs", logits), ("router_weights", router_weights):
        if scores is not None:
            _require_shape(name, scores.shape, (token_count, expert_count))
    if sizes.is_empty(x):
        return x

    def run_expert(expert: jax.Array, rows: jax.Array) -> jax.Array:
        inner = [each.project_rows(config, expert, rows) for each in (fc1, *fc3)]
        return fc2.project_rows(config, expert, spec.apply_activation(*inner))

    indices, weights = spec.route_tokens(logits, router_weights)
    tokens = widen_to_float32(x).reshape(token_count, x.shape[-1])
    y = dispatch_tokens(run_expert, tokens, indices, expert_count)
    return (y * weights[..., None]).sum(1).reshape(x.shape).astype(x.dtype)


@microsoft("MoE")
def mixture_of_experts(
    x: jax.Array,
    logits: jax.Array,
    fc1_weights: jax.Array,
    fc1_bias: OptionalArray,
    fc2_weights: jax.Array,
    fc2_bias: jax.Array | None = None,
    fc3_weights: jax.Array | None = None,
    fc3_bias: jax.Array | None = None,
    *,
    config: KernelConfig,
    **attributes: Unpack[_Attributes],
) -> jax.Array:
    spec, expert_count, hidden_size = _MixtureSpec(**attributes), len(fc1_weights), x.shape[-1]
    inner_size = math.prod(fc2_weights.shape[1:]) // hidden_size
    shapes = spec.compute_weight_shapes(hidden_size, inner_size, fc3_weights is not None)
    inputs = (fc1_weights, fc1_bias), (fc2_weights, fc2_bias), (fc3_weights, fc3_bias)
    projections = []
    for number, (w, bias), shape in zip(itertools.count(1), inputs, shapes):
        assert w is not None
        # Older models declare the last two sizes in reverse, with the elements in the same order.
        if w.shape != (expert_count, *shape[::-1]):
            _require_shape(f"fc{number}_experts_weights", w.shape, (expert_count, *shape))
        if bias is not None:
            _require_shape(f"fc{number}_experts_bias", bias.shape, (expert_count, shape[0]))
        projections.append(_Projection(w.reshape(expert_count, *shape), bias))
    return _mix_experts(config, spec, x, logits, None, projections)


def _get_static_shape(name: str, value: Value | None) -> tuple[int, ...]:
    if value is None:
        raise ValueError(f"the input {name} is missing")
    if value.shape is None or not value.shape.is_static():
        raise NotImplementedError(f"the shape of {name} must be static")
    return value.shape.numpy()


def _emit_packed_projection(
    builder: GraphBuilder,
    name: str,
    inputs: Sequence[Value | None],
    shape: tuple[int, int, int],
    block_size: int,
    quantization: _Quantization,
) -> list[object]:
    """Validates a projection of logical `shape`, and returns the arrays of its `_Projection`."""
    codes, bias, scales, zero_points = inputs
    (expert_count, columns, depth), bits = shape, quantization.bits
    scale_shape = (
        (expert_count, columns, math.ceil(depth / block_size)) if block_size else shape[:2]
    )
    for suffix, value, is_required, expected_shape in (
        ("experts_weights", codes, True, (expert_count, columns, math.ceil(depth * bits / 8))),
        ("experts_bias", bias, False, shape[:2]),
        ("scales", scales, True, scale_shape),
        (
            "zero_points",
            zero_points,
            False,
            (*scale_shape[:-1], math.ceil(scale_shape[-1] * bits / 8)),
        ),
    ):
        if is_required or value is not None:
            input_name = f"{name}_{suffix}"
            _require_shape(input_name, _get_static_shape(input_name, value), expected_shape)
    assert scales is not None
    parameter_shape = (*scale_shape, 1)[:3]
    block_size = block_size or _ROW_BLOCK_SIZE
    code_shape = expert_count, columns, math.ceil(depth / block_size), block_size * bits // 8
    return [
        builder.PackExperts(
            codes, shape=code_shape, group_size=GROUP_SIZE if quantization.uses_int8 else 1
        ),
        bias,
        builder.PackExperts(builder.emit_cast(scales, np.float32), shape=parameter_shape),
        np.full((expert_count, 1, 1, 1), 2 ** (bits - 1), np.float32)
        if zero_points is None
        else builder.PackExperts(zero_points, shape=parameter_shape, bits=bits),
    ]


@microsoft("QMoE")
def quantized_mixture_of_experts(
    x: Value,
    logits: Value,
    fc1_weights: Value,
    fc1_scales: OptionalValue,
    fc1_bias: OptionalValue,
    fc2_weights: Value,
    fc2_scales: Value | None = None,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    *float_scales: Value | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    builder: GraphBuilder,
    **attributes: Unpack[_Attributes],
) -> Value:
    overrides = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    bit_widths = [bits or expert_weight_bits for bits in overrides]
    if quant_type != "int" or any(float_scales) or set(bit_widths) - {2, 4, 8}:
        raise NotImplementedError("quant_type must be 'int', and expert_weight_bits 2, 4 or 8")
    if weights_prepacked == 1:
        raise NotImplementedError("weights_prepacked=1 is not supported")
    if block_size and (block_size < 16 or block_size.bit_count() != 1):
        raise ValueError(f"block_size is {block_size}, but must be a power of 2 from 16 up")
    if router_weights is None:  # onnxruntime's CPU provider then ignores the attribute.
        attributes["normalize_routing_weights"] = 1
    spec = _MixtureSpec(**attributes)
    expert_count, hidden_size, row_bytes = _get_static_shape("fc2_experts_weights", fc2_weights)
    shapes = spec.compute_weight_shapes(
        hidden_size, row_bytes * 8 // bit_widths[1], fc3_weights is not None
    )
    inputs = (
        (fc1_weights, fc1_bias, fc1_scales, fc1_zero_points),
        (fc2_weights, fc2_bias, fc2_scales, fc2_zero_points),
        (fc3_weights, fc3_bias, fc3_scales, fc3_zero_points),
    )
    quantizations = tuple(
        _Quantization(bits, columns, supports_int8(accuracy_level, bits, block_size))
        for bits, (columns, _) in zip(bit_widths, shapes, strict=False)
    )
    arrays = itertools.chain.from_iterable(
        _emit_packed_projection(
            builder, f"fc{i + 1}", inputs[i], (expert_count, *shape), block_size, quantizations[i]
        )
        for i, shape in enumerate(shapes)
    )
    return builder.MixPackedExperts(
        x, logits, router_weights, *arrays, spec=spec, quantizations=quantizations
    )


@op("PackExperts", domain=INTERNAL, numpy=True)
def pack_experts(
    x: Array, *, shape: tuple[int, ...], bits: int | None = None, group_size: int = 1
) -> Array:
    """Applies `pack_panels` to each expert. With `bits`, unpacks the last axis of `x` first.

    `shape` is [experts, columns, ...]. The elements of each column are padded to fill it.
    """
    (expert_count, columns, *inner_shape), xp = shape, get_array_namespace(x)
    if bits:
        x = unpack_codes(x, bits)[..., : shape[x.ndim - 1]]
    x = x.reshape(expert_count, columns, -1)
    x = xp.pad(x, [(0, 0), (0, -columns % PANEL_WIDTH), (0, math.prod(inner_shape) - x.shape[2])])
    x = pack_panels(x, shape=(expert_count * x.shape[1], *inner_shape), group_size=group_size)
    return x.reshape(expert_count, -1, *x.shape[1:])


@op("MixPackedExperts", domain=INTERNAL)
def mix_packed_experts(
    x: jax.Array,
    logits: jax.Array,
    router_weights: OptionalArray,
    *arrays: jax.Array,
    spec: _MixtureSpec,
    quantizations: Sequence[_Quantization],
    config: KernelConfig,
) -> jax.Array:
    """`arrays` has the four arrays of each `_Projection` in turn."""
    _require_shape("input", x.shape, (*x.shape[:-1], quantizations[1].columns))
    projections = [
        _Projection._make((*group, quantization))
        for group, quantization in zip(itertools.batched(arrays, 4), quantizations, strict=True)
    ]
    return _mix_experts(config, spec, x, logits, router_weights, projections)
