"""A recurrence on the CPU. A grid step runs some batch rows through all the time steps."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.kernels import loops, tiling
from jaxort.kernels.backends import Cpu
from jaxort.kernels.loops import Index, Ref
from jaxort.kernels.recurrence.cells import Arrays, Cell, CellWeights
from jaxort.kernels.runtime_shapes import RuntimeShape
from jaxort.shapes.padding import DynamicSizes

_F32 = np.dtype(np.float32)
_MIN_ACCUMULATORS = 8  # In vectors. Fewer would wait for the latency of each multiplication.


def compute_recurrence(
    cpu: Cpu,
    projected: Arrays,
    weights: CellWeights,
    state: Arrays,
    lengths: Array | None,
    *,
    cell: Cell,
    is_reversed: bool,
    true_sizes: DynamicSizes = (),
) -> tuple[Array, list[Array]]:
    """The matrices are float32 `PanelWeights`."""
    (step_count, batch, _), hidden_size = projected[0].shape, state[0].shape[1]
    shape, gate_count = (
        RuntimeShape((step_count, batch), true_sizes, cpu.headroom),
        len(weights.bias) - 1,
    )
    panels = [jax.tree.leaves(matrix)[0] for matrix in weights.matrices]
    rows_per_thread = pl.cdiv(shape.expected.extents[1], cpu.threads)
    height = tiling.choose_tile_height(
        rows_per_thread, max(x.shape[4] for x in panels), _F32, cpu.target
    )
    operands, tree = jax.tree.flatten(
        (projected, panels, weights.bias, weights.peepholes, state, lengths, shape.operand)
    )

    def run_grid_step(*refs: Ref) -> None:
        input_refs, panel_refs, bias_ref, peepholes_ref, initial_refs, lengths_ref, sizes_ref = (
            jax.tree.unflatten(tree, refs[: len(operands)])
        )
        y_ref, *other_refs = refs[len(operands) :]
        final_refs, state_refs = other_refs[: len(state)], other_refs[len(state) : 2 * len(state)]
        reset_ref, *product_refs = other_refs[2 * len(state) :]
        (true_step_count, true_batch), first_row = (
            shape.read_sizes(sizes_ref),
            pl.program_id(0) * height,
        )
        row_count = loops.count_in_block(pl.program_id(0), height, true_batch)

        def for_each_chunk(body: functools.partial[None]) -> None:
            loops.run_loop_nest(
                [row_count],
                lambda row: loops.iterate_slices(
                    hidden_size, 4 * cpu.target.lanes, functools.partial(body, row)
                ),
            )

        def read_gates(
            gate_refs: Sequence[Ref], index: tuple[Index, ...], chunk: pl.Slice
        ) -> list[Array]:
            gates = [pl.ds(i * hidden_size + chunk.start, chunk.size) for i in range(gate_count)]
            return [*(gate_refs[0][*index, gate] for gate in gates), gate_refs[-1][*index, chunk]]

        def read_operands(time: Index, row: Index, chunk: pl.Slice) -> tuple[Arrays, Arrays]:
            products = read_gates(product_refs, (row,), chunk)
            sums = [x + bias_ref[i, chunk] for i, x in enumerate(products)]
            return read_gates(input_refs, (time, first_row + row), chunk), sums

        def copy_state(is_final: bool, row: Index, chunk: pl.Slice) -> None:
            for initial_ref, ref, final_ref in zip(
                initial_refs, state_refs, final_refs, strict=True
            ):
                if is_final:
                    final_ref[first_row + row, chunk] = ref[row, chunk]
                else:
                    ref[row, chunk] = initial_ref[first_row + row, chunk]

        def reset_hidden(time: Index, row: Index, chunk: pl.Slice) -> None:
            assert cell.reset is not None
            inputs, sums = read_operands(time, row, chunk)
            reset_ref[row, chunk] = cell.reset(inputs, sums[:-1], state_refs[0][row, chunk])

        def update_state(time: Index, row: Index, chunk: pl.Slice) -> None:
            old = [ref[row, chunk] for ref in state_refs]
            peepholes = (
                []
                if peepholes_ref is None
                else [peepholes_ref[i, chunk] for i in range(gate_count)]
            )
            new = cell.update(*read_operands(time, row, chunk), old, peepholes)
            is_active = True if lengths_ref is None else time < lengths_ref[first_row + row]
            y_ref[time, first_row + row, chunk] = jnp.where(is_active, new[0], 0)
            for ref, x, previous in zip(state_refs, new, old, strict=True):
                ref[row, chunk] = jnp.where(is_active, x, previous)

        def run_time_step(index: Index) -> None:
            time = true_step_count - 1 - index if is_reversed else index
            multiply = functools.partial(_multiply_rows, cpu.target, index)
            if gate_count:
                multiply(state_refs[0], panel_refs[0], product_refs[0])
            if cell.reset:
                for_each_chunk(functools.partial(reset_hidden, time))
            multiply(reset_ref if cell.reset else state_refs[0], panel_refs[-1], product_refs[-1])
            for_each_chunk(functools.partial(update_state, time))

        @pl.when(jnp.asarray(row_count > 0))
        def run_if_nonempty() -> None:
            for_each_chunk(functools.partial(copy_state, False))
            loops.run_loop_nest([true_step_count], run_time_step)
            for_each_chunk(functools.partial(copy_state, True))

    widths = [hidden_size] * (len(state) + 1) + [x.shape[1] * x.shape[4] for x in panels]
    result_shapes = [(step_count, batch, hidden_size), *(x.shape for x in state)]
    outputs, *final_state = cpu.launch_kernel(
        run_grid_step,
        [jax.ShapeDtypeStruct(each, _F32) for each in result_shapes],
        *operands,
        grid=(pl.cdiv(batch, height),),
        shares_blocks=True,
        scratch_shapes=[pl.ANY((height, width), _F32) for width in widths],
    )
    return outputs, final_state


def _multiply_rows(
    target: pallas_cpu.Target, time_index: Index, x_ref: Ref, w_ref: Ref, out_ref: Ref
) -> None:
    (height, depth), (_, panel_count, block_count, block_depth, width, _) = x_ref.shape, w_ref.shape
    panels_ref = w_ref.reshape(panel_count, block_count * block_depth, width)
    group_size = min(pl.cdiv(_MIN_ACCUMULATORS * target.lanes, height * width), panel_count)
    group_count = pl.cdiv(panel_count, group_size)

    def multiply_group(index: Index) -> None:
        # Every other step goes backwards, and so starts with weights that are still in the cache.
        index = jnp.where(time_index & 1, group_count - 1 - index, index)
        first = loops.clamp_slice(index * group_size, group_size, panel_count).start

        def accumulate_slice(chunk: pl.Slice, sums: list[Array]) -> list[Array]:
            return [y + x_ref[:, chunk] @ panels_ref[first + i, chunk] for i, y in enumerate(sums)]

        zeros = [lax.full((height, width), 0, _F32)] * group_size
        for i, y in enumerate(loops.fold_slices(depth, 2, accumulate_slice, zeros)):
            out_ref[:, pl.ds((first + i) * width, width)] = y

    loops.run_loop_nest([group_count], multiply_group)
