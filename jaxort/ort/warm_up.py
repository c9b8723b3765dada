"""The calls that `InferenceSession.warm_up` makes."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from jaxort import errors, forking
from jaxort.graph.interface import Port
from jaxort.shapes import buckets


def iterate_size_combinations(sizes: Mapping[str, Iterable[int]]) -> Iterable[dict[str, int]]:
    """Yields every combination of the buckets' endpoints, with a progress bar on a terminal."""
    endpoints = [_find_bucket_endpoints(name, values) for name, values in sizes.items()]
    # The first two calls differ in every size, so the session detects all dynamic dimensions at
    # once.
    extremes = [tuple(points[index] for points in endpoints) for index in (-1, 0)]
    calls = dict.fromkeys([*extremes, *itertools.product(*endpoints)])
    with forking.delay_fork():  # tqdm takes a lock, and imports modules.
        import tqdm

        progress = tqdm.tqdm(calls, "Compiling", unit="shape", disable=None, leave=False)
    for combination in progress:
        yield dict(zip(sizes, combination, strict=True))


def _find_bucket_endpoints(name: str, values: Iterable[int]) -> list[int]:
    """Returns the minimum and the maximum of `values` within each bucket."""
    ordered = sorted(values) if isinstance(values, Iterable) else [values]
    if not ordered or ordered[0] < 0:
        raise errors.InvalidArgument(f"{name} must have at least one size, and none below 0.")
    groups = itertools.groupby(ordered, lambda n: buckets.get_bucket(int(n), with_headroom=False))
    return sorted(
        {
            endpoint
            for _, group in groups
            for members in [list(group)]
            for endpoint in (members[0], members[-1])
        }
    )


def make_feed_factory(
    ports: Sequence[Port], size_names: Collection[str]
) -> Callable[..., dict[str, np.ndarray]]:
    """Returns a function that creates feeds for `ports` from their symbolic dimensions' sizes."""
    shapes = [(None,) if port.shape is None else port.shape for port in ports]
    symbolic_dimensions = {n for shape in shapes for n in shape if not isinstance(n, int)}
    if symbolic_dimensions != set(size_names):
        declared = {port.name: port.shape for port in ports}
        raise errors.InvalidArgument(
            f"warm_up got the sizes {list(size_names)}, but the inputs are {declared}. "
            "Pass a size for each symbolic dimension, or pass make_feeds."
        )

    def create_feeds(**sizes: int) -> dict[str, np.ndarray]:
        return {
            port.name: np.full(
                [sizes.get(str(n), n) for n in shape], port.dtype.kind == "f", port.dtype
            )
            for port, shape in zip(ports, shapes, strict=True)
        }

    return create_feeds
