"""Padded arrays. The padding is at the end of each axis, and its contents are undefined."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

ALIGNMENT = 64  # XLA:CPU uses a host buffer with this alignment without copying it.

DynamicSizes = Sequence[Array | None]  # The actual size of each axis, or None if it has no padding.


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedArray:
    """A program's result, which is cropped only when it is read."""

    buffer: jax.Array
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(np.asarray(self.buffer)[_get_data_slices(self.shape)], dtype, copy=copy)

    def copy_to_host_async(self) -> None:
        self.buffer.copy_to_host_async()

    def block_until_ready(self) -> Self:
        self.buffer.block_until_ready()
        return self


def move_to_device[T: (Array, PaddedArray, Array | PaddedArray)](x: T, device: jax.Device) -> T:
    """Returns `x` on `device`, which may belong to another client."""
    if isinstance(x, PaddedArray):
        return PaddedArray(move_to_device(x.buffer, device), x.shape)
    if x.devices() == {device}:
        return x
    if _is_on_accelerator(x) or device.platform != "cpu":
        return jax.device_put(x, device)
    with jax.enable_x64(True):  # Two CPU clients share memory only through NumPy.
        return jax.device_put(np.asarray(x), device)


def pad_arrays(
    arrays: Sequence[Array | np.ndarray | PaddedArray], padded_shapes: Sequence[tuple[int, ...]]
) -> list[Any]:
    """Pads each of `arrays` to the corresponding one of `padded_shapes`.

    A `PaddedArray` on an accelerator stays there, which costs a compilation for each combination of
    shapes.
    """
    result, on_accelerator = list(arrays), {}
    for i, (x, padded_shape) in enumerate(zip(arrays, padded_shapes, strict=True)):
        buffer = x.buffer if isinstance(x, PaddedArray) else x
        if buffer.shape == padded_shape:
            result[i] = buffer
        elif isinstance(x, PaddedArray) and _is_on_accelerator(x.buffer):
            on_accelerator[i] = x.buffer
        else:
            result[i] = _pad_on_host(x, padded_shape)
    if on_accelerator:
        for i, x in _pad_on_device(on_accelerator, tuple(padded_shapes)).items():
            result[i] = x
    return result


def _is_on_accelerator(x: jax.Array) -> bool:
    return any(device.platform != "cpu" for device in x.devices())


@functools.partial(jax.jit, static_argnums=1)
def _pad_on_device(
    arrays: dict[int, Array], padded_shapes: Sequence[tuple[int, ...]]
) -> dict[int, Array]:
    return {i: pad_to_shape(x, padded_shapes[i]) for i, x in arrays.items()}


def _pad_on_host(x: Array | np.ndarray | PaddedArray, padded_shape: tuple[int, ...]) -> np.ndarray:
    if x.shape == padded_shape:
        return np.asarray(x)
    result = allocate_aligned(padded_shape, x.dtype)
    result[_get_data_slices(x.shape)] = np.asarray(x)
    return result


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialized host array that is aligned to `ALIGNMENT` bytes."""
    byte_count = math.prod(shape) * dtype.itemsize
    memory = np.empty(byte_count + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    return np.ndarray(shape, dtype, memory, start)


def pad_to_shape(x: Array, padded_shape: Sequence[int]) -> Array:
    """Adds or removes padding so that `x` has `padded_shape`."""
    if x.shape == tuple(padded_shape):
        return x
    widths = [(0, padded_size - n, 0) for n, padded_size in zip(x.shape, padded_shape, strict=True)]
    return lax.pad(x, get_padding_value(x.dtype), widths)


def pad_axis_to_size(x: Array, axis: int, padded_size: int) -> Array:
    return pad_to_shape(x, (*x.shape[:axis], padded_size, *x.shape[axis + 1 :]))


def concatenate_padded(parts: Sequence[Array], lengths: DynamicSizes, axis: int) -> Array:
    """Concatenates padded `parts`, each of which overwrites the padding of the previous one."""
    if all(length is None for length in lengths[:-1]):
        return lax.concatenate(parts, axis)
    result = pad_axis_to_size(parts[0], axis, sum(x.shape[axis] for x in parts))
    actual_lengths = (
        x.shape[axis] if n is None else n for x, n in zip(parts, lengths, strict=True)
    )
    for x, start in zip(parts[1:], itertools.accumulate(actual_lengths), strict=False):
        result = lax.dynamic_update_slice_in_dim(
            result, x, start, axis, allow_negative_indices=False
        )
    return result


def get_padding_value(dtype: np.dtype) -> np.ndarray:
    """Returns the value of new padding. Tests replace it with NaN to detect reads of padding."""
    return np.zeros((), dtype)


def make_data_mask(shape: Sequence[int], dynamic_sizes: DynamicSizes) -> Array:
    """Returns a mask that broadcasts to `shape`, and is False in the padding."""
    result = jnp.ones((1,) * len(shape), bool)
    for axis, size in enumerate(dynamic_sizes):
        if size is not None:
            iota_shape = [n if i == axis else 1 for i, n in enumerate(shape)]
            result &= lax.broadcasted_iota(np.int32, iota_shape, axis) < size
    return result


def mask_padding(x: Array, dynamic_sizes: DynamicSizes, fill: ArrayLike) -> Array:
    """Returns `x` with its padding set to `fill`."""
    if all(size is None for size in dynamic_sizes):
        return x
    return jnp.where(make_data_mask(x.shape, dynamic_sizes), x, jnp.asarray(fill, x.dtype))


def _get_data_slices(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))
