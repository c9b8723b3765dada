"""Elementwise functions that a kernel applies to its result before storing it."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxort.kernels.backends import Backend, UnsupportedError

# In any Pallas kernel, a stage needs no derivative and no guard against XLA's simplifications. On
# Mosaic GPU, division is also approximate, and rounding is slow.
type KernelKind = Literal["pallas", "mosaic_gpu"]


class SpecializableStage(abc.ABC):
    """A stage that emits different code inside a kernel."""

    @abc.abstractmethod
    def __call__(self, *arrays: Array) -> Array: ...

    @abc.abstractmethod
    def specialize_for(self, kind: KernelKind) -> "SpecializableStage": ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Computes `y = function(y, *operands)` for each stage in turn.

    The functions are hashable and capture no array, so that equal epilogues share their code.
    The operands broadcast against `y` as in NumPy.
    """

    functions: tuple[Callable[..., Array], ...] = dataclasses.field(
        default=(), metadata={"static": True}
    )
    operands: tuple[tuple[Any, ...], ...] = ()

    @classmethod
    def from_function(cls, function: Callable[..., Array], *operands: ArrayLike) -> "Epilogue":
        return cls((function,), (tuple(map(jnp.asarray, operands)),))

    def __add__(self, other: "Epilogue") -> "Epilogue":
        return Epilogue(self.functions + other.functions, self.operands + other.operands)

    def __getitem__(self, stages: slice) -> "Epilogue":
        return Epilogue(self.functions[stages], self.operands[stages])

    def __call__(self, y: Array) -> Array:
        for function, operands in zip(self.functions, self.operands, strict=True):
            y = function(y, *operands)
        return y

    @property
    def arrays(self) -> list[Array]:
        return jax.tree.leaves(self)

    def apply_in_kernel(
        self, y: Array, arrays: Sequence[Array], kind: KernelKind = "pallas"
    ) -> Array:
        """Applies the stages to a kernel's tile of `y`, with the matching tiles of the operands."""
        return _apply_in_kernel(jax.tree.structure(self), y, arrays, kind)

    def infer_lowered_dtype(self, dtype: np.dtype, backend: Backend) -> np.dtype | None:
        """Returns the result's dtype for a `y` of `dtype`, or None if it cannot be lowered."""
        dtypes = tuple(x.dtype for x in self.arrays)
        return _infer_lowered_dtype(
            jax.tree.structure(self), np.dtype(dtype), dtypes, backend, jax.enable_x64.value
        )

    def require_fusible_prefix(
        self, x: Array, backend: Backend
    ) -> tuple["Epilogue", jax.ShapeDtypeStruct, "Epilogue"]:
        """Like `split_fusible`, but raises `UnsupportedError` unless the first stage is fusible."""
        shape = np.broadcast_shapes(x.shape, *(array.shape for array in self[:1].arrays))
        fused, result, unfused = self.split_fusible(jax.ShapeDtypeStruct(shape, x.dtype), backend)
        if not fused.functions:
            raise UnsupportedError("the function has a primitive or type with no lowering")
        return fused, result, unfused

    def split_fusible(
        self, y: jax.ShapeDtypeStruct, backend: Backend
    ) -> tuple["Epilogue", jax.ShapeDtypeStruct, "Epilogue"]:
        """Returns the stages that a kernel can fuse after `y`, their result type, and the rest."""
        for count in range(len(self.functions), 0, -1):
            fused = self[:count]
            keeps_shape = np.broadcast_shapes(y.shape, *(x.shape for x in fused.arrays)) == y.shape
            is_32_bit = all(x.dtype.itemsize <= 4 for x in fused.arrays)
            if (
                keeps_shape
                and is_32_bit
                and (dtype := fused.infer_lowered_dtype(y.dtype, backend)) is not None
            ):
                return fused, jax.ShapeDtypeStruct(y.shape, dtype), self[count:]
        return IDENTITY, y, self


IDENTITY = Epilogue()


def apply_zero_point_correction(total: Array, zero_point: Array, sums: Array) -> Array:
    """The stage that subtracts a zero point's contribution from integer accumulators."""
    return total - zero_point * sums


def _apply_in_kernel(
    structure: jax.tree_util.PyTreeDef,
    y: Array,
    arrays: Sequence[Array],
    kind: KernelKind = "pallas",
) -> Array:
    epilogue = structure.unflatten(arrays)
    functions = tuple(
        stage.specialize_for(kind) if isinstance(stage, SpecializableStage) else stage
        for stage in epilogue.functions
    )
    return Epilogue(functions, epilogue.operands)(y)


@functools.lru_cache(maxsize=1024)
def _infer_lowered_dtype(
    structure: jax.tree_util.PyTreeDef,
    dtype: np.dtype,
    dtypes: tuple[np.dtype, ...],
    backend: Backend,
    x64: bool,
) -> np.dtype | None:
    del x64  # Part of the cache's key only.
    scalars = [jax.ShapeDtypeStruct((), each) for each in dtypes]
    row = jax.ShapeDtypeStruct((16,), dtype)
    jaxpr: Any = jax.make_jaxpr(functools.partial(_apply_in_kernel, structure))(row, scalars)
    # A kernel is traced with 64-bit types only if an operand has one.
    max_itemsize = max(4, *(each.itemsize for each in (dtype, *dtypes)))
    intermediates = [v.aval for eqn in jaxpr.eqns for v in eqn.outvars if not v.aval.weak_type]
    if any(x.dtype.itemsize > max_itemsize for x in intermediates) or not backend.can_lower(jaxpr):
        return None
    return jaxpr.out_avals[0].dtype
