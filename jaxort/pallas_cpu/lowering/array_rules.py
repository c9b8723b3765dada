"""Lowering rules for the grid, references, dots, reductions and data movement."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import DropVar, JaxprEqn

from jaxort import jax_internals
from jaxort.pallas_cpu.codegen import tiles
from jaxort.pallas_cpu.codegen.builder import I32, UnsupportedError, make_constant
from jaxort.pallas_cpu.codegen.tiles import Tile
from jaxort.pallas_cpu.lowering import arithmetic, dot, memory
from jaxort.pallas_cpu.lowering.core import LoweringContext, get_shape, register_rule
from jaxort.pallas_cpu.lowering.memory import View

# The grid


@register_rule("program_id")
def _lower_program_id(context: LoweringContext, eqn: JaxprEqn) -> Tile:
    return Tile((), [context.program_ids[eqn.params["axis"]]])


@register_rule("num_programs")
def _lower_num_programs(context: LoweringContext, eqn: JaxprEqn) -> Tile:
    return Tile((), [make_constant(context.grid[eqn.params["axis"]], I32)])


# Memory


@register_rule("get")
def _lower_get(context: LoweringContext, eqn: JaxprEqn, view: View, *indices: Tile) -> View:
    for transform in jax_internals.iter_ref_transforms(eqn, indices):
        match transform:
            case ("index", items):
                view = memory.slice_view(context.builder, view, items)
            case ("reshape", shape):
                view = memory.reshape_view(view, shape)
            case (name, _):
                raise UnsupportedError(f"a reference cannot be transformed by {name}")
    return view


@register_rule("swap")
def _lower_swap(
    context: LoweringContext, eqn: JaxprEqn, ref: View, value: Tile, *indices: Tile
) -> Tile | None:
    view = _lower_get(context, eqn, ref, *indices)
    previous = (
        None if isinstance(eqn.outvars[0], DropVar) else memory.load_tile(context.builder, view)
    )
    memory.store_tile(context.builder, view, value)
    return previous


@register_rule("prefetch")
def _lower_prefetch(
    context: LoweringContext, eqn: JaxprEqn, value: Tile, *reads: View | Tile
) -> Tile:
    for read in reads:
        if isinstance(read, View):
            memory.prefetch_view(context.builder, read)
    return value


# Dots and reductions


@register_rule("dot_general")
def _lower_dot_general(
    context: LoweringContext, eqn: JaxprEqn, lhs: View | Tile, rhs: View | Tile
) -> Callable[[Tile], Tile]:
    dimensions = eqn.params["dimension_numbers"]
    return lambda accumulator: dot.accumulate_dot(
        context.builder, context.target, accumulator, lhs, rhs, dimensions
    )


_REDUCERS = {
    "reduce_sum": arithmetic.lower_add,
    "reduce_min": arithmetic.lower_min,
    "reduce_max": arithmetic.lower_max,
}


@register_rule(*_REDUCERS)
def _lower_reduction(context: LoweringContext, eqn: JaxprEqn, x: Tile) -> Tile:
    b, axes, shape = context.builder, eqn.params["axes"], get_shape(eqn.outvars[0])
    combine = functools.partial(_REDUCERS[eqn.primitive.name], b)
    last_axes = range(-len(axes), 0)
    rows = tiles.permute_elements(
        b, lambda x: np.moveaxis(x, axes, last_axes).reshape(*shape, -1), x
    )
    vectors_per_row = len(tiles.split_into_powers_of_two(rows.shape[-1]))
    starts = range(0, len(rows.vectors), vectors_per_row)
    totals = [
        tiles.reduce_row(b, combine, rows.vectors[start : start + vectors_per_row])
        for start in starts
    ]
    return Tile(shape, tiles.reshape_vectors(b, totals, tiles.get_vector_sizes(shape)))


# Data movement


def _evaluate_broadcast_in_dim(
    x: np.ndarray, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object
) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _evaluate_slice(
    x: np.ndarray,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None,
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


_NUMPY_EQUIVALENTS: dict[str, Callable[..., np.ndarray]] = {
    "broadcast_in_dim": _evaluate_broadcast_in_dim,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _evaluate_slice,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


@register_rule(*_NUMPY_EQUIVALENTS)
def _lower_data_movement(context: LoweringContext, eqn: JaxprEqn, *operands: Tile) -> Tile:
    shape = operands[0].shape
    are_whole_vectors = all(n > 2 and n.bit_count() == 1 for n in shape)
    if eqn.params.get("permutation") == (1, 0) and are_whole_vectors and shape[0] >= shape[1]:
        return tiles.transpose_tile(context.builder, *operands)
    numpy_function = functools.partial(_NUMPY_EQUIVALENTS[eqn.primitive.name], **eqn.params)
    return tiles.permute_elements(context.builder, numpy_function, *operands)


@register_rule("iota")
def _lower_iota(context: LoweringContext, eqn: JaxprEqn) -> Tile:
    shape = eqn.params["shape"]
    sizes = tiles.get_vector_sizes(shape)
    indices = np.indices(shape)[eqn.params["dimension"]].ravel()
    scalars = [make_constant(index, eqn.params["dtype"]) for index in indices]
    return Tile(shape, tiles.reshape_vectors(context.builder, scalars, sizes))


@register_rule("stop_gradient", "copy")
def _lower_identity(context: LoweringContext, eqn: JaxprEqn, x: Tile) -> Tile:
    return x
