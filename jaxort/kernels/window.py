"""The geometry of convolutions and pools. Arrays are channels-last: [batch, *spatial, channels]."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes, mask_padding
from jaxort.shapes.sizes import has_symbolic_size


@dataclasses.dataclass(frozen=True)
class Window:
    """A sliding window, with one entry per spatial axis. With none, a convolution is a matmul."""

    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()

    @classmethod
    def make_pointwise(cls, rank: int) -> "Window":
        return cls((1,) * rank, (1,) * rank, (1,) * rank, ((0, 0),) * rank)

    def __getitem__(self, axes: slice) -> "Window":
        return Window(*(field[axes] for field in dataclasses.astuple(self)))

    def __add__(self, other: "Window") -> "Window":
        return Window(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))

    @property
    def is_pointwise(self) -> bool:
        """Whether each output position reads only the input pixel at the same position."""
        return math.prod(self.shape + self.strides) == 1 and not self.is_padded

    @property
    def spans(self) -> tuple[int, ...]:
        """The size of the dilated window along each axis."""
        return tuple(
            (n - 1) * dilation + 1 for n, dilation in zip(self.shape, self.dilations, strict=True)
        )

    @property
    def is_padded(self) -> bool:
        return any(map(any, self.padding))

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the output's shape without its channel axis."""
        axes = zip(input_shape[1:-1], self.spans, self.strides, self.padding, strict=True)
        counts = (max(0, (n + sum(pads) - span) // stride + 1) for n, span, stride, pads in axes)
        return (input_shape[0], *counts)

    def get_input_coordinates(self, index: Sequence[Array]) -> list[Array]:
        """Returns the input coordinates for `index`: a tap's coordinates, then an output's."""
        taps, positions = index[: len(self.shape)], index[len(self.shape) :]
        axes = zip(taps, self.dilations, positions, self.strides, self.padding, strict=True)
        return [i * dilation + j * stride - pads[0] for i, dilation, j, stride, pads in axes]

    def materialize_padding(self, x: Array, fill: ArrayLike) -> tuple[Array, "Window"]:
        """Returns `x` padded with `fill`, and the equivalent window without padding."""
        widths = [(*pads, 0) for pads in ((0, 0), *self.padding, (0, 0))]
        padded = lax.pad(x, lax.convert_element_type(fill, x.dtype), widths)
        return padded, dataclasses.replace(self, padding=((0, 0),) * len(self.shape))

    def resolve_symbolic_padding(self, x: Array, fill: ArrayLike) -> tuple[Array, "Window"]:
        """Calls `materialize_padding` if the padding is symbolic, which no kernel supports."""
        return (
            self.materialize_padding(x, fill)
            if any(map(has_symbolic_size, self.padding))
            else (x, self)
        )

    def trim_unused_taps(self, input_shape: tuple[int, ...]) -> "Window":
        """Drops the trailing taps that read only padding at every output position."""
        if has_symbolic_size(sizes := input_shape[1:-1]):
            return self
        shape, padding = [], []
        for n, taps, dilation, (before, after) in zip(
            sizes, self.shape, self.dilations, self.padding, strict=True
        ):
            unused_taps = min(taps - max(1, -(-(n + before) // dilation)), after // dilation)
            shape.append(taps - max(unused_taps, 0))
            padding.append((before, after - max(unused_taps, 0) * dilation))
        return dataclasses.replace(self, shape=tuple(shape), padding=tuple(padding))

    def get_dynamic_sizes(
        self, input_shape: tuple[int, ...]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the spatial input shape and the output shape, which kernels read at run time."""
        require_static("window", self.shape)
        if not self.shape:
            return (), input_shape[:-1]
        return input_shape[1:-1], self.get_output_shape(input_shape)

    def mask_padding(self, x: Array, true_sizes: DynamicSizes, fill: ArrayLike) -> Array:
        """Writes `fill` beyond the run-time spatial sizes of `x`, if the window can read there."""
        return mask_padding(x, (None, *true_sizes), fill) if self.is_padded else x

    def iter_taps(self, x: Array, fill: ArrayLike) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Yields each tap's index, and the strided slice of `x` that it reads for all outputs."""
        counts = self.get_output_shape(x.shape)[1:]
        padded, _ = self.materialize_padding(x, fill)
        for tap in np.ndindex(*self.shape):
            starts = list(map(operator.mul, tap, self.dilations))
            axes = zip(starts, counts, self.strides, strict=True)
            ends = [start + (count - 1) * stride + 1 for start, count, stride in axes]
            view = (0, *starts, 0), (x.shape[0], *ends, x.shape[-1]), (1, *self.strides, 1)
            yield tap, lax.slice(padded, *view) if all(counts) else padded[:, *map(slice, counts)]

    def extract_patches(self, x: Array, fill: ArrayLike) -> Array:
        """Returns the im2col matrix of `x`, with the taps concatenated along the channel axis."""
        if self.is_pointwise:
            return x
        return jnp.concatenate([tap_input for _, tap_input in self.iter_taps(x, fill)], axis=-1)

    def reduce_windows(
        self, x: Array, identity: ArrayLike, combine: Callable[[Array, Array], Array]
    ) -> Array:
        return lax.reduce_window(
            x,
            np.array(identity, x.dtype),
            combine,
            (1, *self.shape, 1),
            (1, *self.strides, 1),
            ((0, 0), *self.padding, (0, 0)),
            window_dilation=(1, *self.dilations, 1),
        )
