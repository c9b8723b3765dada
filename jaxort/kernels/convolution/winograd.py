"""The transforms and the kernel base class that the 1-D and 2-D Winograd convolutions share."""

import functools
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort.kernels import operands
from jaxort.kernels.backends import Cpu
from jaxort.kernels.convolution.weights import PanelWeights
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.loops import Ref
from jaxort.kernels.runtime_shapes import RuntimeShape

# The finite interpolation points with the least rounding error, keyed by their count.
_INTERPOLATION_POINTS = {
    3: (0, 1, -1),
    4: (0.375, -0.375, 1.25, -1.25),
    5: (0, 0.625, -0.625, 1.5, -1.5),
    6: (0.25, -0.25, 0.75, -0.75, 1.75, -1.75),
    7: (0, 0.5, -0.5, 1, -1, 2, -2),
}


@functools.cache
def compute_transforms(outputs: int, taps: int) -> tuple[np.ndarray, ...]:
    """Returns the Toom-Cook input, weight and output transforms of F(`outputs`, `taps`)."""
    points = _INTERPOLATION_POINTS[outputs + taps - 2]

    def make_evaluation_matrix(degree: int) -> np.ndarray:
        return np.vstack([np.vander(points, degree, increasing=True), np.eye(degree)[-1]])

    input_transform = np.linalg.inv(make_evaluation_matrix(len(points) + 1)).T
    input_transform[np.abs(input_transform) < 1e-9] = 0
    # Moving each row's scale to the weight transform leaves more ones, which need no multiply.
    scales = np.array([row[np.flatnonzero(row)[-1]] for row in input_transform])[:, None]
    matrices = (
        input_transform / scales,
        make_evaluation_matrix(taps) * scales,
        make_evaluation_matrix(outputs).T,
    )
    return tuple(matrix.astype(np.float32) for matrix in matrices)


def apply_transform(matrix: np.ndarray, vectors: Sequence[Array]) -> list[Array]:
    """Multiplies the constant `matrix` by `vectors`, skipping coefficients of 0 and 1."""

    def combine_vectors(row: np.ndarray) -> Array:
        terms = sorted(zip(row, vectors, strict=True), key=lambda term: term[0] != 1)
        return functools.reduce(lax.add, (v if c == 1 else lax.mul(v, c) for c, v in terms if c))

    return [combine_vectors(row) for row in matrix]


def stack_rows(rows: Sequence[Array]) -> Array:
    return lax.concatenate([row[None] for row in rows], 0)


def is_all_finite(rows: Sequence[Array]) -> Array:
    """Whether all `rows` are finite. The transforms spread NaNs and infinities to other outputs."""
    return lax.abs(functools.reduce(lax.add, rows).sum()) < np.inf


class Plan(Protocol):
    """What `GridStep` requires of a 1-D or 2-D plan."""

    @property
    def transforms(self) -> tuple[np.ndarray, ...]: ...

    def get_grid(self, shape: RuntimeShape, panels: int) -> tuple[int, ...]: ...


class GridStep[PlanT: Plan]:
    """One grid step of a Winograd kernel. Subclasses implement `run`."""

    def __init__(
        self,
        plan: PlanT,
        lanes: int,
        epilogue: Epilogue,
        shapes: Sequence[RuntimeShape],
        *refs: Ref,
    ) -> None:
        self.plan, self.lanes, self.epilogue = plan, lanes, epilogue
        self.x_ref, packed_ref, self.weight_transform_ref, *size_refs = refs[:5]
        *self.operand_refs, self.out_ref = refs[5:-4]
        self.inputs_ref, self.weights_ref, self.products_ref, self.intermediate_ref = refs[-4:]
        self.input_sizes, self.output_sizes = map(RuntimeShape.read_sizes, shapes, size_refs)
        self.input_transform, self.weight_transform, self.output_transform = plan.transforms
        _, self.panel_count, blocks, depth, self.width, _ = packed_ref.shape
        self.channels, self.panel_depth = self.x_ref.shape[-1], blocks * depth
        self.w_ref = packed_ref.reshape(self.panel_count * self.panel_depth, self.width)

    def run(self) -> None:
        raise NotImplementedError

    @classmethod
    def launch_kernel(
        cls,
        cpu: Cpu,
        plan: PlanT,
        x: Array,
        w: PanelWeights,
        epilogue: Epilogue,
        result: jax.ShapeDtypeStruct,
        shapes: Sequence[RuntimeShape],
        out_spec: pl.BlockSpec,
        scratch: Sequence[tuple[int, ...]],
    ) -> Array:
        """Runs the kernel over the plan's grid. `shapes` are those of the input and the output."""
        arrays = [
            operands.collapse_axes(a, result.shape, [1] * result.ndim) for a in epilogue.arrays
        ]
        return cpu.launch_kernel(
            lambda *refs: cls(plan, cpu.target.lanes, epilogue, shapes, *refs).run(),
            result,
            x,
            w.data,
            jnp.asarray(plan.transforms[1]),
            *(shape.operand for shape in shapes),
            *arrays,
            grid=plan.get_grid(shapes[1], w.data.shape[1]),
            in_specs=[pl.no_block_spec] * 5 + operands.make_block_specs(arrays, out_spec),
            out_specs=out_spec,
            shares_blocks=True,
            scratch_shapes=[pl.ANY(shape, x.dtype) for shape in scratch],
        )
