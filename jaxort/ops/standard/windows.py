"""The window attributes that convolutions and pools share."""

import dataclasses
from collections.abc import Sequence
from typing import TypedDict

from jax.core import max_dim

from jaxort.kernels.window import Window


class WindowAttributes(TypedDict, total=False):
    auto_pad: str
    dilations: Sequence[int]
    kernel_shape: Sequence[int]
    pads: Sequence[int]
    strides: Sequence[int]


class TransposedWindowAttributes(WindowAttributes, total=False):
    output_padding: Sequence[int]
    output_shape: Sequence[int]


UNPADDED: TransposedWindowAttributes = {"auto_pad": "NOTSET", "pads": ()}


def make_window(sizes: Sequence[int], shape: Sequence[int], geometry: WindowAttributes) -> Window:
    """Returns the `Window` of `shape` that `geometry` describes, for the spatial `sizes`."""
    rank = len(sizes)
    dilations = geometry.get("dilations") or [1] * rank
    strides = geometry.get("strides") or [1] * rank
    pads = geometry.get("pads") or [0] * 2 * rank
    if not 0 < rank == len(shape) == len(dilations) == len(strides) == len(pads) / 2:
        raise ValueError(
            f"the window's shape, dilations, strides or pads do not fit {rank} spatial axes"
        )
    if any(n < 1 for n in (*shape, *dilations, *strides)) or min(pads) < 0:
        raise ValueError(
            "window sizes, dilations and strides must be positive, and pads non-negative"
        )
    window = Window(tuple(shape), tuple(strides), tuple(dilations))
    match auto_pad := geometry.get("auto_pad", "NOTSET"):
        case "NOTSET" | "":
            padding = list(zip(pads[:rank], pads[rank:], strict=True))
        case "VALID":
            padding = [(0, 0)] * rank
        case "SAME_UPPER" | "SAME_LOWER":
            axes = zip(sizes, window.spans, strides, strict=True)
            totals = [max_dim((n - 1) // stride * stride + span - n, 0) for n, span, stride in axes]
            extra = auto_pad == "SAME_LOWER"  # Whether an odd remainder goes at the start.
            padding = [((total + extra) // 2, (total + 1 - extra) // 2) for total in totals]
        case _:
            raise ValueError(
                f"auto_pad is {auto_pad!r}, not NOTSET, VALID, SAME_UPPER or SAME_LOWER"
            )
    return dataclasses.replace(window, padding=tuple(padding))


def compute_transposed_crops(
    sizes: Sequence[int], geometry: TransposedWindowAttributes
) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """Returns a transposed convolution's strides, and the (start, length) to keep of each axis."""
    rank, auto_pad = len(sizes), geometry.get("auto_pad", "NOTSET")
    is_same = auto_pad.startswith("SAME")
    window = make_window(
        sizes, geometry["kernel_shape"], geometry | UNPADDED if is_same else geometry
    )
    output_shape = geometry.get("output_shape", ())[-rank:]
    output_padding = geometry.get("output_padding") or [0] * rank
    crops = []
    axes = zip(sizes, window.strides, output_padding, strict=True)
    for axis, (n, stride, extra) in enumerate(axes):
        full_length = (n - 1) * stride + window.spans[axis] + extra
        if output_shape or is_same:
            length = output_shape[axis] if output_shape else n * stride
            start = (max_dim(full_length - length, 0) + (auto_pad != "SAME_UPPER")) // 2
        else:
            start, length = window.padding[axis][0], full_length - sum(window.padding[axis])
        if length < 1:
            raise ValueError(
                f"the output length is {length} on spatial axis {axis}, but must be positive"
            )
        crops.append((start, length))
    return window.strides, crops
