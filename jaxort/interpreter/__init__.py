"""Runs a jaxpr with symbolic sizes at their true values, without XLA.

Primitives run in NumPy. A kernel runs as its reference implementation until that has taken long
enough to justify compiling it, which a background thread then does. So a call waits for a
compiler only where that is faster than the reference, and one trace serves every shape that
satisfies its guards.
"""

from typing import TYPE_CHECKING

from jaxort import lazy_imports
from jaxort.interpreter.buffers import BufferPool

if TYPE_CHECKING:
    from jaxort.interpreter.program import InterpretedProgram
else:
    __getattr__ = lazy_imports.create_attribute_getter(
        __name__, InterpretedProgram="jaxort.interpreter.program:InterpretedProgram"
    )

__all__ = ["BufferPool", "InterpretedProgram"]
