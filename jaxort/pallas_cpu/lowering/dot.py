"""Lowers `dot_general`, unrolled over accumulators that stay in registers.

Two layouts are supported:

    float32    [m, k] x [k, n]
    grouped    [m, k, g] x [k, n, g], contracting k and g

In the grouped layout `g` is 1 for float32, and 2 for bfloat16 on a target with `bfloat16_dot`. For
integers it is the target's `integer_dot.group`, `lhs` has that instruction's dtype, and `rhs` is
int8 or has the instruction's dtype. With a float32 `lhs`, `rhs` may be any 16-bit float, which is
widened in registers.
"""

import itertools

import numpy as np
from jax import lax

from jaxort.pallas_cpu.codegen import tiles
from jaxort.pallas_cpu.codegen.builder import (
    BF16,
    F16,
    F32,
    I32,
    Builder,
    UnsupportedError,
    Value,
    make_constant,
)
from jaxort.pallas_cpu.codegen.targets import IntegerDot, Target
from jaxort.pallas_cpu.codegen.tiles import Tile
from jaxort.pallas_cpu.lowering import arithmetic, memory
from jaxort.pallas_cpu.lowering.memory import Axis, View

MATMUL_DIMENSIONS = (((1,), (0,)), ((), ()))
GROUPED_DIMENSIONS = (((1, 2), (0, 2)), ((), ()))


def accumulate_dot(
    b: Builder,
    target: Target,
    accumulator: Tile,
    lhs: View | Tile,
    rhs: View | Tile,
    dimensions: lax.DotDimensionNumbers,
) -> Tile:
    """Returns `accumulator + lhs @ rhs`."""
    _check_operands(target, accumulator, lhs, rhs, dimensions)
    lhs, rhs = (
        _as_contiguous_view(b, lhs, packed_axes=2),
        _as_contiguous_view(b, rhs, packed_axes=1),
    )
    (rows, depth), columns = lhs.shape[:2], rhs.shape[1]
    group = lhs.shape[2] if dimensions == GROUPED_DIMENSIONS else 1
    rhs_dtype = target.integer_dot.rhs if accumulator.dtype == I32 else lhs.dtype

    sizes = [target.lanes] * (columns // target.lanes) + tiles.split_into_powers_of_two(
        columns % target.lanes
    )
    starts = list(itertools.accumulate(sizes, initial=0))
    sums = tiles.reshape_vectors(b, accumulator.vectors, sizes * rows)
    int16_sums: list[Value | None] = [None] * len(sums)
    for k in range(depth):
        widens = k + 1 == depth or (k + 1) % target.integer_dot.int16_depth == 0
        weights = []
        for start, size in zip(starts, sizes, strict=False):
            pointer = b.emit_offset(
                rhs.pointer, k * rhs.axes[0].stride + start * rhs.axes[1].stride
            )
            vector = memory.load_vector(b, pointer, rhs.dtype, size * group)
            weights.append(arithmetic.lower_convert(b, vector, rhs_dtype))
        for row in range(rows):
            pointer = b.emit_offset(lhs.pointer, row * lhs.axes[0].stride + k * lhs.axes[1].stride)
            scalar = memory.load_vector(
                b, pointer, accumulator.dtype, 1
            )  # A whole group, as one lane.
            splats = {size: tiles.broadcast_scalar(b, scalar, size) for size in set(sizes)}
            for i, weight in enumerate(weights, row * len(sizes)):
                x = splats[sums[i].lanes]
                if lhs.dtype == F32:
                    sums[i] = b.emit_call("llvm.fma", x, weight, sums[i])
                elif lhs.dtype == BF16:
                    sums[i] = _emit_bfloat16_dot(b, target, sums[i], x, weight)
                else:
                    sums[i], int16_sums[i] = _emit_integer_dot(
                        b, target.integer_dot, (sums[i], int16_sums[i]), x, weight, widens=widens
                    )
    return Tile(
        accumulator.shape, tiles.reshape_vectors(b, sums, tiles.get_vector_sizes(accumulator.shape))
    )


