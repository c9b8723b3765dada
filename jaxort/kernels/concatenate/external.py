"""Concatenates a past outside the program, which a descriptor gives by address, with new rows.

Both are [batch, heads, length, head size]. `indices` is `arange` of the result's length, which may
be dynamic. The past is read in place at its true size, and needs no padded copy.
"""

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.addresses import view_host_memory
from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.cache_descriptors import MAX_CACHE_SIZE, read_past_descriptor
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.numpy_call import call_numpy
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes

_PREFETCH_ELEMENTS = 1024


def _concatenate_on_cpu(
    cpu: Cpu, descriptor: Array, new: Array, indices: Array, *, true_sizes: DynamicSizes = ()
) -> Array:
    batch, heads, _, head_size = new.shape
    rows = RuntimeShape((batch, heads, len(indices)), true_sizes, cpu.headroom)
    expected_length = rows.expected.extents[2]
    split_count = min(cpu.threads, pl.cdiv(expected_length * head_size, tiling.MIN_STEP_ELEMENTS))

    def run_grid_step(*refs: Ref) -> None:
        descriptor_ref, new_ref, sizes_ref, out_ref, past_ref = refs
        (batch_index, head, split), sizes = map(pl.program_id, range(3)), rows.read_sizes(sizes_ref)
        capacity, past_length = read_past_descriptor(descriptor_ref)
        split_length = loops.cdiv(past_length, split_count)
        first_row = (batch_index * sizes[1] + head) * capacity

        def copy_past_row(offset: Index) -> None:
            index = split * split_length + offset
            upcoming = past_ref[first_row + index + pl.cdiv(_PREFETCH_ELEMENTS, head_size)]
            row = pallas_cpu.prefetch(first_row + index, upcoming)
            out_ref[batch_index, head, index] = past_ref[row]

        def copy_new_row(index: Index) -> None:
            out_ref[batch_index, head, past_length + index] = new_ref[batch_index, head, index]

        @pl.when((batch_index < sizes[0]) & (head < sizes[1]))
        def copy_rows() -> None:
            count = loops.count_in_block(split, split_length, past_length)
            loops.run_loop_nest([count], copy_past_row)
            loops.run_loop_nest([(sizes[2] - past_length) * (split == 0)], copy_new_row)

    past_shape = MAX_CACHE_SIZE // head_size, head_size
    return cpu.launch_kernel(
        run_grid_step,
        jax.ShapeDtypeStruct((*rows.extents, head_size), new.dtype),
        descriptor,
        new,
        rows.operand,
        grid=(batch, heads, split_count),
        shares_blocks=True,
        scratch_shapes=[pallas_cpu.ExternalRef(past_shape, new.dtype, 0, 0)],
    )


def _concatenate_in_numpy(
    descriptor: np.ndarray, new: np.ndarray, indices: np.ndarray
) -> list[np.ndarray]:
    capacity, past_length = map(int, read_past_descriptor(descriptor))
    address, (batch, heads, _, head_size) = descriptor[:2].view(np.uint64).item(), new.shape
    past = view_host_memory(address, (batch, heads, capacity, head_size), new.dtype)[
        :, :, :past_length
    ]
    return [np.concatenate([past, new[:, :, : len(indices) - past_length]], 2)]


def _compute_reference(_: lax.Precision, descriptor: Array, new: Array, indices: Array) -> Array:
    result = jax.ShapeDtypeStruct((*new.shape[:2], indices.shape[0], new.shape[3]), new.dtype)
    return call_numpy(_concatenate_in_numpy, [result], descriptor, new, indices)[0]


def _get_dynamic_sizes(descriptor: Array, new: Array, indices: Array) -> tuple[int, ...]:
    require_static("head size", new.shape[3:])
    return *new.shape[:2], indices.shape[0]


concatenate_past = Kernel(
    "concatenate_past",
    _compute_reference,
    _concatenate_on_cpu,
    padding=PaddingRule(_get_dynamic_sizes),
)
