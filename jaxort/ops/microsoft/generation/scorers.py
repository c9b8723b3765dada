"""The strategies that choose each row's next token from its scores, and collect the results."""

import bisect
from typing import NamedTuple

import numpy as np

from jaxort.ops.microsoft.generation.logits_processors import compute_log_softmax
from jaxort.ops.microsoft.generation.parameters import Attributes, Inputs

_DUPLICATE_BEAM_SCORE = -1e9  # The beams start equal, so only the first may be extended.


class GreedyScorer:
    """Chooses the best token. The EOS token, and all that follow it, become padding."""

    def __init__(self, inputs: Inputs, attributes: Attributes) -> None:
        self._max_length, self._attributes = inputs.max_length, attributes
        self.is_done = np.zeros(len(inputs.input_ids), bool)

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        return logits.copy()

    def select_tokens(
        self, scores: np.ndarray, sequences: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row of `sequences` that each new row extends, and its next token."""
        tokens = scores.argmax(1).astype(np.int32)
        self.is_done |= tokens == self._attributes["eos_token_id"]
        tokens[self.is_done] = self._attributes["pad_token_id"]
        return np.arange(len(tokens)), tokens

    def collect_outputs(self, sequences: np.ndarray) -> dict[str, np.ndarray]:
        return {"sequences": _pad_tokens(sequences, self._max_length, self._attributes)}


class _Hypothesis(NamedTuple):
    score: np.float32
    tokens: np.ndarray


class BeamScorer:
    """Keeps `num_beams` open beams, and as many finished hypotheses, for each batch element."""

    def __init__(self, inputs: Inputs, attributes: Attributes, *, records_scores: bool) -> None:
        self._inputs, self._attributes = inputs, attributes
        batch_size, self._beam_count = len(inputs.input_ids), inputs.num_beams or 1
        self.is_done = np.zeros(batch_size, bool)
        self._beam_scores = np.zeros((batch_size, self._beam_count), np.float32)
        self._beam_scores[:, 1:] = _DUPLICATE_BEAM_SCORE
        self._hypotheses: list[list[_Hypothesis]] = [[] for _ in range(batch_size)]  # Best first.
        self._step_scores: list[np.ndarray] | None = [] if records_scores else None

    def compute_scores(self, logits: np.ndarray) -> np.ndarray:
        return compute_log_softmax(logits)

    def select_tokens(
        self, scores: np.ndarray, sequences: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row of `sequences` that each new row extends, and its next token."""
        beam_count, shape = self._beam_count, self._beam_scores.shape
        scores = scores.reshape(*shape, -1) + self._beam_scores[..., None]
        if self._step_scores is not None:
            self._step_scores.append(scores)
        # Each beam has one EOS token, so at least half of these candidates continue.
        flat_scores = scores.reshape(len(scores), -1)
        indices = np.stack([_find_top_indices(row, 2 * beam_count) for row in flat_scores])
        top_scores = np.take_along_axis(flat_scores, indices, 1)
        top_beams, top_tokens = np.divmod(indices, scores.shape[2])

        source_rows, self._beam_scores = np.zeros(shape, int), np.zeros(shape, np.float32)
        tokens = np.full(shape, self._attributes["pad_token_id"], np.int32)
        for i in np.flatnonzero(~self.is_done).tolist():
            rows = i * beam_count + top_beams[i]
            is_eos = top_tokens[i] == self._attributes["eos_token_id"]
            for rank in np.flatnonzero(is_eos[:beam_count]):
                self._add_hypothesis(i, sequences[rows[rank]], top_scores[i, rank])
            ranks = np.flatnonzero(~is_eos)[:beam_count]
            source_rows[i], tokens[i] = rows[ranks], top_tokens[i, ranks]
            self._beam_scores[i] = top_scores[i, ranks]
            # onnxruntime takes this maximum at an offset of `beam_count` for each batch element,
            # although each has twice as many candidates. The same offset gives the same tokens.
            best_score = top_scores.ravel()[i * beam_count : (i + 2) * beam_count].max()
            self.is_done[i] = self._should_stop(i, best_score, sequences.shape[1])
        return source_rows.ravel(), tokens.ravel()

    def collect_outputs(self, sequences: np.ndarray) -> dict[str, np.ndarray]:
        for (i, beam), score in np.ndenumerate(self._beam_scores):
            if not self.is_done[i]:
                self._add_hypothesis(i, sequences[i * self._beam_count + beam], score)
        max_length = self._inputs.max_length
        best = [each[: self._inputs.num_return_sequences] for each in self._hypotheses]
        tokens = [
            [_pad_tokens(h.tokens, max_length, self._attributes) for h in row] for row in best
        ]
        outputs = {
            "sequences": np.array(tokens),
            "sequences_scores": np.array([[each.score for each in row] for row in best]),
        }
        if steps := self._step_scores:
            skipped_steps = [np.zeros_like(steps[0])] * (max_length - sequences.shape[1])
            outputs["scores"] = np.stack(steps + skipped_steps)
        return outputs

    def _add_hypothesis(self, batch_index: int, tokens: np.ndarray, score: np.float32) -> None:
        hypotheses = self._hypotheses[batch_index]
        hypothesis = _Hypothesis(self._normalize_score(score, len(tokens)), tokens)
        bisect.insort(hypotheses, hypothesis, key=lambda each: -float(each.score))
        del hypotheses[self._beam_count :]

    def _should_stop(self, batch_index: int, best_score: np.float32, length: int) -> bool:
        hypotheses = self._hypotheses[batch_index]
        return len(hypotheses) == self._beam_count and (
            self._attributes.get("early_stopping") == 1
            or bool(hypotheses[-1].score >= self._normalize_score(best_score, length))
        )

    def _normalize_score(self, score: np.float32, length: int) -> np.float32:
        return score / np.float32(length) ** np.float32(self._inputs.length_penalty)


def _find_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the highest scores, in order. The lower index wins a tie."""
    threshold = np.partition(scores, -count)[-count]
    candidates = np.flatnonzero(~(scores < threshold))  # This includes NaN, as `partition` does.
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def _pad_tokens(tokens: np.ndarray, length: int, attributes: Attributes) -> np.ndarray:
    padded = np.full((*tokens.shape[:-1], length), attributes["pad_token_id"], np.int32)
    padded[..., : tokens.shape[-1]] = tokens
    return padded
