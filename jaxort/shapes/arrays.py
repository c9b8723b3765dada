"""Host arrays of symbolic sizes, which are the results of shape arithmetic."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jaxort.shapes.sizes import SymbolicSize, has_symbolic_size
from jaxort.typing import Array


class SizeArray(np.ndarray):
    """An object array of Python numbers and `SymbolicSize`s, of logical dtype `element_type`."""

    element_type: np.dtype

    def __array_finalize__(self, source: object) -> None:
        self.element_type = getattr(source, "element_type", np.dtype(np.int64))


def create_array(elements: object, dtype: DTypeLike = np.int64) -> np.ndarray:
    """Returns `elements` as a `SizeArray`, or as an ordinary array if none is symbolic."""
    objects = np.array(elements, object)
    if not has_symbolic_size(objects.flat):
        return objects.astype(dtype)
    result = objects.view(SizeArray)
    result.element_type = np.dtype(dtype)
    return result


def get_element_type(x: Array) -> np.dtype:
    return x.element_type if isinstance(x, SizeArray) else x.dtype


def resolve_sizes[T](x: T, get_value: Callable[[SymbolicSize], float | None]) -> T | np.ndarray:
    """Returns `x` with each symbolic element replaced by `get_value(element)`."""
    if not isinstance(x, SizeArray):
        return x
    elements = [get_value(n) if isinstance(n, SymbolicSize) else n for n in x.flat]
    return np.array(elements, x.element_type).reshape(x.shape)


def to_device_array(x: SizeArray) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(x.element_type)
    scalars = [n.dimension_as_value() if isinstance(n, SymbolicSize) else n for n in x.flat]
    return jnp.stack([jnp.asarray(n).astype(dtype) for n in scalars]).reshape(x.shape)


def find_symbolic_sizes(x: Array | jax.ShapeDtypeStruct) -> list[SymbolicSize]:
    """Returns the symbolic sizes in the elements of a `SizeArray`, or else in the shape of `x`."""
    return [
        n for n in (x.flat if isinstance(x, SizeArray) else x.shape) if isinstance(n, SymbolicSize)
    ]
