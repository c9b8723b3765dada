"""A CPU back end for Pallas: jaxpr to LLVM IR to an XLA custom call."""

from typing import TYPE_CHECKING

from jaxort import lazy_imports
from jaxort.pallas_cpu.codegen.builder import UnsupportedError
from jaxort.pallas_cpu.codegen.targets import Target, detect_host_features, get_requested_target
from jaxort.pallas_cpu.ffi.runtime import (
    LoadedKernel,
    collect_kernels,
    get_host_target,
    get_host_thread_count,
    override_host,
    run_kernel,
)

if TYPE_CHECKING:
    from jaxort.pallas_cpu.call import pallas_call
    from jaxort.pallas_cpu.lowering.core import can_lower
    from jaxort.pallas_cpu.lowering.dot import GROUPED_DIMENSIONS, MATMUL_DIMENSIONS
    from jaxort.pallas_cpu.lowering.program import MAX_ARRAY_SIZE, ExternalRef
    from jaxort.pallas_cpu.primitives import prefetch
else:  # Loading a compiled kernel needs neither Pallas nor the lowering rules.
    __getattr__ = lazy_imports.create_attribute_getter(
        __name__,
        pallas_call="jaxort.pallas_cpu.call:pallas_call",
        can_lower="jaxort.pallas_cpu.lowering.core:can_lower",
        GROUPED_DIMENSIONS="jaxort.pallas_cpu.lowering.dot:GROUPED_DIMENSIONS",
        MATMUL_DIMENSIONS="jaxort.pallas_cpu.lowering.dot:MATMUL_DIMENSIONS",
        MAX_ARRAY_SIZE="jaxort.pallas_cpu.lowering.program:MAX_ARRAY_SIZE",
        ExternalRef="jaxort.pallas_cpu.lowering.program:ExternalRef",
        prefetch="jaxort.pallas_cpu.primitives:prefetch",
    )

__all__ = [
    "GROUPED_DIMENSIONS",
    "MATMUL_DIMENSIONS",
    "MAX_ARRAY_SIZE",
    "ExternalRef",
    "LoadedKernel",
    "Target",
    "UnsupportedError",
    "can_lower",
    "collect_kernels",
    "detect_host_features",
    "get_host_target",
    "get_host_thread_count",
    "get_requested_target",
    "override_host",
    "pallas_call",
    "prefetch",
    "run_kernel",
]
