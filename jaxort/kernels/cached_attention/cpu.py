"""Cached attention on the CPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops
from jaxort.kernels.backends import Cpu, UnsupportedError
from jaxort.kernels.cached_attention import decode, prefill
from jaxort.kernels.cached_attention.heads import CacheRows, Head, HeadCache
from jaxort.kernels.cached_attention.operands import AttentionSpec, Rotary
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes
from jaxort.typing import PyTree


class CacheAccess(NamedTuple):
    """How a kernel reaches the cache.

    `open_head` takes the true sizes, the batch index, the key head, and the references for
    `operands`, `results` and `external_refs`. It returns the head's cache, and whether it is valid.
    """

    operands: PyTree
    results: Sequence[jax.ShapeDtypeStruct]
    external_refs: Sequence[pallas_cpu.ExternalRef]
    open_head: Callable[..., tuple[HeadCache, Array | bool]]


def compute_attention(
    cpu: Cpu,
    query: Array,
    key: Array | None,
    value: Array | None,
    past: tuple[Array, Array] | None,
    spans: Array,
    key_indices: Array,
    rotary: Rotary | None,
    *,
    spec: AttentionSpec,
    true_sizes: DynamicSizes = (),
) -> Sequence[Array]:
    (batch, token_count, _), (capacity,) = query.shape, key_indices.shape

    def select_rows(refs: Sequence[Ref], head: Index) -> CacheRows:
        flat_refs = [ref.reshape(ref.size // spec.head_size, spec.head_size) for ref in refs]
        return CacheRows(flat_refs, head * refs[0].shape[2])

    def open_head(
        sizes: Sequence[Index],
        batch_index: Array,
        kv_head: Array,
        operand_refs: tuple[Sequence[Ref] | None, Ref],
        present_refs: Sequence[Ref],
        _: Sequence[Ref],
    ) -> tuple[HeadCache, bool]:
        (past_refs, spans_ref), head = operand_refs, batch_index * spec.kv_heads + kv_head
        end = loops.min_index(loops.max_index(spans_ref[batch_index, 1], 0), sizes[2])
        start = loops.min_index(loops.max_index(spans_ref[batch_index, 0], 0), end)
        rows = select_rows(past_refs or present_refs, head), select_rows(present_refs, head)
        return HeadCache(*rows, start, end, start, sizes[2]), True

    present = jax.ShapeDtypeStruct((batch, spec.kv_heads, capacity, spec.head_size), np.float32)
    access = CacheAccess((past, spans), (present, present), (), open_head)
    shape = RuntimeShape((batch, token_count, capacity), true_sizes)
    return launch_attention(cpu, (query, key, value, rotary), access, shape, spec)


def launch_attention(
    cpu: Cpu,
    inputs: tuple[Array, Array | None, Array | None, Rotary | None],
    access: CacheAccess,
    shape: RuntimeShape,
    spec: AttentionSpec,
) -> Sequence[Array]:
    """Returns the output, and then `access.results`. `shape` starts with the batch and tokens."""
    if inputs[0].dtype != np.float32:
        raise UnsupportedError(f"cached attention requires float32, not {inputs[0].dtype}")
    (batch, token_count, *_), lanes = shape.extents, cpu.target.lanes
    has_few_rows = token_count == 1 or token_count * spec.group_size < lanes
    algorithm = decode if has_few_rows and spec.head_size % lanes == 0 else prefill
    schedule = algorithm.plan_attention(cpu, spec, batch, token_count)
    operands, operand_tree = jax.tree.flatten((access.operands, inputs, shape.operand))

    def run_grid_step(*refs: Ref) -> None:
        remaining = iter(refs)
        operand_refs, (out_ref,), result_refs, scratch_refs, external_refs = (
            [next(remaining) for _ in group]
            for group in (operands, [0], access.results, schedule.scratch, access.external_refs)
        )
        cache_refs, input_refs, sizes_ref = jax.tree.unflatten(operand_tree, operand_refs)
        sizes, (batch_index, kv_head, step) = (
            shape.read_sizes(sizes_ref),
            map(pl.program_id, range(3)),
        )
        cache, is_valid = access.open_head(
            sizes, batch_index, kv_head, cache_refs, result_refs, external_refs
        )
        head = Head(spec, batch_index, kv_head, sizes[1] * spec.group_size, cache, *input_refs)
        pl.when((batch_index < sizes[0]) & is_valid)(
            lambda: schedule.run_step(head, step, out_ref, scratch_refs)
        )

    result, *cache_results = cpu.launch_kernel(
        run_grid_step,
        (schedule.result, *access.results),
        *operands,
        grid=(batch, spec.kv_heads, schedule.steps_per_head),
        shares_blocks=True,
        scratch_shapes=[
            *(pl.ANY(each, np.float32) for each in schedule.scratch),
            *access.external_refs,
        ],
    )
    return schedule.finish(result), *cache_results
