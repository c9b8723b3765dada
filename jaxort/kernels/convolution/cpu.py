"""Convolution on the CPU: dispatches to the direct, Winograd or stencil kernel."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxort import pallas_cpu
from jaxort.kernels.backends import Cpu
from jaxort.kernels.convolution import direct, patches, weights, winograd_1d, winograd_2d
from jaxort.kernels.convolution.weights import Weights
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import Epilogue, apply_zero_point_correction
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.kernels.stencil.cpu import apply_stencil
from jaxort.kernels.window import Window
from jaxort.shapes.padding import DynamicSizes


@dataclasses.dataclass(frozen=True)
class _ZeroPointCorrection:
    patch_dtype: np.dtype

    def __call__(self, accumulator: Array, zero_point: Array, weight_sums: Array) -> Array:
        recoded = patches.cast_for_dot(zero_point, self.patch_dtype)
        return apply_zero_point_correction(accumulator, recoded.astype(np.int32), weight_sums)


def _cast_to_bfloat16(x: Array) -> Array:
    return x.astype(jnp.bfloat16)


def compute_convolution(
    cpu: Cpu,
    x: Array,
    w: Weights,
    zero_point: Array | None,
    epilogue: Epilogue,
    *,
    window: Window,
    groups: int,
    true_sizes: tuple[DynamicSizes, DynamicSizes] = ((), ()),
) -> Array:
    if zero_point is None and x.dtype != np.float32:
        raise pallas_cpu.UnsupportedError(f"there is no {x.dtype} dot instruction")
    w = weights.pack_panels(w, groups, cpu.target)
    cpu = dataclasses.replace(cpu, target=w.target)
    if weights.has_narrow_groups(w, groups, w.target):
        return apply_stencil(cpu, x, w.data, None, epilogue, window=window, true_sizes=true_sizes)
    if zero_point is not None:
        correction = _ZeroPointCorrection(cpu.target.integer_dot.lhs)
        epilogue = Epilogue.from_function(correction, zero_point, w.sums) + epilogue
    elif x.dtype != w.patch_dtype:  # Cast once, not in every patch that contains a pixel.
        x = elementwise.cpu(
            dataclasses.replace(cpu, is_forced=True), x, Epilogue.from_function(_cast_to_bfloat16)
        )

    positions = window.get_output_shape(x.shape) if window.shape else x.shape[:-1]
    result = jax.ShapeDtypeStruct((*positions, w.shape[0]), w.accumulator_dtype)
    fused, result, unfused = epilogue.split_fusible(result, cpu)
    input_shape, output_shape = (
        RuntimeShape(x.shape[1:-1], true_sizes[0]),
        RuntimeShape(positions, true_sizes[1], cpu.headroom),
    )
    if w.patch_dtype == np.float32:
        arguments = x, w, fused, result, input_shape, output_shape
        if plan_1d := winograd_1d.choose_plan(cpu, output_shape.expected, w, window):
            return unfused(winograd_1d.compute_convolution(cpu, plan_1d, *arguments))
        if plan_2d := winograd_2d.choose_plan(cpu, output_shape.expected, w, window):
            return unfused(winograd_2d.compute_convolution(cpu, plan_2d, *arguments))
    return unfused(
        direct.compute_convolution(
            cpu, x, w, zero_point, window, fused, result, input_shape, output_shape
        )
    )
