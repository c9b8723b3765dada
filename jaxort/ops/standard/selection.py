"""Operators whose output size depends on the data.

On the device, NonZero and Compress return an array of the maximum possible size and a count. If the
rest of the program does not support that dynamic size, they fall back to the host. The other
operators always run on the host.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxort.ops.common import Array, HostArray, cast_array, get_array_namespace, normalize_axis
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import op
from jaxort.shapes import dynamic_padder, sizes

_NMS_CHUNK_SIZE = 96


def _find_nonzero_indices(context: LoweringContext, x: Array) -> Array:
    """Returns the flat indices of the nonzero elements of `x`."""
    if not isinstance(x, jax.Array):
        return np.flatnonzero(x)
    if sizes.is_empty(x):
        return jnp.zeros(0, np.int32)
    is_nonzero = (x != 0).ravel()
    ranks, all_indices = jnp.cumsum(is_nonzero, dtype=np.int32), jnp.arange(x.size, dtype=np.int32)
    indices = all_indices.at[jnp.where(is_nonzero, ranks - 1, x.size)].set(all_indices, mode="drop")
    assert context.shape_env is not None  # Only a stage's trace has arrays on the device.
    return dynamic_padder.truncate_rows(context.shape_env, indices, is_nonzero.sum(), x)


@op("NonZero", numpy=True, unbounded_output=True, speculative=True)
def non_zero(x: Array, *, context: LoweringContext) -> Array:
    indices, coordinates = _find_nonzero_indices(context, x), []
    for size in reversed(x.shape or (1,)):
        coordinates.append(indices % size)
        indices = indices // size
    return cast_array(get_array_namespace(x).stack(coordinates[::-1]), np.int64)


@op("Compress", numpy=True, unbounded_output=True, speculative=True)
def compress(
    x: Array, condition: Array, *, axis: int | None = None, context: LoweringContext
) -> Array:
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    indices = _find_nonzero_indices(context, condition)
    context.require(
        (indices < x.shape[axis]).all(),
        "condition selects an index beyond an axis of size {}",
        x.shape[axis],
    )
    return get_array_namespace(x, condition).take(x, indices, axis)


@op("Unique", host_only=True)
def unique(x: HostArray, *, axis: int | None = None, sorted: bool = True) -> tuple[HostArray, ...]:  # noqa: A002
    values, first_indices, inverse, counts = np.unique(x, True, True, True, axis=axis)
    order = np.arange(len(first_indices)) if sorted else np.argsort(first_indices)
    integer_outputs = first_indices[order], np.argsort(order)[inverse.ravel()], counts[order]
    return values.take(order, axis or 0), *(n.astype(np.int64) for n in integer_outputs)


@op("NonMaxSuppression", host_only=True)
def non_max_suppression(
    boxes: HostArray,
    scores: HostArray,
    max_output_boxes_per_class: HostArray | None = None,
    iou_threshold: HostArray | None = None,
    score_threshold: HostArray | None = None,
    *,
    center_point_box: bool = False,
) -> HostArray:
    if boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError("the boxes must be [batch, box, 4], and the scores [batch, class, box]")
    max_count, max_iou = (
        0 if x is None else x.item() for x in (max_output_boxes_per_class, iou_threshold)
    )
    if not 0 <= max_iou <= 1:
        raise ValueError(f"iou_threshold is {max_iou}, which is outside [0, 1]")
    a, b = boxes[..., :2], boxes[..., 2:]
    ends = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    corners = np.concatenate(ends, axis=2).mT.copy()
    is_candidate = (
        np.full(scores.shape, True) if score_threshold is None else scores > score_threshold
    )
    selected = []
    for batch_index, class_index in np.argwhere(is_candidate.any(axis=2)):
        candidates = np.flatnonzero(is_candidate[batch_index, class_index])
        order = np.argsort(-scores[batch_index, class_index, candidates], kind="stable")
        ranked = candidates[order]
        selected += [
            (batch_index, class_index, box)
            for box in _select_boxes(corners[batch_index], ranked, max_count, max_iou)
        ]
    return np.array(selected, np.int64).reshape(-1, 3)


def _select_boxes(
    corners: np.ndarray, ranked: np.ndarray, max_count: int, max_iou: float
) -> list[int]:
    """Returns up to `max_count` of the `ranked` boxes, selected by greedy suppression.

    `corners` has two rows of minimum coordinates, then two rows of maximum coordinates.
    """
    selected: list[int] = []
    for start in range(0, len(ranked), _NMS_CHUNK_SIZE):
        if len(selected) >= max_count:
            break
        chunk = ranked[start : start + _NMS_CHUNK_SIZE]
        chunk = chunk[~_compute_overlap_mask(corners, selected, chunk, max_iou).any(axis=0)]
        overlap_masks = np.packbits(
            _compute_overlap_mask(corners, chunk, chunk, max_iou), 1, "little"
        )
        suppressed = 0  # A bitmask over `chunk`.
        for bit, box in enumerate(chunk.tolist()):
            if not suppressed >> bit & 1:
                selected.append(box)
                suppressed |= int.from_bytes(overlap_masks[bit], "little")
    return selected[:max_count]


def _compute_overlap_mask(
    corners: np.ndarray, rows: np.ndarray | list[int], columns: np.ndarray, max_iou: float
) -> np.ndarray:
    """Returns whether the IoU of each box in `rows` with each in `columns` exceeds `max_iou`."""
    a, b = corners.take(rows, 1)[:, :, None], corners.take(columns, 1)[:, None]
    intersection = np.multiply(*np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    union = np.multiply(*a[2:] - a[:2]) + np.multiply(*b[2:] - b[:2]) - intersection
    return intersection / union > max_iou
