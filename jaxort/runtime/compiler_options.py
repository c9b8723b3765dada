"""XLA's options for a session, and for each of its programs on a GPU."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxort.cuda import graphs

# The operations that XLA compiles much better with autotuning, or without determinism.
_TUNABLE = re.compile(r"stablehlo\.(convolution|dot_general|scatter)")
# XLA would concatenate the weights of matmuls that share an operand, on every call.
_WITHOUT_DOT_MERGING = {"xla_gpu_dot_merger_threshold_mb": 0}
# XLA pads every dimension of a matmul with a kernel of its own, though only the minor ones matter.
_WITHOUT_PADDING = {"xla_disable_hlo_passes": "cublas-pad-for-gemms"}
_TENSOR_CORE_ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class CompilerOptions:
    """The options of the initial executable, and of the autotuned one that replaces it, if any."""

    initial: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tuned: Mapping[str, Any] | None = None

    def specialize_for_gpu(self, stablehlo: str, *, is_captured: bool) -> "CompilerOptions":
        """Returns the options for one module, which `is_captured` if it runs as a CUDA graph."""
        common: dict[str, Any] = dict(_WITHOUT_DOT_MERGING)
        if _has_only_aligned_matmuls(stablehlo):
            common |= _WITHOUT_PADDING
        if is_captured:
            common |= graphs.COMPILER_OPTIONS
        if self.tuned is None or not _TUNABLE.search(stablehlo):
            return CompilerOptions({**self.initial, **common})
        return CompilerOptions({**self.initial, **common}, {**self.tuned, **common})


def _has_only_aligned_matmuls(stablehlo: str) -> bool:
    """Whether each matmul is of 16- or 32-bit floats, with aligned minor dimensions."""
    signatures = "".join(re.findall(r"stablehlo\.dot_general.* : (.*)", stablehlo))
    return all(
        dtype in ("f16", "bf16", "f32") and int(minor or 1) % _TENSOR_CORE_ALIGNMENT == 0
        for minor, dtype in re.findall(r"tensor<(?:(\d+)x)*(\w+)>", signatures)
    )
