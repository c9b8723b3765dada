"""Merges consecutive reshapes. In a padded program, each of them could move every row."""

from jax import lax

from jaxort.jaxpr_rewriter import Operation, Replacement


def merge_reshapes(op: Operation) -> Replacement | None:
    if op.primitive is not lax.reshape_p or op.params["dimensions"] is not None:
        return None
    earlier = op.operands[0].get_producer(lax.reshape_p)
    if earlier is None or earlier.params["dimensions"] is not None:
        return None
    return Replacement(lambda x: lax.reshape(x, op.shapes[0]), earlier.operands)
