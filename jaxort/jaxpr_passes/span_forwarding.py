"""Passes a zero-copy feed to a kernel as its `Span`, so that XLA does not slice it out first."""

import functools

import jax

from jaxort.jaxpr_rewriter import Operation, Replacement
from jaxort.kernels.kernel import KernelPrimitive
from jaxort.pallas_cpu import spans


def forward_spans(op: Operation) -> Replacement | None:
    if not isinstance(op.primitive, KernelPrimitive) or not any(map(spans.find_span, op.operands)):
        return None
    call = op.primitive.kernel.match_call(op)
    if call is None or not all(value.has_static_shape for value in op.operands):
        return None
    return Replacement(
        functools.partial(op.primitive.kernel, call.config, **call.keywords),
        jax.tree.map(lambda value: spans.find_span(value) or value, call.arguments),
    )
