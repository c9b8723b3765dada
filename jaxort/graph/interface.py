"""Descriptions of a model's inputs, outputs and placements, and the validation of feeds."""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

from jaxort import errors
from jaxort.data_types import DataType
from jaxort.typing import PyTree

if TYPE_CHECKING:
    import onnx

type ModelSource = str | os.PathLike | bytes | onnx.ModelProto

MAP_KEY_TYPES = {"map(int64,": DataType.INT64, "map(string,": DataType.STRING}


class Placement(NamedTuple):
    where: Literal["host", "device"]
    reason: str


class _ShapedArray(Protocol):
    """An array on any device."""

    @property
    def dtype(self) -> np.dtype: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclasses.dataclass(frozen=True)
class Port:
    """A graph input or output.

    A dimension is an integer, a symbolic name, or None. A `shape` of None allows any rank.
    """

    name: str
    element_type: DataType
    shape: tuple[int | str | None, ...] | None
    containers: tuple[str, ...] = ()  # Outermost first: "optional(", "seq(", "map(int64,".

    def merge_inferred(self, inferred: "Port") -> "Port":
        """Returns this port with its undeclared type and dimensions taken from `inferred`."""
        shape = self.shape
        if shape is None or inferred.shape is None or len(shape) != len(inferred.shape):
            shape = inferred.shape if shape is None else shape
        else:
            pairs = zip(shape, inferred.shape, strict=True)
            shape = tuple(
                size if declared is None or isinstance(size, int) else declared
                for declared, size in pairs
            )
        return Port(self.name, inferred.element_type, shape, self.containers or inferred.containers)

    @functools.cached_property
    def type_name(self) -> str:
        tensor = f"tensor({self.element_type.name.lower()})"
        return "".join(self.containers) + tensor + ")" * len(self.containers)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return self.element_type.to_numpy()

    def map_tensors(self, function: Callable[["Port", Any], Any], feed: object) -> PyTree:
        """Returns `feed` with each of its tensors replaced by `function(port, tensor)`."""
        if not self.containers:
            return function(self, feed)
        # The element shape that a sequence declares is not enforced.
        element_port = Port(self.name, self.element_type, None, self.containers[1:])
        if self.containers[0] == "optional(":
            return None if feed is None else element_port.map_tensors(function, feed)
        if key_type := MAP_KEY_TYPES.get(self.containers[0]):
            return self._convert_map(feed, Port(self.name, key_type, (None,)))
        if not isinstance(feed, list | tuple):
            raise errors.InvalidArgument(
                f"The input {self.name!r} must be a list, but is a {type(feed).__name__}."
            )
        return [element_port.map_tensors(function, item) for item in feed]

    def _convert_map(self, feed: object, key_port: "Port") -> dict[int | str, float | str]:
        # onnxruntime also accepts a list of one dict, as its converters' examples pass.
        (feed,) = feed if isinstance(feed, list | tuple) and len(feed) == 1 else [feed]
        if not isinstance(feed, Mapping):
            raise errors.InvalidArgument(
                f"The input {self.name!r} must be a dict, but is a {type(feed).__name__}."
            )
        values = Port(self.name, self.element_type, (None,)).prepare_feed(list(feed.values()))
        return dict(zip(key_port.prepare_feed(list(feed)).tolist(), values.tolist(), strict=True))

    @functools.cached_property
    def is_exact_match(self) -> Callable[[Any], bool]:
        """A fast predicate for arrays that need no conversion and would pass `validate_array`."""
        if self.containers or self.shape is None:
            return lambda x: False
        dtype, rank = self.dtype, len(self.shape)
        static_axes: Any = [axis for axis, size in enumerate(self.shape) if isinstance(size, int)]
        get_static_sizes = operator.itemgetter(*static_axes or [slice(0)])
        expected_sizes = get_static_sizes(self.shape)

        def has_expected_type(x: np.ndarray) -> bool:
            return (
                x.dtype == dtype and x.ndim == rank and get_static_sizes(x.shape) == expected_sizes
            )

        if dtype.kind == "O":
            return lambda x: has_expected_type(x) and set(map(type, x.ravel().tolist())) == {str}
        return has_expected_type

    def prepare_feed(self, feed: object) -> np.ndarray:
        """Returns `feed` as a validated NumPy array."""
        x = self.as_array(feed)
        self.validate_array(x, self.dtype)
        return x

    def validate_array(self, x: _ShapedArray, dtype: np.dtype) -> None:
        """Raises InvalidArgument unless `x` has `dtype` and matches the declared shape."""
        if x.dtype != dtype:
            raise errors.InvalidArgument(
                f"The input {self.name!r} must be {self.type_name}, that is {dtype}, "
                f"but is {x.dtype}."
            )
        if dtype.kind == "O" and (
            invalid_types := set(map(type, np.asarray(x).flat)) - {str, np.str_}
        ):
            raise errors.InvalidArgument(
                f"The input {self.name!r} must hold str, but holds {invalid_types.pop().__name__}."
            )
        if self.shape is None:
            return
        if len(x.shape) != len(self.shape):
            raise self._make_shape_error(x, f"rank {len(x.shape)} instead of {len(self.shape)}")
        for axis, size in enumerate(self.shape):
            if isinstance(size, int) and x.shape[axis] != size:
                raise self._make_shape_error(x, f"{x.shape[axis]} instead of {size} on axis {axis}")

    def _make_shape_error(self, x: _ShapedArray, difference: str) -> errors.InvalidArgument:
        return errors.InvalidArgument(
            f"The input {self.name!r} must have shape {list(self.shape or ())}, "
            f"but has {list(x.shape)}: {difference}."
        )

    def as_array(self, feed: object) -> np.ndarray:
        """Converts `feed`. Lists and Python numbers get the port's dtype; arrays keep theirs."""
        if hasattr(feed, "dtype"):
            x = np.asarray(feed)
            return np.asarray(_to_strings(x), object) if x.dtype.kind in "OSTU" else x
        try:
            if (
                self.dtype.kind in "biu"
                and (x := np.asarray(feed)).size
                and x.dtype.kind not in "biu"
            ):
                raise TypeError("it contains elements that are not integers")
            if feed is None:
                raise TypeError("it is None")
            return np.asarray(feed, self.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise errors.InvalidArgument(
                f"The input {self.name!r} must be {self.type_name}, but is a {type(feed).__name__} "
                f"that does not convert: {error}"
            ) from None


# Converts elements to str as onnxruntime does. A pandas string column may contain NaN.
_to_strings = np.frompyfunc(lambda x: x.decode() if isinstance(x, bytes) else str(x), 1, 1)
