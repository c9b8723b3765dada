"""A fused elementwise function of any number of broadcast arrays, in one pass over memory."""

from jax import Array, lax

from jaxort.kernels.elementwise import cpu
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.kernel import Kernel, PaddingRule, import_lazily


def _compute_reference(precision: lax.Precision, x: Array, epilogue: Epilogue) -> Array:
    return epilogue(x)


def _get_dynamic_sizes(x: Array, epilogue: Epilogue) -> tuple[int, ...]:
    return lax.broadcast_shapes(x.shape, *(array.shape for array in epilogue.arrays))


elementwise = Kernel(
    "elementwise",
    _compute_reference,
    cpu.apply_elementwise,
    import_lazily("elementwise.gpu:apply_elementwise"),
    import_lazily("elementwise.tpu:apply_elementwise"),
    padding=PaddingRule(_get_dynamic_sizes),
    row_arguments=(0,),
)
