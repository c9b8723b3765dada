"""The attributes and the inputs of a search, under the names that onnxruntime gives them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Required, Self, TypedDict

import numpy as np

_MAX_LENGTH, _MAX_BEAM_COUNT = 16384, 128  # These are onnxruntime's limits.


class Attributes(TypedDict, total=False):
    eos_token_id: Required[int]
    pad_token_id: Required[int]
    decoder_start_token_id: int
    early_stopping: int
    no_repeat_ngram_size: int
    vocab_size: int
    # The rest apply only to Whisper.
    beginning_timestamp_token_id: int
    decoder_output_cross_qk: int
    no_speech_token_id: int
    no_timestamps_token_id: int
    start_of_lm_token_id: int
    transcribe_token_id: int
    translate_token_id: int


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The inputs of one call. `num_beams` is None in a greedy search."""

    input_ids: np.ndarray
    max_length: int
    min_length: int = 0
    num_beams: int | None = None
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    logits_processor: int = 0
    vocab_mask: np.ndarray | None = None
    prefix_vocab_mask: np.ndarray | None = None
    attention_mask: np.ndarray | None = None
    decoder_input_ids: np.ndarray | None = None

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, object]) -> Self:
        fields: dict[str, Any] = {name: np.asarray(x) for name, x in tensors.items()}
        for name, x in fields.items():
            if not name.endswith(("_ids", "_mask")):
                check_shape(name, x, (1,) if x.ndim else ())
                fields[name] = x.item()
        return cls(**fields)

    def __post_init__(self) -> None:
        beam_count = 1 if self.num_beams is None else self.num_beams
        check_range("the size of input_ids", self.input_ids.size, 1, math.inf)
        check_range("num_beams", beam_count, 1, _MAX_BEAM_COUNT)
        check_range("num_return_sequences", self.num_return_sequences, 1, beam_count)
        check_range("logits_processor", self.logits_processor, 0, math.inf)
        if not self.repetition_penalty > 0:
            raise ValueError(f"repetition_penalty must be positive, not {self.repetition_penalty}")

    def check_max_length(self, prompt_length: int) -> None:
        check_range("max_length", self.max_length, prompt_length + 1, _MAX_LENGTH)


def check_range(name: str, value: float, min_value: float, max_value: float) -> None:
    if not min_value <= value <= max_value:
        raise ValueError(f"{name} must be in [{min_value}, {max_value}], but is {value}")


def check_shape(name: str, x: np.ndarray, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must have the shape {list(shape)}, but has {list(x.shape)}")
