"""Launches a Mosaic GPU kernel."""

from collections.abc import Callable

import jax
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxort.kernels.backends import Gpu
from jaxort.typing import PyTree

WARPGROUP_SIZE = 128  # The size of a warpgroup, which runs one step of a kernel's grid.


def launch_kernel(
    gpu: Gpu,
    kernel: Callable[..., None],
    result: jax.ShapeDtypeStruct,
    *operands: PyTree,
    steps: int,
    name: str,
    scratch: PyTree = (),
) -> Array:
    """Runs `kernel(step, *operands, result, *scratch)` for each step. The arrays stay in GMEM."""

    def run_step(*refs: PyTree) -> None:
        kernel(lax.axis_index("step"), *refs)

    # Layouts are explicit, since inferring them takes longer than the rest of lowering.
    parameters = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    with jax.enable_x64(False):
        return plgpu.kernel(
            run_step,
            out_type=result,
            scratch_types=scratch,
            grid=(steps,),
            grid_names=("step",),
            kernel_name=name,
            compiler_params=parameters,
            interpret=gpu.interpret,
        )(*operands)
