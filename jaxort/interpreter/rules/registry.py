"""The table of NumPy rules, by the name of their lax primitive."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Rule(NamedTuple):
    """
    Attributes:
        function: Takes the primitive's operands, and its parameters as keywords.
        computes: Whether it does arithmetic, so that narrow dtypes have to be widened for it.
        needs_whole_bytes: Whether it is wrong for dtypes that NumPy stores unpacked, such as int4.
    """

    function: Callable[..., Any]
    computes: bool
    needs_whole_bytes: bool


RULES: dict[str, Rule] = {}


def is_narrow(dtype: np.dtype) -> bool:
    """Whether NumPy computes in `dtype` slowly, or not at all."""
    return dtype == np.float16 or dtype.type.__module__ != "numpy"


def register_rule[F: Callable[..., Any]](
    *names: str, computes: bool = False, needs_whole_bytes: bool = False
) -> Callable[[F], F]:
    def register_function(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, computes, needs_whole_bytes)))
        return function

    return register_function
