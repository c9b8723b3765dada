"""Cached attention on a cache outside the program, which a descriptor gives by address.

The program's shapes then do not depend on the cache's length, and the present can be the caller's
own memory. `ends` is [batch], the index in the cache after each row's new tokens.

The results are the attention output, and `status` combined with this call's `CacheStatus`. Passing
the status from layer to layer also keeps each call from being eliminated as dead code.
"""

import enum
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.addresses import view_host_memory
from jaxort.kernels import loops
from jaxort.kernels.backends import Cpu
from jaxort.kernels.cache_descriptors import (
    ADDRESS_WORDS,
    DESCRIPTOR_SIZE,
    MAX_CACHE_SIZE,
    CacheLayout,
)
from jaxort.kernels.cached_attention.cpu import CacheAccess, launch_attention
from jaxort.kernels.cached_attention.heads import CacheRows, HeadCache
from jaxort.kernels.cached_attention.operands import AttentionSpec, Rotary
from jaxort.kernels.kernel import Kernel, PaddingRule
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.numpy_call import call_numpy
from jaxort.kernels.rotary import rotate_pairs
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.dynamic_padder import require_static
from jaxort.shapes.padding import DynamicSizes

_REFERENCE_TOKENS = 256  # The reference computes the scores of this many tokens at a time.


class CacheStatus(enum.IntFlag):
    INVALID_START = 1  # The new tokens start after the past's end, or before `min_start`.
    INVALID_POSITION = 2  # A position is beyond the rotary tables.
    INVALID_HEAD_SIZE = 4


def _locate_tokens(
    spec: AttentionSpec,
    layout: CacheLayout,
    end: Index,
    token_count: Index,
    position_count: Index | None,
) -> tuple[Index, Index]:
    """Returns the index in the cache of the first new token, and a `CacheStatus`."""
    start = loops.max_index(end - token_count, 0)
    is_invalid = (start > layout.past_length) | (start < layout.min_start)
    status = CacheStatus.INVALID_START.value * is_invalid
    status += CacheStatus.INVALID_HEAD_SIZE.value * (layout.head_size != spec.head_size)
    if position_count is not None:
        status += CacheStatus.INVALID_POSITION.value * (start + token_count > position_count)
    return start, status


def _compute_on_cpu(
    cpu: Cpu,
    query: Array,
    key: Array | None,
    value: Array | None,
    descriptor: Array,
    ends: Array,
    status: Array,
    rotary: Rotary | None,
    *,
    spec: AttentionSpec,
    true_sizes: DynamicSizes = (),
) -> Sequence[Array]:
    def open_head(
        sizes: Sequence[Index],
        batch_index: Array,
        kv_head: Array,
        operand_refs: Sequence[Ref],
        result_refs: Sequence[Ref],
        cache_refs: Sequence[Ref],
    ) -> tuple[HeadCache, Array | bool]:
        (descriptor_ref, ends_ref, status_ref), (batch, token_count, positions) = (
            operand_refs,
            sizes,
        )
        layout = CacheLayout(*(descriptor_ref[i] for i in range(ADDRESS_WORDS, DESCRIPTOR_SIZE)))

        def locate_tokens(row: Index) -> tuple[Index, Index]:
            return _locate_tokens(spec, layout, ends_ref[row], token_count, rotary and positions)

        @pl.when(batch_index + kv_head + pl.program_id(2) == 0)
        def write_status() -> None:
            result_refs[0][0] = loops.run_loop(
                batch, lambda row, status: status | jnp.int32(locate_tokens(row)[1]), status_ref[0]
            )

        (start, row_status), end = locate_tokens(batch_index), ends_ref[batch_index]
        head, is_copied = batch_index * spec.kv_heads + kv_head, 1 - layout.is_in_place
        past = CacheRows(cache_refs[:2], head * layout.past_capacity)
        present = CacheRows(cache_refs[2:], head * layout.present_capacity)
        copied = is_copied * start, is_copied * layout.present_length
        return HeadCache(past, present, start, end, *copied), row_status == 0

    rows = MAX_CACHE_SIZE // spec.head_size, spec.head_size
    access = CacheAccess(
        (descriptor, ends, status),
        [jax.ShapeDtypeStruct(status.shape, status.dtype)],
        [pallas_cpu.ExternalRef(rows, np.dtype(np.float32), 0, 8 * i) for i in range(4)],
        open_head,
    )
    shape = RuntimeShape((*query.shape[:2], rotary.cos.shape[0] if rotary else 1), true_sizes)
    return launch_attention(cpu, (query, key, value, rotary), access, shape, spec)


