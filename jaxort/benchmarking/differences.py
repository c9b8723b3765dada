"""The numerical difference between the outputs of two runtimes."""

import math
from collections.abc import Iterator

import numpy as np

# The number of elements converted to float64 at a time, which bounds the size of the copies.
_BLOCK_SIZE = 2**16


def flatten_output(name: str, y: object) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors of the output `y`, each with a name.

    A sequence yields `name.0` and so on. A sequence of maps yields `name.keys` and `name.values`.
    """
    if isinstance(y, list) and y and isinstance(y[0], dict):
        yield f"{name}.keys", np.array(list(y[0]))
        yield f"{name}.values", np.array([list(row.values()) for row in y], np.float32)
    elif isinstance(y, list | dict):
        for key, item in y.items() if isinstance(y, dict) else enumerate(y):
            yield from flatten_output(f"{name}.{key}", item)
    elif y is not None:
        yield name, np.asarray(y)


def get_default_tolerance(y: object) -> float:
    """Returns the default tolerance for the narrowest float in `y`, or 0 if it has no floats."""
    float_itemsizes = [x.itemsize for _, x in flatten_output("", y) if x.dtype.kind not in "biuOU"]
    return 0 if not float_itemsizes else 1e-2 if min(float_itemsizes) < 4 else 1e-4


def compute_error(actual: object, expected: object) -> float:
    """Returns the maximum absolute difference divided by the maximum magnitude in `expected`.

    The result is infinite if the shapes, the strings or the non-finite values differ.
    """
    a, b = (dict(flatten_output("", y)) for y in (actual, expected))
    if {key: y.shape for key, y in a.items()} != {key: y.shape for key, y in b.items()}:
        return math.inf
    return max((_compute_tensor_error(a[key], b[key]) for key in a), default=0.0)


def _compute_tensor_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if "float8" in actual.dtype.name:  # onnxruntime returns float8 as raw bytes.
        expected = expected.view(actual.dtype)
    if np.array_equal(actual, expected):
        return 0.0
    if actual.dtype.kind in "OU":
        return math.inf
    actual, expected = actual.ravel(), expected.ravel()
    blocks = (slice(start, start + _BLOCK_SIZE) for start in range(0, actual.size, _BLOCK_SIZE))
    difference, scale = np.max(
        [_compute_difference_and_scale(actual[block], expected[block]) for block in blocks], 0
    )
    return float(difference / (scale or 1))


def _compute_difference_and_scale(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    if actual.dtype.kind in "biu":  # Python's integers neither round nor overflow.
        differences = actual[actual != expected].astype(object) - expected[actual != expected]
        return float(abs(differences).max(initial=0)), abs(expected.astype(float)).max()
    actual, expected = (y if y.dtype.kind == "c" else y.astype(float) for y in (actual, expected))
    if not (is_finite := np.isfinite(actual) & np.isfinite(expected)).all():
        if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
            return math.inf, 0
        actual, expected = actual[is_finite], expected[is_finite]
    return abs(actual - expected).max(initial=0), abs(expected).max(initial=0)
