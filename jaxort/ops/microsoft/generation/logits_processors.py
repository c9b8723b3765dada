"""Penalties and masks on the next token's scores, which they modify in place.

`scores` has the shape [rows, vocabulary], and `sequences` the shape [rows, length].
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxort.ops.microsoft.generation.parameters import Attributes, Inputs, check_shape

_MASKED_SCORE = np.finfo(np.float32).min
_MAX_INITIAL_TIMESTAMP_INDEX = 50


def process_scores(
    scores: np.ndarray,
    sequences: np.ndarray,
    inputs: Inputs,
    attributes: Attributes,
    *,
    is_first_step: bool,
) -> None:
    """Applies the processors that all models share, in onnxruntime's order."""
    if inputs.repetition_penalty != 1:
        _penalize_repetitions(scores, sequences, inputs.repetition_penalty)
    if 0 < (ngram_size := attributes.get("no_repeat_ngram_size", 0)) <= sequences.shape[1]:
        _mask_repeated_ngrams(scores, sequences, ngram_size)
    if inputs.vocab_mask is not None:
        check_shape("vocab_mask", inputs.vocab_mask, scores.shape[1:])
        np.copyto(scores, _MASKED_SCORE, where=inputs.vocab_mask == 0)
    if (prefix_mask := inputs.prefix_vocab_mask) is not None and is_first_step:
        check_shape("prefix_vocab_mask", prefix_mask, (len(inputs.input_ids), scores.shape[1]))
        scores[(prefix_mask == 0).repeat(inputs.num_beams or 1, 0)] = _MASKED_SCORE
    if sequences.shape[1] < inputs.min_length:
        scores[:, attributes["eos_token_id"]] = _MASKED_SCORE
    if inputs.temperature > 0 and inputs.temperature != 1:
        scores /= inputs.temperature


def _penalize_repetitions(scores: np.ndarray, sequences: np.ndarray, penalty: float) -> None:
    repeated = np.take_along_axis(scores, sequences, 1)
    penalized = np.where(repeated < 0, repeated * penalty, repeated / penalty)
    np.put_along_axis(scores, sequences, penalized, 1)


def _mask_repeated_ngrams(scores: np.ndarray, sequences: np.ndarray, size: int) -> None:
    ngrams = sliding_window_view(sequences, size, 1)
    rows, starts = (ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(2).nonzero()
    scores[rows, ngrams[rows, starts, -1]] = _MASKED_SCORE


def apply_timestamp_rules(scores: np.ndarray, sequences: np.ndarray, ids: Attributes) -> None:
    """Makes Whisper's timestamp tokens come in pairs, and never decrease."""
    try:
        first_timestamp = ids["beginning_timestamp_token_id"]
        scores[:, [ids["no_timestamps_token_id"], ids["start_of_lm_token_id"]]] = _MASKED_SCORE
        prompt_tokens = [
            ids["decoder_start_token_id"],
            ids["translate_token_id"],
            ids["transcribe_token_id"],
        ]
    except KeyError as error:
        raise ValueError(f"logits_processor 1 requires the attribute {error}") from None
    for row, tokens in zip(scores, sequences, strict=True):
        is_timestamp = tokens >= first_timestamp
        has_started = is_timestamp[:-1].any()
        if has_started:
            row[prompt_tokens] = _MASKED_SCORE
        else:
            row[first_timestamp + _MAX_INITIAL_TIMESTAMP_INDEX + 1 :] = _MASKED_SCORE
        ends_segment = has_started and is_timestamp[-1] and not is_timestamp[-2]
        if ends_segment:
            row[: ids["eos_token_id"]] = _MASKED_SCORE
        elif is_timestamp[-1]:
            row[first_timestamp:] = _MASKED_SCORE
        if is_timestamp.any():
            min_timestamp = tokens[is_timestamp][-1] + (not ends_segment)
            row[first_timestamp:min_timestamp] = _MASKED_SCORE
        if np.logaddexp.reduce(row[first_timestamp:]) > row[:first_timestamp].max():
            row[:first_timestamp] = _MASKED_SCORE


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
