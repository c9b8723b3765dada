"""One program for a range of shapes: traced with symbolic sizes, and run on padded arrays."""

from jaxort.shapes import (
    compute_rules,  # noqa: F401
    data_movement_rules,  # noqa: F401
)
