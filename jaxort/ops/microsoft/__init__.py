"""The com.microsoft operators that onnxruntime's quantizers and optimizers emit.

Most are composites of standard ONNX operators.
"""

from jaxort.ops.microsoft import (
    attention,  # noqa: F401
    block_quantized,  # noqa: F401
    external_cache,  # noqa: F401
    fused,  # noqa: F401
    generation,  # noqa: F401
    group_query_attention,  # noqa: F401
    mixture_of_experts,  # noqa: F401
    quantized,  # noqa: F401
)
