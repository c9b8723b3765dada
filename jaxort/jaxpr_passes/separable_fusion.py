"""Fuses a depthwise convolution of a large image with the pointwise ones before and after it.

The expansion joins the depthwise convolution first, and the projection then joins either. An
intermediate result that has another consumer is computed again for that one.
"""

import functools

from jaxort.jaxpr_rewriter import Operation, Replacement
from jaxort.kernels import convolution, stencil
from jaxort.kernels.convolution import separable
from jaxort.kernels.kernel import KernelCall
from jaxort.pallas_cpu.spans import Span
from jaxort.typing import PyTree


def fuse_separable_convolution(op: Operation) -> Replacement | None:
    if call := stencil.KERNEL.match_call(op):
        return _fuse_expansion(call)
    if call := convolution.KERNEL.match_call(op):
        return _fuse_projection(call)
    return None


def _fuse_expansion(depthwise: KernelCall) -> Replacement | None:
    x, taps, _, epilogue = depthwise.arguments
    if taps is None or isinstance(x, Span):
        return None
    if (expansion := convolution.KERNEL.match_call(x.producer)) is None:
        return None
    source, weights, _, expansion_epilogue = expansion.arguments
    if not separable.should_fuse(x, weights, expansion.keywords["window"]):
        return None
    return _call_kernel(depthwise, source, (weights, expansion_epilogue), (taps, epilogue), None)


def _fuse_projection(projection: KernelCall) -> Replacement | None:
    x, weights, _, epilogue = projection.arguments
    if isinstance(x, Span) or not separable.should_fuse(x, weights, projection.keywords["window"]):
        return None
    if fused := separable.KERNEL.match_call(x.producer):
        *earlier, last_stage = fused.arguments
        return None if last_stage else _call_kernel(fused, *earlier, (weights, epilogue))
    if depthwise := stencil.KERNEL.match_call(x.producer):
        source, taps, zero_point, middle = depthwise.arguments
        if taps is not None and zero_point is None and source.dtype == x.dtype:
            return _call_kernel(depthwise, source, None, (taps, middle), (weights, epilogue))
    return None


def _call_kernel(depthwise: KernelCall, *arguments: PyTree) -> Replacement:
    window = depthwise.keywords["window"]
    return Replacement(
        functools.partial(separable.KERNEL, depthwise.config, window=window), arguments
    )
