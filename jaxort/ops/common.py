"""Types and helper functions that several operator families share."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, overload

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.typing import DTypeLike

from jaxort import errors
from jaxort.data_types import DataType
from jaxort.shapes import arrays
from jaxort.typing import PyTree

if TYPE_CHECKING:
    import onnx_ir as ir

# A NumPy array on the host, and a JAX array on the device.
Array = jax.Array | np.ndarray
HostArray = np.ndarray
type Value = ir.Value  # A graph value, which is an input or output of a composite.
type Graph = ir.Graph  # A subgraph, which is an attribute of a composite.
# An input that may be omitted, though a required one follows it.
OptionalArray = Annotated[jax.Array | None, "optional"]
OptionalValue = Annotated[Value | None, "optional"]
# A tensor, a sequence, a map or an empty optional.
type RuntimeValue = Array | list[RuntimeValue] | dict[object, object] | None


class NodeEmitter(Protocol):
    """Appends one node of a fixed operator type, and returns its output or its `outputs` outputs.

    An input is a value, None, or an array-like, which becomes a constant. Where ONNX cannot infer
    the output type, a call passes it as `output_type`.
    """

    @overload
    def __call__(self, *inputs: object, outputs: Literal[1] = 1, **attributes: object) -> Value: ...

    @overload
    def __call__(
        self, *inputs: object, outputs: Literal[2, 3], **attributes: object
    ) -> tuple[Value, ...]: ...

    @overload
    def __call__(
        self, *inputs: object, outputs: int, **attributes: object
    ) -> Value | tuple[Value, ...]: ...


class GraphBuilder(Protocol):
    """Emits the nodes of a composite: `builder.Add(a, b)` appends an Add and returns its output.

    `graph/expansion.py` has the implementation.
    """

    def __getattr__(self, op_type: str) -> NodeEmitter: ...

    def emit_constant_like(self, number: npt.ArrayLike, value: Value) -> Value:
        """Returns `number` as a constant with the element type of `value`."""

    def emit_cast(self, value: Value, dtype: npt.DTypeLike) -> Value:
        """Returns `value` converted to `dtype`, and emits no node if it has that dtype already."""

    def get_dtype(self, value: Value) -> np.dtype:
        """Returns the dtype of `value`, which must be an input of the composite."""

    def get_constant(self, value: Value | None) -> HostArray | None:
        """Returns the content of `value` if it is a constant, or None."""

    def is_output_used(self, index: int) -> bool:
        """Returns whether the composite has an output at `index` that is read."""

    def set_dtype(self, value: Value, dtype: npt.DTypeLike) -> None:
        """Declares the dtype of an output of an internal operator."""

    def restore_input_shapes(self, subgraph: Graph) -> None:
        """Gives the inputs of `subgraph` the ranks and the static sizes that the model declares."""


class NarrowingError(errors.InvalidArgument):
    """A value does not fit its 32-bit dtype, and the caller has not enabled JAX's 64-bit mode."""


class NeedsHostError(Exception):
    """A speculative operator cannot be traced into a compiled program."""


def get_array_namespace(*arrays: object) -> ModuleType:
    """Returns `jax.numpy` if any of `arrays` is a JAX array, and `numpy` otherwise."""
    for (
        x
    ) in arrays:  # A host loop calls this for each node, and `isinstance` is slow on JAX's types.
        if type(x) is not np.ndarray and isinstance(x, jax.Array):
            return jnp
    return np


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def get_numpy_dtype(element_type: int) -> np.dtype:
    return DataType(element_type).to_numpy()


@overload
def cast_array(x: jax.Array, dtype: DTypeLike) -> jax.Array: ...
@overload
def cast_array(x: Array, dtype: DTypeLike) -> Array: ...
def cast_array(x: Array, dtype: DTypeLike) -> Array:
    """Returns `x.astype(dtype)`. For a JAX array, `dtype` follows the caller's 64-bit mode."""
    return x.astype(jax.dtypes.canonicalize_dtype(dtype) if isinstance(x, jax.Array) else dtype)


@overload
def as_scalar(x: jax.Array) -> jax.Array: ...
@overload
def as_scalar(x: Array) -> Array: ...
def as_scalar(x: Array) -> Array:
    """Reshapes `x` to rank 0 only if needed, because a TPU kernel cannot reshape a scalar."""
    return x.reshape(()) if x.ndim else x


