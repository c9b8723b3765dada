"""Primitives that CPU kernels can use in addition to Pallas's."""

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import ArrayLike

prefetch_p = Primitive("prefetch")
prefetch_p.def_impl(lambda value, *_: value)
prefetch_p.def_abstract_eval(lambda value, *_: value)
mlir.register_lowering(prefetch_p, lambda _, value, *__: [value])


def prefetch(value: ArrayLike, *reads: Array) -> Array:
    """Returns `value`, and prefetches each of `reads`, a `ref[...]` that has no other use.

    Passing `value` through keeps the prefetch from being eliminated as dead code.
    """
    return prefetch_p.bind(value, *reads)
