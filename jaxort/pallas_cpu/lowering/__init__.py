"""Lowers the jaxpr of a Pallas kernel to LLVM IR, with one rule per primitive."""

from jaxort.pallas_cpu.lowering import (
    array_rules,  # noqa: F401
    control_flow_rules,  # noqa: F401
)
