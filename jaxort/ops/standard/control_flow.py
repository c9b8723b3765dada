"""If, Loop and Scan, lowered to XLA's control flow where shapes allow, or else run by the host.

A node's explicit inputs are followed by the outer-scope values that its subgraphs capture.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jaxort import errors
from jaxort.ops import checks
from jaxort.ops.common import (
    Array,
    NeedsHostError,
    RuntimeValue,
    ensure_jax_array,
    get_array_namespace,
    normalize_axis,
)
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import INTERNAL, op
from jaxort.shapes import sizes
from jaxort.typing import PyTree

# An XLA execution cannot be interrupted, so a longer loop runs in chunks from the host.
_MAX_TRIP_COUNT = 1024
_MAX_NESTED_TRIP_COUNT = 2**16

_CHUNK_BYTES = 16 * 2**20  # The size limit of one chunk's scan outputs.


@dataclasses.dataclass(frozen=True)
class Body:
    """An executable subgraph.

    Attributes:
        run: Takes a `LoweringContext`, the subgraph's inputs, the captured values, and an optional
            `iteration` keyword.
        capture_count: The number of outer-scope values that the subgraph captures.
        empty_stacks: For each output, its stacked value after zero iterations.
        counter_shape: The shape of a Loop's iteration counter.
        always_continues: Whether a Loop's condition is always true.
        on_host: Whether `run` executes the subgraph instead of tracing it.
        run_loop: Runs a whole Loop from the host. See `runtime/host_loop.py`.
    """

    run: Callable[..., list[PyTree]]
    capture_count: int
    empty_stacks: Sequence[np.ndarray]
    counter_shape: tuple[int, ...] = ()
    always_continues: bool = False
    on_host: bool = False
    run_loop: Callable[..., tuple[RuntimeValue, ...]] | None = None

    def split_captures[T](self, values: Sequence[T]) -> tuple[list[T], Sequence[T]]:
        """Splits `values` into the node's explicit inputs and the captured values."""
        input_count = len(values) - self.capture_count
        return list(values[:input_count]), values[input_count:]

    def trace_with_status(
        self, context: LoweringContext, *inputs: RuntimeValue, **iteration: Array | int
    ) -> tuple[list[jax.Array], jax.Array]:
        """Traces the subgraph, and returns its outputs and the status of its checks."""
        collector = context.collector and checks.CheckCollector(context.collector.messages)
        results = self.run(dataclasses.replace(context, collector=collector), *inputs, **iteration)
        status = collector.compute_status() if collector else checks.make_passing_status()
        return list(map(ensure_jax_array, results)), status


def _report_status(context: LoweringContext, status: jax.Array) -> None:
    if context.collector:
        context.collector.statuses.append(status)


@contextlib.contextmanager
def _trace_speculatively(context: LoweringContext) -> Iterator[None]:
    """Turns a tracing error into `NeedsHostError`.

    Shapes may differ between branches or iterations, or be invalid in a branch that is never taken.
    """
    try:
        yield
    except (errors.Error, TypeError) as error:
        raise NeedsHostError(f"{context.node}: {error}") from None


def _is_concrete(x: object) -> bool:
    return not isinstance(x, jax.core.Tracer)


def get_scalar(x: RuntimeValue) -> int:
    """Returns the only element of `x`, which is a bool, an int or a symbolic size."""
    if type(x) is not np.ndarray and not _is_concrete(x):
        raise NotImplementedError("the subgraph's shapes depend on a traced value")
    return np.asarray(x).item()


@op("If", speculative=True)
def if_(
    condition: Array,
    *captured: RuntimeValue,
    then_branch: Body,
    else_branch: Body,
    context: LoweringContext,
) -> tuple[RuntimeValue, ...]:
    if then_branch.on_host or _is_concrete(condition):
        return tuple(
            (then_branch if get_scalar(condition) else else_branch).run(context, *captured)
        )
    branches = (
        functools.partial(body.trace_with_status, context, *captured)
        for body in (then_branch, else_branch)
    )
    with _trace_speculatively(context):
        results, status = lax.cond(condition.reshape(()), *branches)
    _report_status(context, status)
    return tuple(results)


