"""Per-channel sliding windows: depthwise convolution and pooling."""

from jax import Array

from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.epilogue import IDENTITY, Epilogue
from jaxort.kernels.kernel import Kernel, PaddingRule, import_lazily
from jaxort.kernels.rearrange import mark_materialized
from jaxort.kernels.stencil import reference
from jaxort.kernels.window import Window
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes


def _get_dynamic_sizes(
    x: Array, *_: object, window: Window, maximum: bool = False
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    require_static("channel count", x.shape[-1:])
    return window.get_dynamic_sizes(x.shape)


def _mask_padding(
    true_sizes: tuple[DynamicSizes, DynamicSizes],
    x: Array,
    w: Array | None,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    maximum: bool = False,
) -> tuple[Array, Array | None, Array | None, Epilogue]:
    fill = reference.get_min_value(x.dtype) if maximum else 0 if zero_point is None else zero_point
    return window.mask_padding(x, true_sizes[0], fill), w, zero_point, epilogue


KERNEL = Kernel(
    "stencil",
    reference.apply_stencil,
    import_lazily("stencil.cpu:apply_stencil"),
    padding=PaddingRule(_get_dynamic_sizes, _mask_padding),
    row_arguments=(0,),
)


def compute_max_pool(config: KernelConfig, x: Array, window: Window) -> Array:
    """Returns the maximum of each window of a channels-last `x`, ignoring the padding."""
    x, window = window.trim_unused_taps(x.shape).resolve_symbolic_padding(
        mark_materialized(config, x), reference.get_min_value(x.dtype)
    )
    return KERNEL(config, x, None, None, IDENTITY, window=window, maximum=True)


def compute_sum_pool(config: KernelConfig, x: Array, window: Window, epilogue: Epilogue) -> Array:
    x, window = window.trim_unused_taps(x.shape).resolve_symbolic_padding(
        mark_materialized(config, x), 0
    )
    return KERNEL(config, x, None, None, epilogue, window=window)
