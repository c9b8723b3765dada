"""Block-quantized matmul on the CPU."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxort.kernels.backends import Cpu, UnsupportedError
from jaxort.kernels.epilogue import Epilogue
from jaxort.kernels.matmul_nbits import float32, int8, panels
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes


def compute_matmul(
    cpu: Cpu,
    x: Array,
    codes: Array,
    scales: Array,
    zero_points: Array,
    group_indices: Array | None,
    epilogue: Epilogue,
    *,
    bits: int,
    columns: int,
    uses_int8: bool = False,
    true_sizes: DynamicSizes = (),
) -> Array:
    if group_indices is not None or x.dtype.itemsize > 4:
        raise UnsupportedError(f"group indices are given, or {x.dtype} is wider than 32 bits")
    block_size = math.prod(codes.shape[2:]) // panels.PANEL_WIDTH * 8 // bits
    row_shape = RuntimeShape(x.shape[:-1], true_sizes)
    if x.dtype != np.float32:
        epilogue = Epilogue.from_function(_convert_like, np.zeros((), x.dtype)) + epilogue
    x = x.reshape(-1, x.shape[-1]).astype(np.float32)
    if padding := codes.shape[1] * block_size - x.shape[1]:
        x = jnp.pad(x, [(0, 0), (0, padding)])
    if uses_int8:
        cpu = dataclasses.replace(cpu, target=cpu.target.with_four_bit_dot())
        algorithm = int8.plan_matmul(cpu, x, row_shape, block_size)
    else:
        algorithm = float32.plan_matmul(cpu, x, row_shape, block_size, bits)
    weights = codes, scales, zero_points
    return panels.multiply_panels(cpu, algorithm, row_shape, weights, epilogue, columns)


def _convert_like(y: Array, example: Array) -> Array:
    return y.astype(example.dtype)