def _run_scan(
    context: LoweringContext,
    body: Body,
    length: sizes.Dim,
    state: list[PyTree],
    rows: list[Array],
    make_inputs: Callable[..., Sequence[RuntimeValue]],
) -> tuple[list[PyTree], Sequence[Array]]:
    """Returns the final state and the stacked outputs.

    `make_inputs(i, state, row)` returns the inputs of `body` for iteration `i`.
    """
    state_count = len(state)
    if body.on_host:
        outputs = []
        for i in range(int(length)):
            results = body.run(context, *make_inputs(i, state, [x[i] for x in rows]), iteration=i)
            state = results[:state_count]
            outputs.append([[y] for y in results[state_count:]])
        return state, collect_scan_outputs(outputs, body.empty_stacks[state_count:])

    def run_iteration(carry: PyTree, indexed_row: PyTree) -> tuple[PyTree, list[jax.Array]]:
        (state, status), (i, row) = carry, indexed_row
        results, iteration_status = body.trace_with_status(
            context, *make_inputs(i, state, row), iteration=i
        )
        status = checks.merge_statuses(status, iteration_status)
        return (results[:state_count], status), results[state_count:]

    initial_carry = list(map(ensure_jax_array, state)), checks.make_passing_status()
    with _trace_speculatively(context):
        indexed_rows = jnp.arange(length), list(map(ensure_jax_array, rows))
        (state, status), stacks = lax.scan(run_iteration, initial_carry, indexed_rows)
    _report_status(context, status)
    return state, stacks


def collect_scan_outputs(
    chunks: Sequence[Sequence[PyTree]], empty_stacks: Sequence[np.ndarray]
) -> list[Array]:
    """Stacks the rows of each output. Each of `chunks` has a list of rows for each output."""
    if not chunks:
        return list(empty_stacks)
    rows_by_output = [
        [row for chunk in output_chunks for row in chunk]
        for output_chunks in zip(*chunks, strict=True)
    ]
    return [get_array_namespace(*rows).stack(rows) for rows in rows_by_output]


@op("Scan", since=9, speculative=True)
def scan(
    *values: PyTree,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    context: LoweringContext,
) -> tuple[Array, ...]:
    operands, captured = body.split_captures(values)
    state, rows = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    rows = [
        np.asarray(x) if body.on_host and _is_concrete(x) else ensure_jax_array(x) for x in rows
    ]
    for i, axis in enumerate(scan_input_axes):
        rows[i] = get_array_namespace(rows[i]).moveaxis(
            rows[i], normalize_axis(axis, rows[i].ndim), 0
        )
    rows = _apply_directions(rows, scan_input_directions)
    if any(x.shape[0] != rows[0].shape[0] for x in rows):
        raise ValueError(f"the scan inputs have different lengths: {[x.shape[0] for x in rows]}")
    state, stacks = _run_scan(
        context,
        body,
        rows[0].shape[0],
        state,
        rows,
        lambda _, state, row: (*state, *row, *captured),
    )
    stacks = _apply_directions(stacks, scan_output_directions)
    for i, axis in enumerate(scan_output_axes):
        stacks[i] = get_array_namespace(stacks[i]).moveaxis(stacks[i], 0, axis)
    return *state, *stacks


def _apply_directions(arrays: Sequence[Array], directions: Sequence[int]) -> list[Array]:
    pairs = zip(arrays, directions or [0] * len(arrays), strict=True)
    return [get_array_namespace(x).flip(x, 0) if is_reverse else x for x, is_reverse in pairs]


@op("Scan", since=8, speculative=True)
def scan_8(
    lengths: Array | None = None,
    *values: PyTree,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    context: LoweringContext,
) -> tuple[RuntimeValue, ...]:
    """In opset 8, each input has a leading batch axis."""
    operands, captured = body.split_captures(values)
    if lengths is not None:
        return _run_ragged_scan(
            context, lengths, operands, captured, body, num_scan_inputs, directions
        )
    operands = [np.asarray(x) if body.on_host and _is_concrete(x) else x for x in operands]
    scan_element = functools.partial(
        scan, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
    )
    batch_body = dataclasses.replace(
        body,
        run=lambda inner_context, *row, iteration: list(
            scan_element(*row, *captured, context=inner_context)
        ),
    )
    return tuple(
        _run_scan(context, batch_body, operands[0].shape[0], [], operands, lambda _, __, row: row)[
            1
        ]
    )


def _run_ragged_scan(
    context: LoweringContext,
    lengths: Array,
    operands: list[Array],
    captured: Sequence[RuntimeValue],
    body: Body,
    scan_input_count: int,
    directions: Sequence[int],
) -> tuple[RuntimeValue, ...]:
    """Scans each batch element to its entry in `lengths`, and zero-pads the scan outputs."""
    if not body.on_host:
        raise NeedsHostError(f"{context.node} has sequence lengths")
    operands = list(map(np.asarray, operands))
    state_count, results = len(operands) - scan_input_count, []
    max_length = operands[-1].shape[1]
    for i, length in enumerate(np.asarray(lengths).tolist()):
        context.require(0 < length <= max_length, "a sequence length is not in [1, {}]", max_length)
        inputs = [x[i, ...] for x in operands[:state_count]]
        inputs += [x[i, :length] for x in operands[state_count:]]
        ys = scan(
            *inputs,
            *captured,
            body=body,
            num_scan_inputs=scan_input_count,
            scan_input_directions=directions,
            context=context,
        )
        stacks = [
            np.pad(y, [(0, max_length - length)] + [(0, 0)] * (y.ndim - 1))
            for y in ys[state_count:]
        ]
        results.append([[y] for y in (*ys[:state_count], *stacks)])
    return tuple(collect_scan_outputs(results, body.empty_stacks))


