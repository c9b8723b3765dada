"""String operators."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jaxort.ops.common import GraphBuilder, HostArray, Value, select_option
from jaxort.ops.registry import INTERNAL, MICROSOFT, op
from jaxort.ops.standard import regex

_CASE_CHANGES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": str.lower,
    "UPPER": str.upper,
}


def _pad_rows(
    rows: Sequence[list[str]], shape: Sequence[int], pad_value: str
) -> tuple[HostArray, HostArray]:
    """Returns `rows` padded to the longest one along a new last axis, and their lengths."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows)).reshape(shape)
    y = np.full((*shape, lengths.max(initial=0)), pad_value, object)
    texts = np.fromiter(itertools.chain.from_iterable(rows), object, lengths.sum())
    y[np.arange(y.shape[-1]) < lengths[..., None]] = texts
    return y, lengths


@op("StringConcat", host_only=True)
def string_concat(a: HostArray, b: HostArray) -> HostArray:
    return np.array(a + b, object)


@op("RegexFullMatch", host_only=True)
def regex_full_match(x: HostArray, *, pattern: str) -> HostArray:
    # re2's Python wrapper is faster on bytes, because it need not convert their offsets.
    matches = map(regex.compile_pattern(pattern).fullmatch, map(str.encode, x.flat))
    return np.fromiter(map(bool, matches), bool, x.size).reshape(x.shape)


@op("StringSplit", host_only=True)
def string_split(
    x: HostArray, *, delimiter: str = "", maxsplit: int = -1
) -> tuple[HostArray, HostArray]:
    texts = x.flat if delimiter else map(str.strip, x.flat)
    rows = [text.split(delimiter or None, maxsplit) if text else [] for text in texts]
    return _pad_rows(rows, x.shape, "")


@op("StringNormalizer", host_only=True)
def string_normalizer(
    x: HostArray,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: bool = False,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> HostArray:
    """Case conversion follows Unicode's default rules, regardless of `locale`."""
    if x.shape[:-1] not in ((), (1,)) or not x.ndim:
        raise ValueError(f"the input must have shape [C] or [1, C], not {list(x.shape)}")
    change_case = select_option("case_change_action", case_change_action, _CASE_CHANGES)
    fold_case = str if is_case_sensitive else str.lower
    folded_stopwords = set(map(fold_case, stopwords))
    words = [change_case(text) for text in x.flat if fold_case(text) not in folded_stopwords]
    return np.array(words or [""], object).reshape(*x.shape[:-1], -1)


@op("Tokenizer", domain=MICROSOFT, host_only=True)
def tokenizer(
    x: HostArray,
    *,
    mark: bool,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> HostArray:
    texts = x.ravel().tolist()
    if not separators:
        rows = list(map(regex.make_findall(tokenexp), texts))
    elif "" in separators:
        rows = list(map(list, texts))
    else:
        first, *rest = map(regex.make_splitter, separators)
        rows = list(map(first, texts))
        for split in rest:
            rows = [[piece for part in row for piece in split(part)] for row in rows]
    rows = [[token for token in row if len(token) >= mincharnum] for row in rows]
    if mark:
        rows = [["\x02", *row, "\x03"] for row in rows]
    tokens, _ = _pad_rows(rows, x.shape, pad_value)
    return tokens


@op("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
    builder: GraphBuilder,
) -> Value:
    pool = pool_strings or pool_int64s
    pool_ranges = enumerate(itertools.pairwise([*ngram_counts, len(pool)]), 1)
    ngrams = [tuple(pool[i : i + n]) for n, bounds in pool_ranges for i in range(*bounds, n)]
    counts = builder.CountGrams(
        x,
        columns=dict(zip(ngrams, ngram_indexes, strict=True)),
        width=max(ngram_indexes) + 1,
        lengths=range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1),
        skips=max_skip_count,
        output_type=np.float32,
    )
    counts = (
        builder.Sign(counts)
        if select_option("mode", mode, {"TF": 0, "IDF": 1, "TFIDF": 0})
        else counts
    )
    if not weights or mode == "TF":
        return counts
    factors = np.ones(max(ngram_indexes) + 1, np.float32)
    factors[list(ngram_indexes)] = weights
    return builder.Mul(counts, factors)


@op("CountGrams", domain=INTERNAL, host_only=True)
def count_grams(
    x: HostArray,
    *,
    columns: Mapping[tuple[str | int, ...], int],
    width: int,
    lengths: range,
    skips: int,
) -> HostArray:
    rows = np.atleast_2d(x)
    (row_count, row_length), flat_indices = rows.shape, [np.zeros(0, int)]
    # Only the unique tokens, and then the unique n-grams, are looked up in Python.
    token_ids: dict[object, int] = collections.defaultdict(itertools.count().__next__)
    ids = np.fromiter(map(token_ids.__getitem__, rows.ravel().tolist()), int).reshape(rows.shape)
    tokens = np.array(list(token_ids), object)
    for n in lengths:
        for step in range(1, 2 + min(skips, row_length) * (n > 1)):
            if (span := (n - 1) * step + 1) > row_length:
                break
            ngrams = np.lib.stride_tricks.sliding_window_view(ids, span, 1)[..., ::step]
            unique_ngrams, inverse = _find_unique_rows(ngrams.reshape(-1, n), len(tokens))
            unique_columns = map(
                columns.get, zip(*tokens[unique_ngrams.T], strict=True), itertools.repeat(-1)
            )
            targets = np.fromiter(unique_columns, int)[inverse].reshape(ngrams.shape[:2])
            flat_indices.append((targets + width * np.arange(row_count)[:, None])[targets >= 0])
    counts = np.bincount(np.concatenate(flat_indices), minlength=row_count * width)
    return counts.astype(np.float32).reshape(*x.shape[:-1], width)


def _find_unique_rows(ngrams: np.ndarray, token_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a superset of the unique rows of `ngrams`, and each row's index in it."""
    unique_rows, inverse = np.arange(token_count)[:, None], ngrams[:, 0]
    for column in ngrams.T[1:]:
        pairs, inverse = np.unique(inverse * token_count + column, return_inverse=True)
        unique_rows = np.column_stack([unique_rows[pairs // token_count], pairs % token_count])
    return unique_rows, inverse
