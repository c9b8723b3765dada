"""Wall-clock timing of function calls. All durations are in seconds."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

# The kernel accounts for the CPU time of other threads only at scheduler ticks.
_IDLE_POLL_INTERVAL = 0.01
_MAX_IDLE_POLLS = 50


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The calls that one function gets in one round.

    After `warmup_calls` untimed calls, timed calls continue until there are at least `min_calls`
    and `min_seconds` have elapsed.
    """

    min_calls: int
    min_seconds: float = 0
    warmup_calls: int = 0


class InterleavedTimer[Key: Hashable]:
    """Times functions in alternation, so that drift in the machine's speed affects all equally.

    Args:
        functions: The functions to time, in the order in which each round calls them.
        prepare: Called in each round before each function's calls, for example to pause.
    """

    def __init__(
        self,
        functions: Mapping[Key, Callable[[], object]],
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        self._functions, self._prepare = functions, prepare
        self._rounds: list[dict[Key, list[float]]] = []

    def run_round(self, schedule: Schedule | Mapping[Key, Schedule]) -> None:
        """Times each function according to `schedule`, which is shared or given by key."""
        self._rounds.append(
            {
                key: self._time_calls(
                    function, schedule if isinstance(schedule, Schedule) else schedule[key]
                )
                for key, function in self._functions.items()
            }
        )

    def get_durations(self, key: Key) -> list[float]:
        """Returns the duration of every timed call of the function `key`."""
        return [duration for durations in self._rounds for duration in durations[key]]

    def compute_median_seconds(self, key: Key) -> float:
        """Returns the median over the rounds of each round's median duration."""
        return statistics.median(self._compute_round_medians(key))

    def compute_speedup(self, key: Key, baseline_key: Key) -> float:
        """Returns the median over the rounds of the baseline's median divided by that of `key`."""
        pairs = zip(*map(self._compute_round_medians, (key, baseline_key)), strict=True)
        return statistics.median(baseline / actual for actual, baseline in pairs)

    def _compute_round_medians(self, key: Key) -> list[float]:
        return [statistics.median(durations[key]) for durations in self._rounds]

    def _time_calls(self, function: Callable[[], object], schedule: Schedule) -> list[float]:
        self._prepare()
        for _ in range(schedule.warmup_calls):
            function()
        durations: list[float] = []
        deadline = time.perf_counter() + schedule.min_seconds
        while len(durations) < schedule.min_calls or time.perf_counter() < deadline:
            durations.append(time_call(function)[0])
        return durations


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Calls `function` once, and returns the duration and the result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def split_calls(call_count: int, round_count: int) -> list[int]:
    """Returns each round's number of calls. With fewer calls than rounds, the last rounds get 0."""
    return [len(range(index, call_count, round_count)) for index in range(round_count)]


def compute_percentiles(durations: Sequence[float]) -> dict[str, float]:
    """Returns the 50th, 90th and 99th percentiles of `durations`, in milliseconds."""
    return {f"p{n}_ms": 1000 * float(np.percentile(durations, n)) for n in (50, 90, 99)}


def wait_until_idle() -> None:
    """Waits until no thread of this process spins, as a runtime's workers do after a call."""
    for _ in range(_MAX_IDLE_POLLS):
        cpu_time = time.process_time()
        time.sleep(_IDLE_POLL_INTERVAL)
        if time.process_time() - cpu_time < _IDLE_POLL_INTERVAL / 10:
            return
