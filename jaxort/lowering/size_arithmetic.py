"""Evaluates host operators on arrays that hold symbolic sizes.

Integer arithmetic returns polynomials, and a comparison returns a bool and adds a guard. Anything
else, such as float arithmetic, returns derived sizes that the host recomputes in each call.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.core import max_dim, min_dim

from jaxort.ops.registry import Operator
from jaxort.shapes import arrays, sizes
from jaxort.shapes.arrays import SizeArray
from jaxort.shapes.sizes import Dim, SymbolicSize

# The operators that only move elements, and the inputs whose elements they move.
_DATA_INPUTS = dict.fromkeys(
    "Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile "  # noqa: SIM905
    "Transpose Unsqueeze".split(),
    slice(0, 1),
) | {"Concat": slice(None), "Where": slice(1, 3)}


def _compute_truncated_quotient(a: Dim, b: Dim) -> Dim:
    quotient = abs(a) // abs(b)
    return quotient if (a < 0) == (b < 0) else -quotient


_INTEGER_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "Abs": abs,
    "Add": operator.add,
    "Cast": lambda n: n,
    "Ceil": lambda n: n,
    "Div": _compute_truncated_quotient,
    "Equal": operator.eq,
    "Floor": lambda n: n,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *numbers: functools.reduce(max_dim, numbers),
    "Min": lambda *numbers: functools.reduce(min_dim, numbers),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_REDUCTIONS: dict[str, Callable[..., Dim]] = {"ReduceProd": math.prod, "ReduceSum": sum}


def evaluate_operator(
    op: Operator, inputs: Sequence[Any], keywords: Mapping[str, object]
) -> tuple[Any, ...]:
    indices = range(len(inputs))
    data_indices = indices[_DATA_INPUTS.get(op.name, slice(0))]
    specialized = [
        i for i in indices if i in op.host_indices or (data_indices and i not in data_indices)
    ]
    inputs = [arrays.resolve_sizes(x, int) if i in specialized else x for i, x in enumerate(inputs)]
    if not any(isinstance(x, SizeArray) for x in inputs):
        return op(*inputs, **keywords)
    if data_indices:
        dtype = arrays.get_element_type(inputs[data_indices[0]])
        objects = [np.asarray(x, object) if i in data_indices else x for i, x in enumerate(inputs)]
        return tuple(arrays.create_array(y, dtype) for y in op(*objects, **keywords))
    samples = op(*(arrays.resolve_sizes(x, _get_sample_value) for x in inputs), **keywords)
    if (exact := _evaluate_symbolically(op.name, inputs, keywords, samples[0])) is not None:
        return (exact,)
    return _create_derived_sizes(op, inputs, keywords, samples)


def _get_sample_value(size: SymbolicSize) -> float:
    return 1 if (hint := sizes.get_hint(size)) is None else hint


def _evaluate_symbolically(
    name: str, inputs: Sequence[Any], keywords: Mapping[str, object], sample: np.ndarray
) -> np.ndarray | None:
    """Returns the result as polynomials, or None unless all values are integers in its dtype."""
    operands = [
        np.asarray(x, object) for x in inputs[: 1 if name in _REDUCTIONS else None] if x is not None
    ]
    elements = [n for x in operands for n in x.flat]
    divides_floats = name in ("Div", "Mod") and sample.dtype.kind == "f"
    if divides_floats or keywords.get("fmod") or not all(map(sizes.is_integral, elements)):
        return None
    to_integers = np.frompyfunc(lambda n: n if isinstance(n, SymbolicSize) else int(n), 1, 1)
    if name in _REDUCTIONS and sample.size == 1:
        result = np.full(sample.shape, None, object)
        result.flat[0] = _REDUCTIONS[name](np.ravel(to_integers(operands[0])))
    elif name in _INTEGER_FUNCTIONS and (sample.dtype != bool or name != "Cast"):
        function = np.frompyfunc(_INTEGER_FUNCTIONS[name], len(operands), 1)
        result = np.asarray(
            function(*(np.asarray(to_integers(x), object) for x in operands)), object
        )
    else:
        return None
    if sample.dtype.kind in "iu":
        min_value, max_value = int(np.iinfo(sample.dtype).min), int(np.iinfo(sample.dtype).max)
    else:
        max_value = {"float32": 2**24, "float64": 2**53, "bool": 1}.get(sample.dtype.name, 0)
        min_value = -max_value
    return (
        arrays.create_array(result, sample.dtype)
        if all(min_value <= n <= max_value for n in result.flat)
        else None
    )


@dataclasses.dataclass(frozen=True)
class _ElementFunction:
    """Computes one element of an operator's results from all the elements of its inputs."""

    op: Operator
    keywords: tuple[tuple[str, object], ...]
    input_types: tuple[tuple[tuple[int, ...], np.dtype] | None, ...]
    output_index: int
    index: int

    def __call__(self, *elements: float) -> float:
        remaining = iter(elements)
        inputs = [
            x and np.fromiter(remaining, x[1], math.prod(x[0])).reshape(x[0])
            for x in self.input_types
        ]
        with np.errstate(all="ignore"):
            result = np.asarray(self.op(*inputs, **dict(self.keywords))[self.output_index])
        return (float if result.dtype.kind in "fV" else int)(result.flat[self.index])


def _create_derived_sizes(
    op: Operator, inputs: Sequence[Any], keywords: Mapping[str, object], samples: Sequence[Any]
) -> tuple[Any, ...]:
    """Returns the results as derived sizes, which the host computes in each call."""
    input_types = tuple(
        None if x is None else (x.shape, arrays.get_element_type(x)) for x in inputs
    )
    input_elements = [n for x in inputs if x is not None for n in np.ravel(x).tolist()]

    def build_result(output: int, sample: np.ndarray) -> np.ndarray:
        element = functools.partial(
            _ElementFunction, op, tuple(keywords.items()), input_types, output
        )
        elements = [
            sizes.apply_on_host(op.name, element(i), *input_elements) for i in range(sample.size)
        ]
        result = arrays.create_array(elements, sample.dtype).reshape(sample.shape)
        return arrays.resolve_sizes(result, int) if sample.dtype == bool else result

    return tuple(build_result(output, np.asarray(sample)) for output, sample in enumerate(samples))
