"""Load-time validation of the subgraphs' inputs and outputs, which follow fixed conventions.

    GPT decoder   (input_ids, position_ids, attention_mask, *past) -> (logits, *present)
    encoder       (input_ids, attention_mask, decoder_input_ids) -> (logits, hidden, *self, *cross)
                  or (input_ids, attention_mask) -> (*cross)
    its decoder   (input_ids, *encoder_values, *self, *cross) -> (logits, *self)

`self` and `cross` are the key-value caches of self-attention and cross-attention. Whisper's encoder
takes audio features as its `input_ids`, and no `attention_mask`.
"""

import dataclasses
import enum

import numpy as np

from jaxort.ops.common import Graph

_ENCODER_VALUES = ("encoder_input_ids", "encoder_attention_mask", "encoder_hidden_states")


class ModelType(enum.IntEnum):
    GPT = 0
    T5 = 1
    WHISPER = 2


@dataclasses.dataclass(frozen=True)
class GptSignature:
    """Describes a cache of shape [2, batch, head_count, length, head_size] for each layer."""

    layer_count: int
    head_count: int
    head_size: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class EncoderDecoderSignature:
    """Describes the subgraphs of T5, BART or Whisper.

    Attributes:
        is_whisper: Whether the encoder takes audio features.
        encoder_returns_logits: Whether the encoder also runs the decoder's first step.
        encoder_value_names: The decoder's inputs between `input_ids` and the caches.
        takes_whole_sequence: Whether the decoder takes all the tokens, instead of the last one.
    """

    is_whisper: bool
    encoder_returns_logits: bool
    encoder_value_names: tuple[str, ...]
    takes_whole_sequence: bool


type Signature = GptSignature | EncoderDecoderSignature


def parse_signature(
    model_type: ModelType,
    decoder: Graph,
    encoder: Graph | None,
    init_decoder: Graph | None,
) -> Signature:
    if any(value.name == "past_sequence_length" for value in decoder.inputs):
        raise NotImplementedError(
            "a decoder with past_sequence_length is not supported: export it without "
            "past_present_share_buffer"
        )
    if model_type == ModelType.GPT:
        return _parse_gpt_signature(decoder, init_decoder)
    if encoder is None:
        raise ValueError(f"model_type {model_type} requires an encoder")
    return _parse_encoder_decoder_signature(decoder, encoder, model_type == ModelType.WHISPER)


def _parse_gpt_signature(decoder: Graph, init_decoder: Graph | None) -> GptSignature:
    layer_count = max(len(decoder.outputs) - 1, 1)
    for name, graph in ("decoder", decoder), ("init_decoder", init_decoder):
        if graph is not None:
            _check_counts(name, graph, 3 + layer_count, 1 + layer_count)
    past = decoder.inputs[3]
    match tuple(past.shape or ()), past.dtype:
        case (2, _, int(head_count), _, int(head_size)), dtype if dtype is not None:
            return GptSignature(layer_count, head_count, head_size, dtype.numpy())
    raise ValueError(
        f"the decoder's input {past.name!r} must have the shape [2, batch, heads, length, size] "
        f"with static heads and size, but has {past.shape}"
    )


def _parse_encoder_decoder_signature(
    decoder: Graph, encoder: Graph, is_whisper: bool
) -> EncoderDecoderSignature:
    if any("cross_qk" in (value.name or "") for value in decoder.outputs):
        raise NotImplementedError("a decoder with cross_qk outputs is not supported")
    cache_count = max(len(decoder.outputs) - 1, 1)
    returns_logits = len(encoder.outputs) != cache_count
    _check_counts(
        "encoder",
        encoder,
        1 + (not is_whisper) + returns_logits,
        2 + 2 * cache_count if returns_logits else cache_count,
    )
    names = tuple(value.name or "" for value in decoder.inputs if value.name in _ENCODER_VALUES)
    _check_counts("decoder", decoder, 1 + len(names) + 2 * cache_count, 1 + cache_count)
    takes_whole_sequence = tuple(decoder.inputs[0].shape or ())[1:] != (1,)
    return EncoderDecoderSignature(is_whisper, returns_logits, names, takes_whole_sequence)


def _check_counts(name: str, graph: Graph, *expected: int) -> None:
    if (actual := (len(graph.inputs), len(graph.outputs))) != expected:
        raise ValueError(f"its {name} must have {expected} inputs and outputs, but has {actual}")
