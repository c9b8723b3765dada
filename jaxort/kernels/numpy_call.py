"""A primitive that calls a NumPy function, for a reference that lax cannot express."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxort.typing import PyTree


def call_numpy(
    function: Callable[..., Sequence[np.ndarray]],
    result_types: Sequence[jax.ShapeDtypeStruct],
    *arguments: PyTree,
) -> list[jax.Array]:
    """Like `jax.pure_callback`, but the interpreter calls `function` without involving JAX."""
    leaves, tree = jax.tree.flatten(arguments)
    return numpy_call_p.bind(
        *leaves,
        function=lambda *leaves: function(*jax.tree.unflatten(tree, map(np.asarray, leaves))),
        types=tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in result_types),
    )


numpy_call_p = Primitive("numpy_call")
numpy_call_p.multiple_results = True
numpy_call_p.def_abstract_eval(lambda *_, function, types: types)
mlir.register_lowering(
    numpy_call_p,
    mlir.lower_fun(lambda *leaves, function, types: jax.pure_callback(function, types, *leaves)),
)
