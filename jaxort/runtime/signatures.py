"""The signature of a call: its sizes, which may vary within a program, and its fixed structure."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np

from jaxort.graph.frozen_array import FrozenArray
from jaxort.graph.host_values import MAX_SMALL_TENSOR_SIZE
from jaxort.lowering.plan import StageInput
from jaxort.shapes import arrays
from jaxort.shapes.buckets import SizeInfo
from jaxort.shapes.sizes import Dim


@dataclasses.dataclass(frozen=True)
class Signature:
    """Its `sizes` are the arguments' dimensions, followed by the integral static arguments."""

    arguments: Sequence[tuple[tuple[int, ...], np.dtype]]
    static_arguments: Sequence[FrozenArray]
    zero_copy_indices: Sequence[int] = ()  # The arguments that a CPU should not copy.

    @property
    def structure(self) -> Hashable:
        static_arguments = [
            (x.shape, x.dtype) if _can_be_symbolic(x) else x for x in self.static_arguments
        ]
        return (
            jax.enable_x64.value,
            *[(len(shape), dtype) for shape, dtype in self.arguments],
            *static_arguments,
        )

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        values = (
            int(n) for x in self.static_arguments if _can_be_symbolic(x) for n in x.array.flat
        )
        return *(n for shape, _ in self.arguments for n in shape), *values

    @property
    def equality_pattern(self) -> tuple[int, ...]:
        """For each size, the position of the first that equals it."""
        return tuple(map(self.sizes.index, self.sizes))

    def describe_sizes(self, ports: Sequence[StageInput]) -> list[SizeInfo]:
        """Describes each size. `ports` describes the arguments, and then the static arguments."""
        infos = []
        for (name, declared), (shape, _) in zip(ports, self.arguments, strict=False):
            if declared is None or len(declared) != len(shape):
                declared = (None,) * len(shape)
            infos += [
                SizeInfo(f"{name}.shape[{i}]", i == 0 < len(shape) - 1, size)
                for i, size in enumerate(declared)
            ]
        for (name, _), x in zip(ports[len(self.arguments) :], self.static_arguments, strict=True):
            infos += [
                SizeInfo(f"{name}[{i}]") for i in range(math.prod(x.shape) * _can_be_symbolic(x))
            ]
        return infos

    def substitute_sizes(
        self, input_sizes: Sequence[Dim]
    ) -> tuple[list[jax.ShapeDtypeStruct], list[np.ndarray]]:
        """Returns the arguments' types and the static arguments, with `input_sizes` substituted."""
        remaining = iter(input_sizes)
        arguments = [
            jax.ShapeDtypeStruct(
                _pop_sizes(remaining, len(shape)), jax.dtypes.canonicalize_dtype(dtype)
            )
            for shape, dtype in self.arguments
        ]
        static_arguments = [
            arrays.create_array(_pop_sizes(remaining, math.prod(x.shape)), x.dtype).reshape(x.shape)
            if _can_be_symbolic(x)
            else x.array
            for x in self.static_arguments
        ]
        return arguments, static_arguments


def _pop_sizes(input_sizes: Iterator[Dim], count: int) -> list[Dim]:
    return [next(input_sizes) for _ in range(count)]


def _can_be_symbolic(x: FrozenArray) -> bool:
    """Returns whether `x` is small and integral, so that its elements can become symbols."""
    if math.prod(x.shape) > MAX_SMALL_TENSOR_SIZE or x.dtype.kind not in "iuf":
        return False
    if x.dtype.kind != "f":
        return True
    values = x.array.astype(np.float64)
    return bool(np.all((values == np.trunc(values)) & (values < 2**24) & ~np.signbit(values)))