def _compute_in_numpy(
    spec: AttentionSpec,
    query: np.ndarray,
    key: np.ndarray | None,
    value: np.ndarray | None,
    descriptor: np.ndarray,
    ends: np.ndarray,
    status: np.ndarray,
    rotary: Rotary | None,
) -> tuple[np.ndarray, np.ndarray]:
    layout, (batch, token_count, _) = (
        CacheLayout(*descriptor[ADDRESS_WORDS:].tolist()),
        query.shape,
    )
    addresses = descriptor[:ADDRESS_WORDS].view(np.uint64).tolist()
    capacities = [layout.past_capacity] * 2 + [layout.present_capacity] * 2
    caches = [
        view_host_memory(
            address,
            (batch, spec.kv_heads, int(capacity), int(layout.head_size)),
            np.dtype(np.float32),
        )
        for address, capacity in zip(addresses, capacities, strict=True)
    ]
    packed = query if key is None or value is None else np.concatenate([query, key, value], 2)
    heads = packed.reshape(batch, token_count, spec.heads + 2 * spec.kv_heads, spec.head_size)
    y = np.zeros((batch, token_count, spec.kv_heads, spec.group_size, spec.head_size), np.float32)
    for row, end in enumerate(ends.tolist()):
        start, row_status = _locate_tokens(
            spec, layout, end, token_count, rotary and len(rotary.cos)
        )
        if (status := status | row_status).any():
            break
        q, k, v = np.split(heads[row].swapaxes(0, 1), [spec.heads, spec.heads + spec.kv_heads])
        if rotary:
            cos, sin = (x[start : start + token_count].astype(np.float32) for x in rotary[:2])
            q, k = (rotate_pairs(x, cos, sin, spec.is_interleaved) for x in (q, k))
        for past, present, new in zip(caches[:2], caches[2:], (k, v), strict=True):
            if not layout.is_in_place:
                present[row, :, :start] = past[row, :, :start]
                present[row, :, end : layout.present_length] = 0
            present[row, :, start:end] = new[:, : end - start]
        keys, values = (present[row, :, None, :end] for present in caches[2:])
        q = q.reshape(spec.kv_heads, spec.group_size, token_count, spec.head_size) * spec.scale
        for first in range(0, token_count, _REFERENCE_TOKENS):
            tokens = slice(first, first + _REFERENCE_TOKENS)
            distances = np.arange(token_count)[tokens, None] + start - np.arange(end)
            is_attended = (distances >= 0) & (distances < (spec.window_size or np.inf))
            scores = np.where(is_attended, q[:, :, tokens] @ keys.mT, -np.inf)
            weights = np.exp(scores - scores.max(3, keepdims=True, initial=np.finfo(q.dtype).min))
            totals = (weights @ values) / np.maximum(weights.sum(3, keepdims=True), 1)
            y[row, tokens] = totals.transpose(2, 0, 1, 3)
    return y.reshape(batch, token_count, spec.heads * spec.head_size), status


def _compute_reference(_: lax.Precision, *arguments: Array, spec: AttentionSpec) -> Sequence[Array]:
    """No lax primitive reads memory by address."""
    output_shape = *arguments[0].shape[:2], spec.heads * spec.head_size
    types = jax.ShapeDtypeStruct(output_shape, jnp.float32), jax.ShapeDtypeStruct((1,), jnp.int32)
    return call_numpy(functools.partial(_compute_in_numpy, spec), types, *arguments)


def _get_dynamic_sizes(query: Array, *rest: Array | Rotary | None, **_: object) -> tuple[int, ...]:
    rotary = rest[-1]
    tables = rotary[:2] if isinstance(rotary, Rotary) else ()
    require_static("rotary dimension", [x.shape[1] for x in tables])
    return *query.shape[:2], tables[0].shape[0] if tables else 1


external_cached_attention = Kernel(
    "external_cached_attention",
    _compute_reference,
    _compute_on_cpu,
    padding=PaddingRule(_get_dynamic_sizes),
)
