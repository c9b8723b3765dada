"""Groups the sizes that a trace's guards require to be equal."""

import collections

from jaxort.shapes import sizes
from jaxort.shapes.sizes import Dim, ShapeEnv, SymbolicSize


class SizeEquivalence:
    """The equalities that `shape_env` has when this is created."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        self._neighbors: dict[Dim, list[Dim]] = collections.defaultdict(list)
        for a, b in shape_env.equalities:
            self._neighbors[a].append(b)
            self._neighbors[b].append(a)
        self._representatives: dict[Dim, Dim] = {}

    def get_representative(self, size: Dim) -> Dim:
        """Returns the most tightly bounded of the sizes that equal `size`, such as a constant."""
        if not isinstance(size, SymbolicSize):
            return size
        if size not in self._representatives:
            group: dict[Dim, None] = {size: None}
            members: list[Dim] = [size]
            for member in members:
                members += [other for other in self._neighbors[member] if other not in group]
                group.update(dict.fromkeys(members))
            best = min(group, key=lambda n: (sizes.get_upper_bound(n), len(sizes.get_terms(n))))
            self._representatives.update({n: best for n in group if isinstance(n, SymbolicSize)})
        return self._representatives[size]
