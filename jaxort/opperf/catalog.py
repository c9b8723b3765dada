"""Selects default cases by operator, category or variant."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxort import errors
from jaxort.opperf.cases import Case
from jaxort.opperf.families import (
    FAMILIES,
    arrays,  # noqa: F401
    ml,  # noqa: F401
    networks,  # noqa: F401
    quantized,  # noqa: F401
    with_microsoft_domain,
)

SIZES = {"small": ["small"], "large": ["large"], "both": ["small", "large"]}

_OPERATORS_BY_EXCLUSION_REASON = {
    "its time is that of its subgraph": "If Loop Scan SequenceMap "
    + with_microsoft_domain("BeamSearch GreedySearch WhisperBeamSearch"),
    "it works on sequences": "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty "
    "SequenceErase SequenceInsert SequenceLength SplitToSequence",
    "it works on optionals": "Optional OptionalGetElement OptionalHasElement",
    "it works on maps": "ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer ai.onnx.ml.ZipMap",
    "it decodes a file format": "DequantizePacked ImageDecoder",
    "ONNX has withdrawn it": "Affine Crop DynamicSlice ImageScaler ParametricSoftplus Scale "
    "ScaledTanh Scatter Upsample",
    "it is another form of an operator that has a case": "SimplifiedLayerNormalization "
    + with_microsoft_domain("DequantizeLinear QEmbedLayerNormalization QLinearConv QuantizeLinear")
    + " com.microsoft.DecoderMaskedMultiHeadAttention"
    + " com.microsoft.TransposeMatMul",
}
EXCLUDED_OPERATORS = {
    name: reason
    for reason, names in _OPERATORS_BY_EXCLUSION_REASON.items()
    for name in names.split()
}


def list_default_cases(size: str) -> list[Case]:
    if not isinstance(size, str) or size not in SIZES:
        raise errors.InvalidArgument(f"size must be one of {list(SIZES)}, but is {size!r}.")
    return [
        case
        for category in FAMILIES
        for size_name in SIZES[size]
        for case in _create_category_cases(category, size_name)
    ]


def categories() -> dict[str, list[str]]:
    """Returns the operators of each category."""
    return {
        name: list(dict.fromkeys(case.operator for case in _create_category_cases(name, "small")))
        for name in FAMILIES
    }


def select_cases(
    names: Sequence[str], size: str, inputs: Sequence[Mapping[str, Any]], dtype: DTypeLike | None
) -> list[Case]:
    cases = list_default_cases(size)
    if names:  # A case that matches several names runs once.
        cases = list(
            {id(case): case for name in names for case in _find_cases(name, cases)}.values()
        )
    if inputs:
        first_cases: dict[str, Case] = {}
        for case in cases:
            first_cases.setdefault(case.operator, case)
        cases = [
            case.with_changes(changes).with_fields(variant="sort" * (case.variant == "sort"))
            for case in first_cases.values()
            for changes in inputs
        ]
    return (
        cases if dtype is None else [case.with_dtype(_parse_numeric_dtype(dtype)) for case in cases]
    )


def _create_category_cases(category: str, size: str) -> list[Case]:
    cases = FAMILIES[category](lambda small, large: small if size == "small" else large)
    return [case.with_fields(category=category, size=size) for case in cases]


def _find_cases(name: str, cases: Sequence[Case]) -> list[Case]:
    """Returns the cases that match `name`, which needs a domain only if ONNX has the same name."""
    matches = [
        case for case in cases if name in (case.operator, case.category, case.variant) and name
    ]
    if matches := matches or [case for case in cases if case.operator_key[1] == name]:
        return matches
    for operator, reason in EXCLUDED_OPERATORS.items():
        if name in (operator, operator.rpartition(".")[2]):
            raise errors.InvalidArgument(f"{operator} has no case, as {reason}.")
    known_names = {
        candidate.lower(): candidate
        for case in cases
        for candidate in (case.operator_key[1], case.category)
    }
    suggestions = [
        repr(known_names[match])
        for match in difflib.get_close_matches(str(name).lower(), known_names)
    ]
    hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
    raise errors.InvalidArgument(f"{name!r} matches no operator or category.{hint}")


def _parse_numeric_dtype(dtype: DTypeLike) -> np.dtype:
    with errors.wrap_errors(errors.InvalidArgument, f"dtype {dtype!r} is not a numeric type"):
        if (parsed := np.dtype(dtype)).kind not in "iuf" and "float" not in parsed.name:
            raise TypeError(parsed.name)
    return parsed
