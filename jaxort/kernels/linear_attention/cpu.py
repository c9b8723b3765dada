"""Linear attention on the CPU. A grid step scans one head, whose state stays in the cache."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jaxort.kernels import loops, operands
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Ref


def compute_recurrence(cpu: Cpu, state: Array, inputs: tuple[Any, ...]) -> tuple[Array, Array]:
    (batch, heads, depth, size), (length, _, _, group_size, _) = state.shape, inputs[0].shape
    arrays, treedef = jax.tree.flatten(inputs)

    def run_grid_step(initial_ref: Ref, *refs: Ref) -> None:
        (q, k, v, gate, rate), (state_ref, y_ref) = (
            jax.tree.unflatten(treedef, refs[:-2]),
            refs[-2:],
        )

        def compute_columns(columns: pl.Slice) -> None:
            zeros = jnp.zeros(columns.size, state.dtype)

            def initialize_row(i: Array) -> None:
                state_ref[i, columns] = initial_ref[i, columns]

            def update_state(time: Array) -> None:
                def read_decayed_row(i: Array) -> Array:
                    row = state_ref[i, columns]
                    return row if gate is None else row * operands.read_operand(gate, (time, 0, i))

                def update_row(i: Array, sums: list[Array]) -> list[Array]:
                    state_ref[i, columns] = row = read_decayed_row(i) + k[time, 0, i] * value
                    return [total + q[time, query, i] * row for query, total in enumerate(sums)]

                value = v[time, 0, columns]
                if rate is not None:
                    prediction = loops.run_loop(
                        depth, lambda i, y: y + k[time, 0, i] * read_decayed_row(i), zeros
                    )
                    value = operands.read_operand(rate, (time, 0, columns)) * (value - prediction)
                for query, y in enumerate(loops.run_loop(depth, update_row, [zeros] * group_size)):
                    y_ref[time, query, columns] = y

            loops.run_loop_nest([depth], initialize_row)
            loops.run_loop_nest([length], update_state)

        loops.iterate_slices(size, 4 * cpu.target.lanes, compute_columns)

    def make_head_spec(x: Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        return pl.BlockSpec((length, None, None, *x.shape[3:]), lambda b, h: (0, b, h, 0, 0))

    y = jax.ShapeDtypeStruct((length, batch, heads, group_size, size), state.dtype)
    state_spec = pl.BlockSpec((None, None, depth, size), lambda b, h: (b, h, 0, 0))
    return cpu.launch_kernel(
        run_grid_step,
        (jax.ShapeDtypeStruct(state.shape, state.dtype), y),
        state,
        *arrays,
        grid=(batch, heads),
        in_specs=[state_spec, *map(make_head_spec, arrays)],
        out_specs=(state_spec, make_head_spec(y)),
    )
