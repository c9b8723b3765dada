"""Chooses what writes an array that has to be in memory: a kernel's operand, or a result.

If the array only rearranges another one that is in memory, XLA has nothing to fuse it with, and
the `rearrange` kernel is faster. Otherwise the marker is removed, and XLA writes the array.
"""

from jax import lax

from jaxort.jaxpr_rewriter import Operation, Replacement, Value
from jaxort.kernels import rearrange
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import IDENTITY
from jaxort.kernels.kernel import KernelPrimitive
from jaxort.kernels.rearrange import runs
from jaxort.pallas_cpu import spans

# XLA moves fewer bytes than this on one thread, and a kernel takes time to compile.
_MIN_KERNEL_BYTES = 256 * 1024


def is_materialized(value: Value) -> bool:
    """Whether `value` is a zero-copy feed or a kernel's result, apart from reshapes."""
    op = value.skip_reshapes().producer
    return op is not None and (
        isinstance(op.primitive, KernelPrimitive) or op.primitive is spans.span_p
    )


def resolve_materialization(op: Operation) -> Replacement | None:
    if op.primitive is not rearrange.materialize_p:
        return None
    (value,), config = op.operands, op.params["config"]
    if op.params["is_result"] and spans.find_span(value):
        # The kernel finishes the copy sooner than XLA's threads wake.
        return Replacement(lambda x: elementwise(config, x, IDENTITY), [value])
    movement = _find_movement(value.skip_reshapes())
    if movement is None or not _is_kernel_faster(value, movement, config.kernels == "pallas"):
        return Replacement(lambda x: x, [value])
    keywords = {"primitive": movement.primitive, "parameters": tuple(movement.params.items())}
    return Replacement(
        lambda x, *others: rearrange.KERNEL(config, x, others, **keywords).reshape(value.shape),
        movement.operands,
    )


def _find_movement(value: Value) -> Operation | None:
    """Returns the producer of `value`, if the kernel implements it."""
    if op := value.get_producer(lax.split_p):  # Each of its results is a slice.
        # The parameter `sizes` may hold NumPy integers, which Pallas takes for a dynamic grid.
        offset = sum(shape[op.params["axis"]] for shape in op.shapes[: value.result_index])
        starts = tuple(offset * (axis == op.params["axis"]) for axis in range(len(value.shape)))
        limits = tuple(start + size for start, size in zip(starts, value.shape, strict=True))
        bounds = {"start_indices": starts, "limit_indices": limits, "strides": None}
        return Operation(lax.slice_p, op.operands, bounds, [value.shape])
    op = value.producer
    return op if op and op.primitive.name in runs.RULES else None


def _is_kernel_faster(result: Value, movement: Operation, is_forced: bool) -> bool:
    source, is_transpose = movement.operands[0], movement.primitive is lax.transpose_p
    if not all(value.has_static_shape for value in (result, *movement.operands)):
        # Only a transpose leaves the padding at the end of each axis.
        return is_transpose and (source.producer is None or is_materialized(source))
    is_large = is_forced or result.size * result.dtype.itemsize >= _MIN_KERNEL_BYTES
    # A gather's table is always in memory.
    is_in_memory = movement.primitive is lax.gather_p or is_materialized(source)
    return (is_large or is_transpose) and is_in_memory and 0 not in (result.size, source.size)
