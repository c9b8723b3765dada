"""Sequences and optionals. They are host values: a list of arrays, and a value or None."""

import functools

import numpy as np

from jaxort.ops.common import Array, HostArray, RuntimeValue, get_array_namespace, normalize_axis
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.ops.standard.control_flow import Body
from jaxort.ops.standard.shapes import split_13

# These operators run between programs: on NumPy arrays, or on tracers under a JAX transformation.
_host_op = functools.partial(op, host_only=True, numpy=True)


def _normalize_position(
    context: LoweringContext, position: HostArray, length: int, *, allow_end: bool = False
) -> int:
    """Returns `position` as a non-negative index, which may equal `length` if `allow_end`."""
    i = position.item()
    message = "position {} is out of range for a sequence of {}"
    context.require(-length <= i < length + allow_end, message, i, length)
    return i + length if i < 0 else i


@_host_op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@_host_op("SequenceConstruct")
def sequence_construct(first: Array, *rest: Array) -> list[Array]:
    return [first, *rest]


@_host_op("SequenceLength")
def sequence_length(items: list[Array]) -> HostArray:
    return np.array(len(items), np.int64)


@_host_op("SequenceAt", host=["position"])
def sequence_at(items: list[Array], position: HostArray, *, context: LoweringContext) -> Array:
    return items[_normalize_position(context, position, len(items))]


@_host_op("SequenceInsert", host=["position"])
def sequence_insert(
    items: list[Array], x: Array, position: HostArray | None = None, *, context: LoweringContext
) -> list[Array]:
    if position is None:
        return items + [x]  # noqa: RUF005  It allocates once, where unpacking reallocates.
    i = _normalize_position(context, position, len(items), allow_end=True)
    return [*items[:i], x, *items[i:]]


@_host_op("SequenceErase", host=["position"])
def sequence_erase(
    items: list[Array], position: HostArray | None = None, *, context: LoweringContext
) -> list[Array]:
    i = _normalize_position(context, np.array(-1) if position is None else position, len(items))
    return items[:i] + items[i + 1 :]


@_host_op("ConcatFromSequence")
def concat_from_sequence(items: list[Array], *, axis: int, new_axis: bool = False) -> Array:
    xp = get_array_namespace(*items)
    return xp.stack(items, axis) if new_axis else xp.concatenate(items, axis)


@_host_op("SplitToSequence", host=["split"])
def split_to_sequence(
    x: Array, split: HostArray | None = None, *, axis: int = 0, keepdims: bool = True
) -> list[Array]:
    length = x.shape[normalize_axis(axis, x.ndim)]
    if split is None and not keepdims:
        xp = get_array_namespace(x)
        return list(map(xp.asarray, xp.unstack(x, axis=axis)))  # NumPy's may be scalars.
    if split is None or not split.ndim:
        size = 1 if split is None else split.item()
        split = np.diff([*range(0, length, size), length])
    return list(split_13(x, split, axis=axis, outputs=len(split))) if len(split) else []


@op("SequenceMap", speculative=True)
def sequence_map(
    first: list[Array], *rest: RuntimeValue, body: Body, context: LoweringContext
) -> tuple[list[Array], ...]:
    inputs, captured = body.split_captures([first, *rest])
    columns = [x if isinstance(x, list) else [x] * len(first) for x in inputs]
    rows = [
        body.run(context, *row, *captured, iteration=i)
        for i, row in enumerate(zip(*columns, strict=True))
    ]
    return tuple([row[i] for row in rows] for i in range(len(body.empty_stacks)))


@_host_op("Optional")
def optional(x: RuntimeValue = None, *, type: object = None) -> RuntimeValue:  # noqa: A002
    return x


@_host_op("OptionalHasElement")
def optional_has_element(x: RuntimeValue = None) -> HostArray:
    return np.array(x is not None)


@_host_op("OptionalGetElement")
def optional_get_element(x: RuntimeValue, *, context: LoweringContext) -> RuntimeValue:
    context.require(x is not None, "the optional is empty")
    return x
