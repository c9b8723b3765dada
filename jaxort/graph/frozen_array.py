"""A NumPy array as an immutable, hashable value."""

import dataclasses

import jax
import numpy as np
from numpy.typing import ArrayLike


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FrozenArray:
    """An array that compares by content, for cache keys and the literals of epilogues."""

    content: bytes
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def from_array(cls, x: ArrayLike) -> "FrozenArray":
        x = np.asarray(x)
        return cls(x.tobytes(), x.dtype, x.shape)

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)
