"""The default cases. A family is a function that has the name of a category and yields its cases.

Its argument `select_size(small, large)` returns the value for the requested size.
"""

from collections.abc import Callable, Iterator
from typing import Any

from jaxort.opperf.cases import Case

SizeSelector = Callable[[Any, Any], Any]
Cases = Iterator[Case]
Family = Callable[[SizeSelector], Cases]

FAMILIES: dict[str, Family] = {}


def register_family(function: Family) -> Family:
    FAMILIES[function.__name__] = function
    return function


def with_microsoft_domain(names: str) -> str:
    return " ".join(f"com.microsoft.{name}" for name in names.split())
