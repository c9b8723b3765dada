"""Operators on maps, which run on the host as dicts of Python values."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxort.ops.common import GraphBuilder, HostArray, Value, select_option
from jaxort.ops.registry import INTERNAL, ML, op


@op("ZipMap", domain=ML)
def zip_map(
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    builder: GraphBuilder,
) -> Value:
    output_type = [{object if classlabels_strings else np.int64: np.float32}]
    return builder.RowsToMaps(
        x, keys=classlabels_strings or classlabels_int64s, output_type=output_type
    )


@op("RowsToMaps", domain=INTERNAL, host_only=True)
def rows_to_maps(x: HostArray, *, keys: Sequence[int | str]) -> list[dict[int | str, float]]:
    if x.shape[-1:] != (len(keys),) or x.ndim > 2:
        raise ValueError(f"the input must be a vector or a matrix with {len(keys)} columns")
    return [dict(zip(keys, row, strict=False)) for row in np.atleast_2d(x).tolist()]


@op("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Value,
    *,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
    builder: GraphBuilder,
) -> Value:
    return builder.MapToRow(
        x,
        keys=string_vocabulary or int64_vocabulary,
        dtype=builder.get_dtype(x),
        output_type=builder.get_dtype(x),
    )


@op("CastMap", domain=ML)
def cast_map(
    x: Value,
    *,
    cast_to: str = "TO_FLOAT",
    map_form: str = "DENSE",
    max_map: int = 1,
    builder: GraphBuilder,
) -> Value:
    keys = select_option("map_form", map_form, {"DENSE": None, "SPARSE": range(max_map)})
    dtype = select_option(
        "cast_to", cast_to, {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}
    )
    row = builder.MapToRow(
        x,
        keys=keys,
        dtype=builder.get_dtype(x),
        default_string="0",
        output_type=builder.get_dtype(x),
    )
    return builder.emit_cast(row, dtype)


@op("MapToRow", domain=INTERNAL, host_only=True)
def map_to_row(
    x: Mapping[int | str, float | str],
    *,
    dtype: np.dtype,
    keys: Sequence[int | str] | None = None,
    default_string: str = "",
) -> HostArray:
    """`keys` defaults to the sorted keys of `x`. A missing key gives `default_string`, or 0."""
    default = default_string if dtype.kind == "O" else 0
    return np.array([[x.get(key, default) for key in (sorted(x) if keys is None else keys)]], dtype)
