"""Runs a Loop from the host, in compiled chunks of iterations."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from jaxort.ops.common import NeedsHostError, RuntimeValue
from jaxort.ops.standard import control_flow

# Nothing interrupts XLA, so a chunk should return to the host after about this long.
_CHUNK_SECONDS = 0.05

type RunBody = Callable[..., list[RuntimeValue]]


def run_loop(
    run_iteration: RunBody,
    run_chunk: RunBody | None,
    body: control_flow.Body,
    trip_count: int,
    condition: bool,
    values: Sequence[RuntimeValue],
) -> tuple[RuntimeValue, ...]:
    """Returns the final state and the scan outputs.

    Chunks double in length until one takes `_CHUNK_SECONDS`. If `run_chunk` is None, or cannot be
    compiled, the loop runs one iteration at a time.
    """
    state, captured = body.split_captures(values)
    state_count, index, chunk_length, chunks = len(state), 0, 1, []
    rows: list[Sequence[RuntimeValue]]
    while condition and index < trip_count:
        if run_chunk is None:
            counter = np.array(index, np.int64, ndmin=len(body.counter_shape))
            flag, *results = run_iteration(counter, *state, *captured, iteration=index)
            index, rows = index + 1, [[y] for y in results[state_count:]]
        else:
            start_time = time.perf_counter()
            bounds = np.array([index, min(index + chunk_length, trip_count)], np.int64)
            try:
                stop, flag, *results = run_chunk(bounds[0, ...], bounds[1, ...], *state, *captured)
            except NeedsHostError:
                run_chunk = None
                continue
            count = control_flow.get_scalar(stop) - index
            index += count
            rows = [list(np.array(np.asarray(y)[:count])) for y in results[state_count:]]
            is_short = time.perf_counter() - start_time < _CHUNK_SECONDS
            chunk_length = max(count * 2 if is_short else count // 2, 1)
        condition, state = bool(control_flow.get_scalar(flag)), results[:state_count]
        if rows:
            chunks.append(rows)
    return *state, *control_flow.collect_scan_outputs(chunks, body.empty_stacks[1 + state_count :])
