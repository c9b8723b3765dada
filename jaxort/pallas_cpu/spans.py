"""An array at a run-time offset in a flat one. A kernel reads it in place, without a copy."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from jaxort.jaxpr_rewriter import Operation, Replacement, Value, rewrite_jaxpr
from jaxort.typing import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """`flat[offset : offset + size].reshape(shape)`. The leaves are concrete or abstract arrays."""

    flat: Any
    offset: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        return self.flat.dtype


def _slice_span(flat: Array, offset: Array, *, shape: tuple[int, ...]) -> Array:
    part = lax.dynamic_slice(flat, [offset], [math.prod(shape)], allow_negative_indices=False)
    return part.reshape(shape)


span_p = Primitive("span")
span_p.def_abstract_eval(lambda flat, _, *, shape: flat.update(shape=shape))
mlir.register_lowering(span_p, mlir.lower_fun(_slice_span, multiple_results=False))

# A call that is traced only once it is known which of its operands are spans.
_deferred_call_p = Primitive("deferred_call")
_deferred_call_p.multiple_results = True
_deferred_call_p.def_abstract_eval(lambda *_, function, types: types)


def _is_span(x: object) -> bool:
    return isinstance(x, Span)


def contains_span(tree: PyTree) -> bool:
    return any(map(_is_span, jax.tree.leaves(tree, is_leaf=_is_span)))


def to_arrays(tree: PyTree) -> PyTree:
    """Replaces each span by an array, which XLA fuses into its consumer, or else copies."""
    return jax.tree.map(
        lambda x: span_p.bind(x.flat, x.offset, shape=x.shape) if _is_span(x) else x,
        tree,
        is_leaf=_is_span,
    )


def find_span(value: Value) -> Span | None:
    """Returns the span that `value` is a reshape of, if there is one."""
    op = value.skip_reshapes().get_producer(span_p)
    return Span(op.operands[0], op.operands[1], value.shape) if op else None


def defer_call(function: Callable[..., PyTree], out_shape: PyTree, *operands: Array) -> PyTree:
    """Records `function(*operands)`, which the enclosing `call_with_spans` traces later."""
    leaves, tree = jax.tree.flatten(out_shape)
    types = tuple(jax.core.ShapedArray(x.shape, np.dtype(x.dtype)) for x in leaves)
    return jax.tree.unflatten(
        tree, _deferred_call_p.bind(*operands, function=function, types=types)
    )


def call_with_spans(function: Callable[[PyTree], PyTree], arguments: PyTree) -> list[Array]:
    """Returns the leaves of `function(to_arrays(arguments))`.

    Where `function` passes a span's array, even reshaped, to `defer_call`, that gets the span.
    """
    jaxpr = jax.make_jaxpr(lambda tree: function(to_arrays(tree)))(arguments)

    def resolve_call(op: Operation) -> Replacement | None:
        if op.primitive is not _deferred_call_p:
            return None
        operands: Sequence[Span | Value] = [find_span(value) or value for value in op.operands]
        return Replacement(op.params["function"], operands)

    return jaxpr_as_fun(rewrite_jaxpr(jaxpr, [resolve_call]))(*jax.tree.leaves(arguments))
