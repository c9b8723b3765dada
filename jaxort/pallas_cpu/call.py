"""`pallas_call` for the CPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl

from jaxort.pallas_cpu.codegen import targets
from jaxort.pallas_cpu.codegen.builder import UnsupportedError
from jaxort.pallas_cpu.ffi import runtime
from jaxort.pallas_cpu.lowering import program
from jaxort.typing import Array, PyTree


def pallas_call(
    kernel: Callable[..., None],
    out_shape: PyTree,
    *,
    target: targets.Target | None = None,
    threads: int | None = None,
    shares_blocks: bool = False,
    **options: Any,  # noqa: ANN401
) -> Callable[..., PyTree]:
    """Like `pl.pallas_call`, but the kernel runs as machine code on XLA's CPU threads.

    As on a GPU, the grid's steps run concurrently in any order, and scratch is uninitialized.

    Args:
        kernel: A Pallas kernel.
        out_shape: The shapes and dtypes of its results.
        target: The instruction set. The default is the best that this CPU supports.
        threads: The maximum thread count. The default is one thread per core.
        shares_blocks: Whether several steps may share an output block. Steps that write the same
            element must write the same value, and a step may use only elements that it wrote.
        **options: `grid`, `in_specs`, `out_specs` and `scratch_shapes`, as in Pallas. A
            scratch shape may also be an `ExternalRef`.

    Returns:
        A function of the operands. It raises `UnsupportedError` if it cannot lower the kernel.
    """
    call = pl.pallas_call(kernel, out_shape, **options)
    out_shapes, out_tree = jax.tree.flatten(out_shape)

    def call_kernel(*operands: Array) -> PyTree:
        host_target = runtime.get_host_target()
        if host_target is None or (target or host_target).name not in [
            t.name for t in targets.detect_host_targets()
        ]:
            raise UnsupportedError("this CPU, system or version of XLA cannot run the kernel")
        if not operands or options.get("input_output_aliases"):
            raise UnsupportedError("a CPU kernel needs an operand, and cannot alias one")

        lowered = program.lower_pallas_call(
            call,
            operands,
            target or host_target,
            shares_blocks=shares_blocks,
            scratch_shapes=options.get("scratch_shapes", ()),
        )
        buffers = jax.tree.leaves(operands)
        results = runtime.call_kernel(
            lowered, out_shapes, buffers, threads or runtime.get_host_thread_count()
        )
        return jax.tree.unflatten(out_tree, results)

    return call_kernel