@overload
def widen_to_float32(x: jax.Array) -> jax.Array: ...
@overload
def widen_to_float32(x: Array) -> Array: ...
def widen_to_float32(x: Array) -> Array:
    """Converts a float narrower than 32 bits to float32, for accumulation."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def check_range(x: np.ndarray, description: str) -> None:
    """Raises NarrowingError if an element of `x` is out of range in JAX's 32-bit mode.

    The minimum and maximum of a dtype mean "unbounded", as in Slice's `ends`, so they may saturate.
    """
    narrow_dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if narrow_dtype == x.dtype or x.dtype.kind not in "iuf":
        return
    get_limits: Any = np.finfo if x.dtype.kind == "f" else np.iinfo
    narrow_limits, limits = get_limits(narrow_dtype), get_limits(x.dtype)
    out_of_range = x[(x < narrow_limits.min) | (x > narrow_limits.max)]
    if (
        overflows := out_of_range[(out_of_range > limits.min + 1) & (out_of_range < limits.max - 1)]
    ).size:
        raise NarrowingError(
            f"{description} has the value {overflows[0]}, which is beyond {narrow_dtype}. "
            "Call under jax.enable_x64(True)."
        )


def to_device(x: Array) -> jax.Array:
    """Converts `x` to a JAX array. In 32-bit mode INT64_MAX saturates instead of wrapping to -1."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if dtype != x.dtype and not isinstance(x, jax.core.Tracer):
        check_range(np.asarray(x), "A tensor")
    if dtype != x.dtype and dtype.kind in "iu":
        x = x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return jnp.asarray(x, dtype)


def ensure_jax_array(x: object) -> jax.Array:
    """Returns `x` as a JAX array. It may be one already, an array-like, or symbolic sizes."""
    if isinstance(x, arrays.SizeArray):
        return arrays.to_device_array(x)
    return x if isinstance(x, jax.Array) else to_device(np.asarray(x))


def map_tensors(function: Callable[[Any], Any], value: PyTree) -> PyTree:
    """Applies `function` to each tensor in `value`. A map holds Python values, and is skipped."""
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return value if value is None or isinstance(value, dict) else function(value)


def make_zero(dtype: np.dtype) -> HostArray:
    """Returns the zero scalar of `dtype`, which is the empty string for the string dtype."""
    return np.array("", object) if dtype.kind == "O" else np.zeros((), dtype)


def select_option[K, V](attribute: str, value: K, choices: Mapping[K, V]) -> V:
    """Returns `choices[value]`, or raises a ValueError that names `attribute` and its options."""
    if value not in choices:
        raise ValueError(f"{attribute} is {value!r}, not one of {list(choices)}")
    return choices[value]


def make_index_grid(xp: ModuleType, shape: Sequence[int]) -> list[Array]:
    """Returns `xp.indices(shape, sparse=True)`, but also supports symbolic sizes."""
    new_axes = ([i for i in range(len(shape)) if i != axis] for axis in range(len(shape)))
    return list(map(xp.expand_dims, (xp.arange(n, dtype=np.int32) for n in shape), new_axes))


def to_static_ints(x: HostArray | Sequence[int]) -> tuple[int, ...]:
    """Returns `x` as static integers, such as axes. This specializes symbolic sizes."""
    return tuple(map(int, np.ravel(x)))


def normalize_axis(axis: int, rank: int, channels_last: bool = False) -> int:
    """Returns `axis` as a non-negative index, in the permuted layout if `channels_last`."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return [0, rank - 1, *range(1, rank - 1)][axis] if channels_last else int(axis) % rank


class CacheAllocator(Protocol):
    """Chooses the memory of key-value caches, which are [batch, heads, length, head size]."""

    def allocate_presents(
        self,
        pasts: Sequence[np.ndarray],
        leading_shape: tuple[int, ...],
        total_length: int,
        is_aligned: bool,
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Returns the descriptors for attention, and the presents that it is to fill.

        `is_aligned` means that every batch row ends at `total_length`.
        """

    def describe_pasts(self, pasts: Sequence[np.ndarray]) -> np.ndarray:
        """Returns a descriptor for each of `pasts`, which have the same shape."""

    def append_rows(self, pasts: Sequence[np.ndarray], rows: np.ndarray) -> list[np.ndarray]:
        """Returns each of `pasts` followed by its element of `rows`."""
