"""ConvTranspose, as ordinary convolutions with one output channel per channel and phase.

A phase is an output offset within one stride. Phases that read the same inputs share a convolution,
so no inserted zero is multiplied, which would turn an infinite input into NaN.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxort.kernels import convolution
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.convolution.weights import PackedWeights
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.ops.common import Array, get_array_namespace
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard.convolutions import apply_channels_last, check_bias, check_kernel_shape
from jaxort.ops.standard.windows import (
    UNPADDED,
    TransposedWindowAttributes,
    WindowAttributes,
    compute_transposed_crops,
    make_window,
)


class _PhaseSet(NamedTuple):
    """The phases along one axis that read the input at the same backward `distances`."""

    phases: tuple[int, ...]
    distances: tuple[int, ...]  # Descending, and evenly spaced.
    taps: list[list[int]]  # The kernel index, by distance and phase.


def _group_phases(geometry: TransposedWindowAttributes) -> list[list[_PhaseSet]]:
    """Returns the phase sets of each axis. A phase that no tap contributes to is in no set."""
    shape = geometry["kernel_shape"]
    window, axes = make_window(shape, shape, geometry | UNPADDED), []
    for size, stride, dilation in zip(shape, window.strides, window.dilations, strict=True):
        distances: dict[int, tuple[int, ...]] = {}
        for tap in reversed(range(size)):
            distance, phase = divmod(tap * dilation, stride)
            distances[phase] = *distances.get(phase, ()), distance
        sets = []
        for set_distances in dict.fromkeys(distances[phase] for phase in sorted(distances)):
            phases = tuple(
                phase for phase in sorted(distances) if distances[phase] == set_distances
            )
            taps = [
                [(each * stride + phase) // dilation for phase in phases] for each in set_distances
            ]
            sets.append(_PhaseSet(phases, set_distances, taps))
        axes.append(sets)
    return axes


def count_convolutions(geometry: TransposedWindowAttributes) -> int:
    return math.prod(map(len, _group_phases(geometry)))


@op("ConvTranspose")
def conv_transpose(
    x: jax.Array,
    w: Array,
    b: jax.Array | None = None,
    *,
    group: int = 1,
    config: KernelConfig,
    **geometry: Unpack[TransposedWindowAttributes],
) -> Array:
    geometry = geometry | {"kernel_shape": check_kernel_shape(w, geometry)}
    first, *rest = (
        phase_weights(w, index=index, group=group, **geometry)
        for index in range(count_convolutions(geometry))
    )
    return phased_conv(x, first, b, *rest, group=group, config=config, **geometry)


@op("PhaseWeights", domain=INTERNAL, numpy=True)
def phase_weights(
    w: Array, *, index: int, group: int = 1, **geometry: Unpack[TransposedWindowAttributes]
) -> Array:
    """Returns the weights of the ordinary convolution at `index`."""
    sets = list(itertools.product(*_group_phases(geometry)))[index]
    input_channels, group_outputs, *kernel_shape = w.shape
    w = w.reshape(group, input_channels // group, group_outputs, *kernel_shape)
    for axis in reversed(range(len(kernel_shape))):
        w = get_array_namespace(w).take(w, np.array(sets[axis].taps), 3 + axis)
    w = w.transpose(0, *range(4, w.ndim, 2), 2, 1, *range(3, w.ndim, 2))
    return w.reshape(-1, *w.shape[2 + len(kernel_shape) :])


@op("PhasedConv", domain=INTERNAL, contraction="convolution")
def phased_conv(
    x: jax.Array,
    w: Array | PackedWeights,
    b: jax.Array | None = None,
    *more_weights: Array | PackedWeights,
    group: int = 1,
    config: KernelConfig,
    channels_last: bool = False,
    **geometry: Unpack[TransposedWindowAttributes],
) -> Array:
    """Computes ConvTranspose from all its `phase_weights`: `w`, then `more_weights`."""
    axes = _group_phases(geometry)
    channels = w.shape[0] // math.prod(len(sets[0].phases) for sets in axes)
    bias = None if b is None else check_bias(b, channels).reshape(group, 1, -1)

    def run_channels_last(x: jax.Array, _: Epilogue) -> jax.Array:
        strides, crops = compute_transposed_crops(x.shape[1:-1], geometry)
        # The output may extend beyond the last tap. It holds only the bias there.
        lengths = [(sum(crop) + n - 1) // n for crop, n in zip(crops, strides, strict=True)]
        convolve = functools.partial(_convolve_phases, config, x, bias, lengths, group)
        parts = list(map(convolve, (w, *more_weights), itertools.product(*axes)))
        rank = len(strides)
        for axis in reversed(range(rank)):
            merge = functools.partial(
                _merge_phases, axes[axis], strides[axis], rank + 2 + axis, bias
            )
            parts = list(map(merge, itertools.batched(parts, len(axes[axis]))))
        (y,) = parts
        interleaved = [i for axis in range(1, rank + 1) for i in (axis, rank + 1 + axis)]
        y = y.transpose(0, *interleaved, rank + 1, y.ndim - 1)
        y = y.reshape(y.shape[0], *map(operator.mul, y.shape[1 : 2 * rank : 2], strides), channels)
        for axis, (start, length) in enumerate(crops, 1):
            y = lax.slice_in_dim(y, start, start + length, axis=axis)
        return y

    return apply_channels_last(run_channels_last, x, IDENTITY, channels_last)


def _convolve_phases(
    config: KernelConfig,
    x: jax.Array,
    bias: Array | None,
    lengths: Sequence[int],
    groups: int,
    w: Array | PackedWeights,
    sets: Sequence[_PhaseSet],
) -> jax.Array:
    """Returns [batch, *at least `lengths`, groups, *phases, channels per group]."""
    phase_counts = [len(each.phases) for each in sets]
    epilogue = IDENTITY
    if bias is not None:
        epilogue = Epilogue.from_function(
            jnp.add, jnp.tile(bias, (1, math.prod(phase_counts), 1)).ravel()
        )
    end_pads = [max_dim(length - n, 0) for length, n in zip(lengths, x.shape[1:-1], strict=True)]
    min_distances = [each.distances[-1] for each in sets]
    geometry: WindowAttributes = {
        "pads": [*(each.distances[0] for each in sets), *end_pads],
        "dilations": [
            each.distances[0] - each.distances[1] if each.distances[1:] else 1 for each in sets
        ],
    }
    window = make_window(w.shape[2:], w.shape[2:], geometry)
    y = convolution.convolve(config, x, w, window, groups=groups, epilogue=epilogue)
    for axis, excess in enumerate(min_distances, 1):
        y = lax.slice_in_dim(y, 0, y.shape[axis] - excess, axis=axis) if excess else y
    return y.reshape(
        *y.shape[:-1], groups, *phase_counts, y.shape[-1] // groups // math.prod(phase_counts)
    )


def _merge_phases(
    sets: Sequence[_PhaseSet],
    stride: int,
    axis: int,
    bias: Array | None,
    parts: Sequence[jax.Array],
) -> jax.Array:
    """Concatenates one part per phase set along `axis`, and sorts that axis by phase."""
    phases = [phase for each in sets for phase in each.phases]
    if missing_phases := sorted(set(range(stride)) - set(phases)):
        y = parts[0]
        shape = (*y.shape[:axis], len(missing_phases), *y.shape[axis + 1 :])
        phase_axes = range(1, (y.ndim - 1) // 2)
        fill = jnp.zeros((), y.dtype) if bias is None else jnp.expand_dims(bias[:, 0], phase_axes)
        parts, phases = [*parts, jnp.broadcast_to(fill, shape)], phases + missing_phases
    y = lax.concatenate(parts, axis)
    return y if phases == sorted(phases) else jnp.take(y, np.argsort(phases), axis)
