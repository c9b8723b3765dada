"""Merges consecutive transposes, and removes two that cancel across reshapes.

XLA would merge them only after the kernels have been chosen, and never across a reshape.
"""

from jax import lax

from jaxort.jaxpr_rewriter import Operation, Replacement
from jaxort.kernels.rearrange.transposes import collapse_transpose


def merge_transposes(op: Operation) -> Replacement | None:
    if op.primitive is not lax.transpose_p:
        return None
    (middle,), permutation = op.operands, op.params["permutation"]
    if earlier := middle.get_producer(lax.transpose_p):
        composed = [earlier.params["permutation"][axis] for axis in permutation]
        return Replacement(lambda x: lax.transpose(x, composed), earlier.operands)
    earlier = middle.skip_reshapes().get_producer(lax.transpose_p)
    if earlier is None or not earlier.operands[0].has_static_shape:
        return None
    first = collapse_transpose(earlier.operands[0].shape, earlier.params["permutation"])
    second = collapse_transpose(middle.shape, permutation)
    if second is None or first != (second[0], second[2], second[1]):
        return None
    return Replacement(lambda x: x.reshape(op.shapes[0]), earlier.operands)