def _emit_bfloat16_dot(
    b: Builder, target: Target, accumulator: Value, x: Value, weight: Value
) -> Value:
    vector_type = f"<{weight.lanes} x bfloat>"
    pairs = (
        f"{vector_type} {b.emit_value(f'bitcast {operand} to {vector_type}', BF16).name}"
        for operand in (x, weight)
    )
    operands = ", ".join([str(accumulator), *pairs])
    return b.emit_value(
        f"call {accumulator.type} @{target.bfloat16_dot}({operands})", F32, accumulator.lanes
    )


def _emit_integer_dot(
    b: Builder,
    dot: IntegerDot,
    totals: tuple[Value, Value | None],
    x: Value,
    weight: Value,
    *,
    widens: bool,
) -> tuple[Value, Value | None]:
    """Updates `totals`: the accumulator, and the int16 sums that are not yet added to it."""
    (accumulator, int16_sums), x = totals, b.emit_cast("bitcast", x, dot.lhs, weight.lanes)
    operands = (weight, x) if dot.rhs == np.uint8 else (x, weight)  # The unsigned one is first.
    if dot.accumulates:
        return b.emit_call(dot.intrinsic, accumulator, *operands), None
    if dot.widening:
        ones = make_constant(1, np.dtype(np.int16), 2 * accumulator.lanes)
        sums = b.emit_call(dot.intrinsic, *operands, like=ones)
        if int16_sums is not None:
            sums = _emit_ordered_add(b, int16_sums, sums)
        if not widens:
            return accumulator, sums
        sums = b.emit_call(dot.widening, sums, ones, like=accumulator)
    else:
        sums = b.emit_call(dot.intrinsic, *operands, like=accumulator)
    return _emit_ordered_add(b, accumulator, sums), None


def _emit_ordered_add(b: Builder, total: Value, term: Value) -> Value:
    """Empty inline assembly stops LLVM from reassociating the sum, which would spill registers."""
    total = b.emit_binary("add", total, term)
    return b.emit_value(
        f'call {total.type} asm sideeffect "", "=v,0"({total})', total.dtype, total.lanes
    )


def _as_contiguous_view(b: Builder, operand: View | Tile, packed_axes: int) -> View:
    """Returns `operand` as an unmasked view that is contiguous from axis `packed_axes` on."""
    if isinstance(operand, View):
        inner: tuple[Axis, ...] = operand.axes[packed_axes:]
        if not operand.is_masked and View(operand.pointer, operand.dtype, inner).is_dense:
            return operand
        operand = memory.load_tile(b, operand)
    return memory.store_on_stack(b, operand)


def _check_operands(
    target: Target,
    accumulator: Tile,
    lhs: View | Tile,
    rhs: View | Tile,
    dimensions: lax.DotDimensionNumbers,
) -> None:
    dot = target.integer_dot
    is_matmul = dimensions == MATMUL_DIMENSIONS and len(lhs.shape) == len(rhs.shape) == 2
    is_grouped = dimensions == GROUPED_DIMENSIONS and len(lhs.shape) == len(rhs.shape) == 3
    group = 1 if is_matmul else lhs.shape[2] if is_grouped else None
    if lhs.dtype == accumulator.dtype == F32 and rhs.dtype in (F32, F16, BF16) and group == 1:
        return
    is_integer_dot = (lhs.dtype, accumulator.dtype) == (dot.lhs, I32) and rhs.dtype in (
        dot.rhs,
        np.int8,
    )
    is_bfloat16_dot = target.bfloat16_dot and (lhs.dtype, rhs.dtype, accumulator.dtype) == (
        BF16,
        BF16,
        F32,
    )
    fills_vectors = group == 4 // lhs.dtype.itemsize and rhs.shape[1] % target.lanes == 0
    if (is_integer_dot or is_bfloat16_dot) and fills_vectors:
        return
    raise UnsupportedError(
        f"{target.name} cannot multiply {lhs.dtype}{list(lhs.shape)} by "
        f"{rhs.dtype}{list(rhs.shape)} over {dimensions}. It takes float32[m, k] by float32[k, n], "
        f"or {dot.lhs}[m, k, {dot.group}] by int8[k, n, {dot.group}] with n a multiple of "
        f"{target.lanes}"
    )
