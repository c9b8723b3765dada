"""What each lax primitive computes, in NumPy. Importing a module registers its rules."""

from jaxort.interpreter.rules import (  # noqa: F401
    contractions,
    data_movement,
    elementwise,
    reductions,
)
