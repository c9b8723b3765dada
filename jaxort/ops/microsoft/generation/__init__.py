"""GreedySearch, BeamSearch and WhisperBeamSearch, which call a decoder subgraph for each token.

Each is a composite that validates its subgraphs and emits one `Generate` node: see `search.py`.
"""

from collections.abc import Sequence
from typing import Unpack

import numpy as np

from jaxort.ops.common import Graph, GraphBuilder, Value
from jaxort.ops.microsoft.generation import search  # noqa: F401
from jaxort.ops.microsoft.generation.parameters import Attributes
from jaxort.ops.microsoft.generation.signatures import ModelType, parse_signature
from jaxort.ops.registry import MICROSOFT, op

_MASKS = ("vocab_mask", "prefix_vocab_mask", "attention_mask")
_GREEDY_INPUTS = ("input_ids", "max_length", "min_length", "repetition_penalty", *_MASKS)
_BEAM_INPUTS = (
    *("input_ids", "max_length", "min_length", "num_beams", "num_return_sequences"),
    *("length_penalty", "repetition_penalty", *_MASKS, "decoder_input_ids", "logits_processor"),
)
_WHISPER_INPUTS = (*_BEAM_INPUTS, "cross_qk_layer_head", "extra_decoding_ids", "temperature")
_REQUIRED_INPUTS = ("input_ids", "max_length", "num_beams", "num_return_sequences")
_OUTPUTS = ("sequences", "sequences_scores", "scores", "cross_qk", "no_speech_probs")
_GPU_ONLY_NAMES = ("cross_qk", "cross_qk_layer_head", "extra_decoding_ids")


def _register_search(
    op_type: str, input_names: Sequence[str], output_count: int, model_types: Sequence[ModelType]
) -> None:
    """Registers a composite. The first of `model_types` is the default."""

    @op(op_type, domain=MICROSOFT)
    def emit_search(
        *values: Value | None,
        decoder: Graph,
        encoder: Graph | None = None,
        init_decoder: Graph | None = None,
        model_type: int = model_types[0],
        builder: GraphBuilder,
        **attributes: Unpack[Attributes],
    ) -> tuple[Value | None, ...]:
        inputs = _bind_inputs(input_names, values)
        output_names = [
            name for i, name in enumerate(_OUTPUTS[:output_count]) if builder.is_output_used(i)
        ]
        if unsupported := [name for name in _GPU_ONLY_NAMES if name in (*inputs, *output_names)]:
            raise NotImplementedError(f"{unsupported[0]} is not supported")
        if model_type not in model_types:
            raise NotImplementedError(f"model_type {model_type} is not supported")
        _validate_attributes(attributes, output_names)
        graphs = {"decoder": decoder, "encoder": encoder, "init_decoder": init_decoder}
        for graph in graphs.values():
            if graph is not None:
                builder.restore_input_shapes(graph)
        output_names = list(dict.fromkeys(["sequences", *output_names]))
        penalty = inputs.get("length_penalty")
        score_dtype = builder.get_dtype(penalty) if penalty else np.dtype(np.float32)
        results = builder.Generate(
            *inputs.values(),
            **graphs,
            signature=parse_signature(ModelType(model_type), decoder, encoder, init_decoder),
            attributes=attributes,
            input_names=tuple(inputs),
            output_names=tuple(output_names),
            score_dtype=score_dtype,
            outputs=len(output_names),
        )
        results = results if isinstance(results, tuple) else (results,)
        outputs = dict(zip(output_names, results, strict=True))
        for name, value in outputs.items():
            builder.set_dtype(value, np.int32 if name == "sequences" else score_dtype)
        return tuple(map(outputs.get, _OUTPUTS[:output_count]))


def _bind_inputs(names: Sequence[str], values: Sequence[Value | None]) -> dict[str, Value]:
    """Returns the inputs that are not omitted, by name."""
    if len(values) > len(names):
        raise ValueError(f"it takes at most {len(names)} inputs, but has {len(values)}")
    inputs = {name: value for name, value in zip(names, values, strict=False) if value is not None}
    if missing := [name for name in _REQUIRED_INPUTS if name in names and name not in inputs]:
        raise ValueError(f"its input {missing[0]} is missing")
    return inputs


def _validate_attributes(attributes: Attributes, output_names: Sequence[str]) -> None:
    required_names = ["eos_token_id", "pad_token_id"]
    required_names += ["no_speech_token_id"] * ("no_speech_probs" in output_names)
    for name in required_names:
        if not isinstance(token := attributes.get(name), int) or token < 0:
            raise ValueError(f"{name} must be a token id, but is {token}")


_register_search("GreedySearch", _GREEDY_INPUTS, 1, [ModelType.GPT])
_register_search("BeamSearch", _BEAM_INPUTS, 3, list(ModelType))
_register_search("WhisperBeamSearch", _WHISPER_INPUTS, 5, [ModelType.WHISPER])
