"""Feature preprocessing operators: selection, scaling, imputation and categorical encoding."""

import functools
import itertools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxort.ops.common import Array, GraphBuilder, HostArray, Value, select_option
from jaxort.ops.context import LoweringContext
from jaxort.ops.ml.scores import flatten_to_rows, get_compute_dtype
from jaxort.ops.registry import INTERNAL, ML, op
from jaxort.ops.standard.division import true_divide
from jaxort.ops.standard.indexing import gather

_ml = functools.partial(op, domain=ML)


@_ml("ArrayFeatureExtractor", numpy=True)
def array_feature_extractor(x: Array, indices: Array, *, context: LoweringContext) -> Array:
    return gather(x if x.ndim > 1 else x[None], indices.ravel(), axis=-1, context=context)


@_ml("Binarizer")
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


@_ml("FeatureVectorizer")
def feature_vectorizer(first: Array, *rest: Array, inputdimensions: Sequence[int]) -> Array:
    pairs = zip(map(flatten_to_rows, (first, *rest)), inputdimensions, strict=True)
    parts = [jnp.pad(x, [(0, 0), (0, n)])[:, :n] for x, n in pairs]
    return jnp.concatenate(parts, 1, np.float32)


@_ml("Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
    builder: GraphBuilder,
) -> Value:
    missing = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = (
        builder.IsNaN(x)
        if np.isnan(missing)
        else builder.Equal(x, builder.emit_constant_like(missing, x))
    )
    return builder.Where(
        is_missing, builder.emit_constant_like(imputed_value_floats or imputed_value_int64s, x), x
    )


@_ml("Normalizer")
def normalizer(x: jax.Array, *, norm: str = "MAX") -> Array:
    x = x.astype(np.float32)
    norms = {
        "MAX": lambda: x.max(-1, keepdims=True),
        "L1": lambda: jnp.abs(x).sum(-1, keepdims=True),
        "L2": lambda: jnp.sqrt(jnp.square(x).sum(-1, keepdims=True)),
    }
    divisor = select_option("norm", norm, norms)()
    return true_divide(x, jnp.where(divisor == 0, 1, divisor))


@_ml("Scaler")
def scaler(
    x: Value,
    *,
    offset: Sequence[float] = (0,),
    scale: Sequence[float] = (1,),
    builder: GraphBuilder,
) -> Value:
    dtype = get_compute_dtype(builder, x)
    centered = builder.Sub(builder.emit_cast(x, dtype), np.array(offset, dtype))
    return builder.emit_cast(builder.Mul(centered, np.array(scale, dtype)), np.float32)


@op("LookUpStrings", domain=INTERNAL, host_only=True)
def look_up_strings(x: HostArray, *, key_indices: Mapping[str, int], default: int) -> HostArray:
    indices = map(key_indices.get, x.flat, itertools.repeat(default))
    return np.fromiter(indices, np.int32, x.size).reshape(x.shape)


@op("LookUpNumbers", domain=INTERNAL)
def look_up_numbers(x: Array, keys: Array, key_indices: Array) -> Array:
    """Returns the entry of `key_indices` for the key that equals each element of `x`.

    `keys` is sorted, and a NaN key matches NaN. The last entry of `key_indices` is the default.
    """
    i = jnp.searchsorted(keys, x, method="scan_unrolled")
    nearest = keys.take(i, mode="clip")
    is_found = (nearest == x) | (jnp.isnan(nearest) & jnp.isnan(x))
    return key_indices.take(jnp.where(is_found, i, len(keys)), mode="clip")


def _emit_key_lookup(builder: GraphBuilder, x: Value, keys: np.ndarray) -> Value:
    """Emits each element's last index in `keys`, or `len(keys)` if it is absent."""
    if keys.dtype.kind in "OU":
        index_by_key = {key: i for i, key in enumerate(keys.tolist())}
        return builder.LookUpStrings(
            x, key_indices=index_by_key, default=len(keys), output_type=np.int32
        )
    unique_keys, reversed_indices = np.unique(keys[::-1], return_index=True)
    key_indices = np.append(len(keys) - 1 - reversed_indices, len(keys)).astype(np.int32)
    return builder.LookUpNumbers(
        builder.emit_cast(x, keys.dtype), unique_keys, key_indices, output_type=np.int32
    )


def _emit_mapping(
    builder: GraphBuilder, x: Value, keys: np.ndarray, values: np.ndarray, default: npt.ArrayLike
) -> Value:
    if keys.shape != values.shape or not keys.size:
        raise ValueError(
            f"expected one value per key, but got {keys.size} keys and {values.size} values"
        )
    return builder.Gather(
        np.append(values, np.array(default, values.dtype)), _emit_key_lookup(builder, x, keys)
    )


@_ml("CategoryMapper")
def category_mapper(
    x: Value,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
    builder: GraphBuilder,
) -> Value:
    numbers, strings = np.array(cats_int64s), np.array(cats_strings, object)
    if builder.get_dtype(x).kind == "O":
        return _emit_mapping(builder, x, strings, numbers, default_int64)
    return _emit_mapping(builder, x, numbers, strings, default_string)


@_ml("LabelEncoder")
def label_encoder_1(
    x: Value,
    *,
    classes_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
    builder: GraphBuilder,
) -> Value:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
        builder=builder,
    )


@_ml("LabelEncoder", since=2)
def label_encoder(
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: HostArray | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: npt.ArrayLike = (),
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: npt.ArrayLike = (),
    builder: GraphBuilder,
) -> Value:
    def select_nonempty(
        floats: Sequence[float],
        int64s: Sequence[int],
        strings: Sequence[str],
        tensor: npt.ArrayLike,
    ) -> np.ndarray:
        arrays = map(np.array, (floats, int64s, strings, tensor), ("f4", "i8", object, None))
        return max(arrays, key=len)

    keys = select_nonempty(keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = select_nonempty(values_floats, values_int64s, values_strings, values_tensor)
    defaults: dict[str, float | str] = {"f": default_float, "O": default_string}
    default = defaults.get(values.dtype.kind, default_int64)
    return _emit_mapping(
        builder, x, keys, values, default if default_tensor is None else default_tensor
    )


@_ml("OneHotEncoder")
def one_hot_encoder(
    x: Value,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    zeros: bool = True,
    builder: GraphBuilder,
) -> Value:
    keys = np.array(cats_strings or cats_int64s)
    return builder.OneHotCategories(
        _emit_key_lookup(builder, x, keys),
        category_count=len(keys),
        rejects_unknown=not zeros,
        output_type=np.float32,
    )


@op("OneHotCategories", domain=INTERNAL)
def one_hot_categories(
    indices: Array, *, category_count: int, rejects_unknown: bool, context: LoweringContext
) -> Array:
    if rejects_unknown:
        context.require(
            (indices < category_count).all(),
            "an input matches none of the {} categories",
            category_count,
        )
    return jax.nn.one_hot(indices, category_count, dtype=np.float32)
