"""Transposes, slices, pads, gathers and the like that XLA has nothing to fuse with.

XLA's loops recompute each element's source index, and its thread pool is slow to start.
"""

from collections.abc import Sequence

from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.kernel import Kernel, PaddingRule, import_lazily


def _bind_primitive(
    precision: lax.Precision,
    x: Array,
    others: Sequence[Array],
    *,
    primitive: Primitive,
    parameters: tuple,
) -> Array:
    return primitive.bind(x, *others, **dict(parameters))


KERNEL = Kernel(
    "rearrange",
    _bind_primitive,
    import_lazily("rearrange.cpu:copy_rearranged"),
    padding=PaddingRule(lambda *_, **__: ()),
)

materialize_p = Primitive("materialize")
materialize_p.def_impl(lambda x, **_: x)
materialize_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(materialize_p, lambda _, x, **__: [x])
ad.deflinear2(materialize_p, lambda cotangent, _, **__: [cotangent])
batching.defvectorized(materialize_p)


def mark_materialized(config: KernelConfig, x: Array, *, is_result: bool = False) -> Array:
    """Returns `x`, marked as having to be in memory. A jaxpr pass chooses what writes it."""
    if config.kernels == "xla":
        return x
    return materialize_p.bind(x, config=config, is_result=is_result)
