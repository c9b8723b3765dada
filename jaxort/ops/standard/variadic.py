"""Sum, Mean, Min and Max of any number of inputs, in one pass."""

import dataclasses
import functools

import numpy as np

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.ops.common import Array, get_array_namespace, widen_to_float32
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.ops.standard.division import true_divide


@dataclasses.dataclass(frozen=True)
class _Reduction:
    """Reduces arrays from left to right. 16-bit floats accumulate in float32."""

    function_name: str
    is_mean: bool = False

    def __call__(self, *arrays: Array, context: LoweringContext) -> Array:
        combine = getattr(get_array_namespace(*arrays), self.function_name)
        total = functools.reduce(combine, [widen_to_float32(x) for x in arrays])
        if self.is_mean:
            total = true_divide(total, len(arrays), context.enclosing_kernel)
        return total.astype(arrays[0].dtype)


def _reduce_inputs(
    fold: _Reduction,
    first: Array,
    *rest: Array,
    config: KernelConfig,
    epilogue: Epilogue = IDENTITY,
    context: LoweringContext,
) -> Array:
    if get_array_namespace(first, *rest) is np:
        return fold(first, *rest, context=context)
    return elementwise(
        config, first, Epilogue.from_function(context.make_stage(fold), *rest) + epilogue
    )


for _name, _fold in {
    "Sum": _Reduction("add"),
    "Mean": _Reduction("add", is_mean=True),
    "Min": _Reduction("minimum"),
    "Max": _Reduction("maximum"),
}.items():
    op(_name, numpy=True, elementwise=True)(functools.partial(_reduce_inputs, _fold))