@op("Loop", speculative=True)
def loop(
    trip_count: Array | None = None,
    condition: Array | None = None,
    *values: PyTree,
    body: Body,
    context: LoweringContext,
) -> tuple[RuntimeValue, ...]:
    condition = np.array(True) if condition is None else condition
    trip_count = np.array(np.iinfo(np.int64).max) if trip_count is None else trip_count
    if body.run_loop:
        return body.run_loop(body, get_scalar(trip_count), get_scalar(condition), values)
    static_trip_count = max_dim(get_scalar(trip_count), 0) if _is_concrete(trip_count) else None
    max_trip_count = (
        math.inf if static_trip_count is None else sizes.get_upper_bound(static_trip_count)
    )
    total_trip_count = max_trip_count * context.outer_trip_count
    if context.collector and (
        max_trip_count > _MAX_TRIP_COUNT or total_trip_count > _MAX_NESTED_TRIP_COUNT
    ):
        raise NeedsHostError(f"{context.node} may exceed the trip count limit of a compiled loop")
    context = dataclasses.replace(context, outer_trip_count=total_trip_count)
    return _trace_loop(context, body, static_trip_count, trip_count, condition, values)


def _trace_loop(
    context: LoweringContext,
    body: Body,
    static_trip_count: sizes.Dim | None,
    trip_count: Array,
    condition: Array,
    values: Sequence[RuntimeValue],
) -> tuple[RuntimeValue, ...]:
    state, captured = body.split_captures(values)
    if static_trip_count is not None and _is_concrete(condition) and body.always_continues:

        def make_inputs(i: Array, state: list[Array], _: object) -> tuple[RuntimeValue, ...]:
            return i.reshape(body.counter_shape), *state, *captured

        counted_body = dataclasses.replace(body, run=lambda *xs, **i: body.run(*xs, **i)[1:])
        length = static_trip_count if get_scalar(condition) else 0
        state, stacks = _run_scan(context, counted_body, length, state, [], make_inputs)
        return *state, *stacks
    if len(body.empty_stacks) > 1 + len(state):
        raise NeedsHostError(f"{context.node} stacks an unknown number of rows")
    stop = jnp.where(ensure_jax_array(condition), ensure_jax_array(trip_count), 0).reshape(())
    return loop_chunk(jnp.zeros_like(stop), stop, *values, body=body, context=context)[2:]


@op("LoopChunk", domain=INTERNAL, speculative=True)
def loop_chunk(
    first: Array, stop: Array, *values: PyTree, body: Body, context: LoweringContext
) -> tuple[RuntimeValue, ...]:
    """Runs from iteration `first` until `stop`, a false condition, or full scan output buffers.

    Returns the next iteration's index, the loop condition, the state, and the scan outputs.
    """
    state, captured = body.split_captures(values)
    first, stop, *state = map(ensure_jax_array, (first, stop, *state))
    scan_output_start = 1 + len(state)

    def trace_body(i: Array, state: list[Array]) -> tuple[list[jax.Array], jax.Array]:
        return body.trace_with_status(
            context, i.reshape(body.counter_shape), *state, *captured, iteration=i
        )

    def run_iteration(carry: PyTree) -> PyTree:
        i, _, state, stacks, status = carry
        results, iteration_status = trace_body(i, state)
        pairs = zip(stacks, results[scan_output_start:], strict=True)
        stacks = [lax.dynamic_update_index_in_dim(*pair, i - first, 0) for pair in pairs]
        status = checks.merge_statuses(status, iteration_status)
        next_index, should_continue = i + 1, results[0].reshape(()) & (status[0] == 0)
        return next_index, should_continue, results[1:scan_output_start], stacks, status

    with _trace_speculatively(context):
        stacks = []
        if len(body.empty_stacks) > scan_output_start:
            rows = jax.eval_shape(trace_body, first, state)[0][scan_output_start:]
            row_bytes = sum(
                sizes.get_upper_bound(math.prod(y.shape)) * y.dtype.itemsize for y in rows
            )
            capacity = min(max(_CHUNK_BYTES // max(row_bytes, 1), 1), _MAX_TRIP_COUNT)
            stacks = [jnp.zeros((capacity, *y.shape), y.dtype) for y in rows]
            stop = jnp.minimum(stop, first + capacity)
        initial_carry = first, jnp.ones((), bool), state, stacks, checks.make_passing_status()
        i, condition, state, stacks, status = lax.while_loop(
            lambda carry: carry[1] & (carry[0] < stop), run_iteration, initial_carry
        )
    _report_status(context, status)
    return i, condition, *state, *stacks
