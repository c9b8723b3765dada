"""Adapters that feed the subgraphs, and keep their key-value caches between steps.

The encoder and the prompt run once for each batch element. Later steps have a row for each beam.
"""

import abc
from collections.abc import Callable, Sequence

import numpy as np

from jaxort.ops.microsoft.generation.parameters import Attributes, Inputs, check_range, check_shape
from jaxort.ops.microsoft.generation.signatures import EncoderDecoderSignature, GptSignature
from jaxort.typing import PyTree

type RunSubgraph = Callable[..., list[PyTree]]


class Decoder(abc.ABC):
    """Computes logits of shape [rows, length, vocabulary].

    Attributes:
        prompt: The tokens that each batch element's sequences start with.
    """

    prompt: np.ndarray
    _caches: Sequence[PyTree]  # The caches of self-attention.
    _constants: Sequence[PyTree]  # The values that all the beams of a batch element share.
    _cache_batch_axis = 0

    @abc.abstractmethod
    def run_prompt(self) -> PyTree: ...

    @abc.abstractmethod
    def run_step(self, sequences: np.ndarray) -> PyTree:
        """Returns the logits for `sequences`, whose last tokens are not yet in the caches."""

    def repeat_rows(self, beam_count: int) -> None:
        if beam_count > 1:
            self._constants = [np.asarray(x).repeat(beam_count, 0) for x in self._constants]
            self.gather_caches(np.arange(len(self.prompt)).repeat(beam_count))

    def gather_caches(self, rows: np.ndarray) -> None:
        self._caches = [np.asarray(x).take(rows, self._cache_batch_axis) for x in self._caches]


class GptDecoder(Decoder):
    _cache_batch_axis = 1

    def __init__(
        self,
        signature: GptSignature,
        inputs: Inputs,
        attributes: Attributes,
        run_decoder: RunSubgraph,
        run_init_decoder: RunSubgraph,
    ) -> None:
        self._run_decoder, self._run_init_decoder = run_decoder, run_init_decoder
        self.prompt = inputs.input_ids
        _check_rank("input_ids", self.prompt, 2)
        self._is_token = self.prompt != attributes["pad_token_id"]
        next_positions = self._is_token.sum(1, np.int32, keepdims=True)
        self._constants = _get_attention_mask(inputs, self._is_token), next_positions
        cache_shape = 2, len(self.prompt), signature.head_count, 0, signature.head_size
        self._caches = [np.empty(cache_shape, signature.dtype)] * signature.layer_count

    def run_prompt(self) -> PyTree:
        positions = (self._is_token.cumsum(1, np.int32) - 1) * self._is_token
        logits, *self._caches = self._run_init_decoder(
            self.prompt, positions, self._constants[0], *self._caches
        )
        return logits

    def run_step(self, sequences: np.ndarray) -> PyTree:
        prompt_mask, next_positions = self._constants
        generated_count = sequences.shape[1] - self.prompt.shape[1]
        logits, *self._caches = self._run_decoder(
            sequences[:, -1:].copy(),
            next_positions + (generated_count - 1),
            np.pad(prompt_mask, [(0, 0), (0, generated_count)], constant_values=1),
            *self._caches,
        )
        return logits


class EncoderDecoder(Decoder):
    def __init__(
        self,
        signature: EncoderDecoderSignature,
        inputs: Inputs,
        attributes: Attributes,
        run_decoder: RunSubgraph,
        run_encoder: RunSubgraph,
    ) -> None:
        self._signature, self._run_decoder, self._run_encoder = signature, run_decoder, run_encoder
        _check_rank("input_ids", inputs.input_ids, 3 if signature.is_whisper else 2)
        batch_size = len(inputs.input_ids)
        self._encoder_inputs = {"encoder_input_ids": inputs.input_ids}
        if not signature.is_whisper:
            # Only left padding is masked, since a final EOS token may equal the padding token.
            is_token = np.logical_or.accumulate(inputs.input_ids != attributes["pad_token_id"], 1)
            self._encoder_inputs["encoder_attention_mask"] = _get_attention_mask(inputs, is_token)
        if signature.is_whisper and inputs.decoder_input_ids is not None:
            self.prompt = inputs.decoder_input_ids
            _check_rank("decoder_input_ids", self.prompt, 2)
            check_shape("decoder_input_ids", self.prompt, (batch_size, self.prompt.shape[1] or 1))
        else:
            start_token = attributes.get("decoder_start_token_id", -1)
            check_range("decoder_start_token_id", start_token, 0, np.iinfo(np.int32).max)
            self.prompt = np.full((batch_size, 1), start_token, np.int32)

    def run_prompt(self) -> PyTree:
        values, names = self._encoder_inputs, self._signature.encoder_value_names
        if not self._signature.encoder_returns_logits:
            cross_caches = self._run_encoder(*values.values())
            self._constants = [*(values[name] for name in names), *cross_caches]
            self._caches = [np.empty((*x.shape[:2], 0, x.shape[3]), x.dtype) for x in cross_caches]
            return self.run_step(self.prompt)
        logits, hidden_states, *caches = self._run_encoder(*values.values(), self.prompt)
        values = {**values, "encoder_hidden_states": hidden_states}
        self._caches, cross_caches = caches[: len(caches) // 2], caches[len(caches) // 2 :]
        self._constants = [*(values[name] for name in names), *cross_caches]
        return logits

    def run_step(self, sequences: np.ndarray) -> PyTree:
        tokens = sequences if self._signature.takes_whole_sequence else sequences[:, -1:].copy()
        value_count = len(self._signature.encoder_value_names)
        logits, *self._caches = self._run_decoder(
            tokens, *self._constants[:value_count], *self._caches, *self._constants[value_count:]
        )
        return logits


def _get_attention_mask(inputs: Inputs, default: np.ndarray) -> np.ndarray:
    if inputs.attention_mask is None:
        return default.astype(np.int32)
    check_shape("attention_mask", inputs.attention_mask, default.shape)
    return inputs.attention_mask


def _check_rank(name: str, x: np.ndarray, rank: int) -> None:
    if x.ndim != rank:
        raise ValueError(f"{name} must have rank {rank}, but has the shape {list(x.shape)}")
