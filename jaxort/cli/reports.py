"""The result of a command, as JSON data and as text."""

import dataclasses
import math
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Report:
    data: Mapping[str, object]
    text: str
    is_success: bool = True


def to_json_number(x: float) -> float | str:
    """Returns `x` as a float, or as a string if it is NaN or infinite, which JSON lacks."""
    return float(x) if math.isfinite(x) else str(float(x))
