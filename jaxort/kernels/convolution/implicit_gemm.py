"""Lowers an integer convolution to the implicit GEMM that the GPU and TPU kernels compute.

Images become [planes, rows, depth]. A plane is a position on the leading spatial axes. The kernel
slides the window over those axes itself, by reading a different plane for each tap. The rows run
over the remaining spatial axes and then the batch, and the taps along those axes are copied into
the depth beforehand (im2col). A large batch fills the rows by itself, and then nothing is copied.

Every convolution moves the batch axis after the spatial axes in this way, so XLA cancels the
transposes between consecutive convolutions.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxort.kernels import operands
from jaxort.kernels.backends import Backend, UnsupportedError
from jaxort.kernels.convolution import weights
from jaxort.kernels.convolution.weights import Weights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Index, divmod_index
from jaxort.kernels.window import Window

_COPY_COST = 8  # The cost of a byte that XLA copies, relative to one that a kernel reads.


@dataclasses.dataclass(frozen=True)
class Alignment:
    """The multiples of `rows`, `depth` and `columns` that a kernel needs, and its strip height."""

    rows: int
    strip: int
    depth: int
    columns: int


@dataclasses.dataclass(frozen=True)
class PlaneTraversal:
    """The window over the leading spatial axes, whose input sizes are `sizes`."""

    window: Window
    sizes: tuple[int, ...]

    @property
    def tap_count(self) -> int:
        return math.prod(self.window.shape)

    def get_input_plane(self, plane: Index, tap: Index) -> tuple[Array, bool | Array]:
        """Returns the input plane that output `plane` reads at `tap`, and whether it exists."""
        window, source, stride = self.window, jnp.int32(0), 1
        is_inside: bool | Array = True
        counts = window.get_output_shape((1, *self.sizes, 1))[1:]
        for axis in reversed(range(len(self.sizes))):
            (plane, i), (tap, j) = (
                divmod_index(plane, counts[axis]),
                divmod_index(tap, window.shape[axis]),
            )
            coordinate = (
                i * window.strides[axis] + j * window.dilations[axis] - window.padding[axis][0]
            )
            if any(window.padding[axis]):
                is_inside &= (coordinate >= 0) & (coordinate < self.sizes[axis])
            source, stride = source + coordinate * stride, stride * self.sizes[axis]
        return source, is_inside


@dataclasses.dataclass(frozen=True)
class ImplicitGemm:
    """The operands and the result type of an implicit GEMM.

    Attributes:
        x: int8 [input planes, rows, depth].
        w: int8 [columns, taps * depth].
        fill: The int8 value of `x` outside the image.
        epilogue: Maps the int32 accumulator to `result`. Its arrays have three axes, each of full
            size or size 1.
        result: [planes, rows, columns].
    """

    traversal: PlaneTraversal
    x: Array
    w: Array
    fill: Array
    epilogue: Epilogue
    result: jax.ShapeDtypeStruct


def compute_convolution[Device: Backend](
    machine: Device,
    alignment: Alignment,
    run_gemm: Callable[[Device, ImplicitGemm], Array],
    x: Array,
    w: Weights,
    zero_point: Array | None,
    epilogue: Epilogue,
    window: Window,
    groups: int,
) -> Array:
    """Computes the convolution by calling `run_gemm` on an `ImplicitGemm`."""
    if zero_point is None or groups > 1:
        raise UnsupportedError(
            f"the kernel requires integers and 1 group, not {x.dtype} and {groups}"
        )
    w = weights.pack_rows(w)
    x, fill = weights.to_signed(x), weights.to_signed(zero_point)
    positions = window.get_output_shape(x.shape) if window.shape else x.shape[:-1]
    shape = (*positions, w.shape[0])
    fused, result, unfused = _add_zero_point_correction(epilogue, fill, w.sums).split_fusible(
        jax.ShapeDtypeStruct(shape, np.int32), machine
    )

    def move_batch_axis(array: Array) -> Array:
        array = jnp.expand_dims(array, range(len(shape) - array.ndim))
        return jnp.moveaxis(array, 0, -2) if window.shape else array

    transposed_shape = jax.eval_shape(move_batch_axis, result).shape
    plane_rank = min(
        range(len(window.shape) + 1),
        key=lambda n: _estimate_traffic(alignment, transposed_shape, w, window, n),
    )
    planes, rows, columns = (
        math.prod(transposed_shape[:plane_rank]),
        math.prod(transposed_shape[plane_rank:-1]),
        shape[-1],
    )
    traversal = PlaneTraversal(window[:plane_rank], x.shape[1 : 1 + plane_rank])
    x = move_batch_axis(
        (Window.make_pointwise(plane_rank) + window[plane_rank:]).extract_patches(x, fill)
    )
    x = pad_to_multiples(x.reshape(-1, rows, x.shape[-1]), 1, alignment.rows, alignment.depth)
    matrix = pad_to_multiples(
        w.data.reshape(columns, traversal.tap_count, -1), alignment.columns, 1, alignment.depth
    )

    def reshape_operand(array: Array) -> Array:
        array = operands.collapse_axes(
            move_batch_axis(array), transposed_shape, (len(transposed_shape) - 1, 1)
        )
        by_row, by_column = (n > 1 for n in array.shape)
        array = array.reshape(planes if by_row else 1, -1, array.shape[1])
        return pad_to_multiples(
            array, 1, alignment.rows if by_row else 1, alignment.columns if by_column else 1
        )

    is_unsigned = result.dtype == np.uint8
    y = run_gemm(
        machine,
        ImplicitGemm(
            traversal,
            x,
            matrix.reshape(len(matrix), -1),
            fill,
            jax.tree.map(reshape_operand, _convert_to_int8_io(fused)),
            jax.ShapeDtypeStruct(
                (planes, x.shape[1], len(matrix)), np.int8 if is_unsigned else result.dtype
            ),
        ),
    )
    y = y[:, :rows, :columns].reshape(transposed_shape)
    y = jnp.moveaxis(y, -2, 0) if window.shape else y
    return unfused(weights.to_unsigned(y) if is_unsigned else y)


def pad_to_multiples(x: Array, *multiples: int) -> Array:
    return jnp.pad(x, [(0, -n % multiple) for n, multiple in zip(x.shape, multiples, strict=True)])


def _add_zero_point_correction(
    epilogue: Epilogue, zero_point: Array, weight_sums: Array
) -> Epilogue:
    """Prepends the zero-point correction to `epilogue`, folded into its bias if it has one."""
    offset = -zero_point.astype(np.int32) * weight_sums
    if epilogue.functions[:1] == (jnp.add,) and epilogue.arrays[0].dtype == np.int32:
        offset, epilogue = offset + epilogue.arrays[0], epilogue[1:]
    return Epilogue.from_function(jnp.add, offset) + epilogue


def _convert_to_int8_io(epilogue: Epilogue) -> Epilogue:
    """Makes `epilogue` load and store int8 for uint8, so that no layer needs a shifting pass."""
    are_unsigned = [x.dtype == np.uint8 for x in epilogue.arrays]

    def apply_stages(y: Array, *arrays: Array) -> Array:
        restored = [
            (x.astype(np.int32) + 128).astype(np.uint8) if is_unsigned else x
            for x, is_unsigned in zip(arrays, are_unsigned, strict=True)
        ]
        y = epilogue.apply_in_kernel(y, restored)
        return (y.astype(np.int32) - 128).astype(np.int8) if y.dtype == np.uint8 else y

    return Epilogue.from_function(apply_stages, *map(weights.to_signed, epilogue.arrays))


def _estimate_traffic(
    alignment: Alignment,
    transposed_shape: tuple[int, ...],
    w: weights.RowMajorWeights,
    window: Window,
    plane_rank: int,
) -> float:
    """Estimates the bytes transferred if the kernel slides over `plane_rank` leading axes."""
    planes, rows = (
        math.prod(transposed_shape[:plane_rank]),
        math.prod(transposed_shape[plane_rank:-1]),
    )
    if plane_rank and rows % alignment.rows:
        return math.inf
    depth = w.shape[1] * math.prod(window.shape[plane_rank:])
    is_copied = depth % alignment.depth or not window[plane_rank:].is_pointwise
    depth += -depth % alignment.depth
    read = (
        (rows + -rows % alignment.strip)
        * math.prod(window.shape[:plane_rank])
        * max(2, transposed_shape[-1] / 64)
    )
    copied = rows * math.prod(window.strides[:plane_rank]) * _COPY_COST if is_copied else 0
    return planes * depth * (read + copied)
