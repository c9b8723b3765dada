"""The `pallas_call` wrapper that the TPU kernels share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxort.kernels import operands
from jaxort.kernels.backends import Tpu
from jaxort.kernels.loops import Ref

_SCALAR_SPEC = pl.BlockSpec(memory_space=pltpu.SMEM)


@dataclasses.dataclass(frozen=True)
class BroadcastOperand:
    """The kernel's reference to an array that broadcasts against the result, and its dtype."""

    ref: Ref
    dtype: np.dtype

    def read_block(self) -> Array:
        return (self.ref[0] if self.ref.ndim == 1 else self.ref[...]).astype(self.dtype)


def launch_kernel(
    tpu: Tpu,
    kernel: Callable[..., None],
    result: jax.ShapeDtypeStruct,
    spec: pl.BlockSpec,
    blocked: Sequence[tuple[Array, pl.BlockSpec]],
    broadcast: Sequence[Array],
    *,
    grid: tuple[int, ...],
    name: str,
    scratch: Sequence[Any] = (),
) -> Array:
    """Runs `kernel(*blocked, broadcast, result, *scratch)` over `grid`.

    Grid axes that revisit an output block must come last.
    """

    def run_grid_step(blocked_refs: Sequence[Ref], refs: Sequence[Ref], *rest: Ref) -> None:
        broadcast_operands = [
            BroadcastOperand(ref, x.dtype) for ref, x in zip(refs, broadcast, strict=True)
        ]
        kernel(*blocked_refs, broadcast_operands, *rest)

    # SMEM holds only 32-bit words.
    arrays = [_to_smem_word(x) if x.size == 1 else x for x in broadcast]
    specs = [
        _SCALAR_SPEC if x.size == 1 else block_spec
        for x, block_spec in zip(broadcast, operands.make_block_specs(broadcast, spec), strict=True)
    ]
    semantics = ("parallel",) * result.ndim + ("arbitrary",) * (len(grid) - result.ndim)
    with jax.enable_x64(False):
        return pl.pallas_call(
            run_grid_step,
            result,
            grid=grid,
            in_specs=([block_spec for _, block_spec in blocked], specs),
            out_specs=spec,
            scratch_shapes=scratch,
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            interpret=tpu.interpret,
            name=name,
        )([x for x, _ in blocked], arrays)


def _to_smem_word(x: Array) -> Array:
    return x.reshape(1).astype(np.int32 if x.dtype.kind in "iu" else np.float32)
