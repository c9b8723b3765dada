"""A jaxpr, ready to be interpreted."""

from collections.abc import Sequence

import numpy as np
from jax.extend.core import Jaxpr

from jaxort.interpreter import rules  # noqa: F401
from jaxort.interpreter.buffers import BufferPool
from jaxort.interpreter.control_flow import FRAME_RULES
from jaxort.interpreter.function import Frame
from jaxort.interpreter.kernel_calls import KernelTranslator
from jaxort.interpreter.translation import Translator
from jaxort.kernels.kernel import KERNELS
from jaxort.shapes.sizes import ShapeEnv


class InterpretedProgram:
    def __init__(self, jaxpr: Jaxpr, shape_env: ShapeEnv, pool: BufferPool) -> None:
        """Raises `NotImplementedError` if a primitive has no rule. `shape_env` must be active."""
        frame_rules = FRAME_RULES | dict.fromkeys(KERNELS, KernelTranslator(shape_env))
        self._function = Translator(frame_rules).translate_jaxpr(jaxpr)
        self._symbols, self._pool = shape_env.symbols, pool

    def run(
        self, symbol_values: Sequence[int | None], arguments: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], float]:
        """Returns the results, which may alias `arguments`, and the seconds in compiled kernels."""
        frame = Frame(self._symbols, list(symbol_values), self._pool)
        with np.errstate(all="ignore"):
            results = self._function(frame, *arguments)
        return list(map(np.asarray, results)), frame.kernel_seconds
