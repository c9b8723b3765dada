"""Interleaved timing, error metrics and Markdown tables for the benchmarks."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxort.benchmarking.timing import InterleavedTimer, Schedule


def time_interleaved[Key: Hashable](
    functions: Mapping[Key, Callable[[], object]],
    *,
    rounds: int,
    burst_seconds: float,
    pause_seconds: float = 0,
) -> InterleavedTimer[Key]:
    """Times `functions` in alternation, and returns the timer that holds the durations.

    In each round, each function gets a pause of `pause_seconds`, and then at least three calls
    that last at least `burst_seconds` in total.
    """
    timer = InterleavedTimer(functions, lambda: time.sleep(pause_seconds))
    for _ in range(rounds):
        timer.run_round(Schedule(min_calls=3, min_seconds=burst_seconds))
    return timer


def compute_relative_error(actual: ArrayLike, expected: np.ndarray) -> float:
    difference = np.asarray(actual, np.float64) - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def compute_spectral_distance(actual: ArrayLike, expected: np.ndarray) -> float:
    """Returns the relative error between two waveforms' spectrograms, which ignores phase."""

    def compute_spectrogram(waveform: ArrayLike) -> np.ndarray:
        frames = np.lib.stride_tricks.sliding_window_view(np.ravel(waveform), 1024)[::256]
        return abs(np.fft.rfft(frames * np.hanning(1024)))

    return compute_relative_error(compute_spectrogram(actual), compute_spectrogram(expected))


def print_table(rows: Mapping[str, Mapping[str, float]], columns: Sequence[str] = ()) -> None:
    """Prints `rows` as a Markdown table with `columns`, or by default with all columns."""

    def format_cell(column: str, value: float | None) -> str:
        if value is None:
            return ""
        if "error" in column:
            return f"{value:.0e}"
        if value > 50 or isinstance(value, int):
            return f"{value:.0f}"
        return f"{value:.3f}" if value < 1 and column.endswith("ms") else f"{value:.2f}"

    columns = columns or list(dict.fromkeys(column for row in rows.values() for column in row))
    print("\n| workload |", " | ".join(columns), "|\n|---" + "|--:" * len(columns) + "|")
    for name, row in rows.items():
        print(
            f"| {name} |",
            " | ".join(format_cell(column, row.get(column)) for column in columns),
            "|",
        )
