"""Recognizes the transposes that swap the two axes of a batch of matrices."""

import math
from collections.abc import Sequence


def collapse_transpose(shape: Sequence[int], permutation: Sequence[int]) -> tuple[int, ...] | None:
    """Returns `shape` as three axes of which `permutation` swaps the last two, or None."""
    permuted = [axis for axis in permutation if shape[axis] != 1]
    axes = sorted(permuted)
    start = next((i for i, axis in enumerate(permuted) if axis != axes[i]), 0)
    split = axes.index(permuted[start]) if permuted else 0
    if permuted != [*axes[:start], *axes[split:], *axes[start:split]]:
        return None
    groups = axes[:start], axes[start:split], axes[split:]
    return tuple(math.prod(shape[axis] for axis in group) for group in groups)
