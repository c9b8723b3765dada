"""The decoding loop, which runs on the host and calls the subgraphs through the executor."""

import itertools
from collections.abc import Sequence

import numpy as np

from jaxort.ops.common import NeedsHostError, RuntimeValue
from jaxort.ops.context import LoweringContext
from jaxort.ops.microsoft.generation import decoders, logits_processors
from jaxort.ops.microsoft.generation.parameters import Attributes, Inputs, check_range
from jaxort.ops.microsoft.generation.scorers import BeamScorer, GreedyScorer
from jaxort.ops.microsoft.generation.signatures import GptSignature, Signature
from jaxort.ops.registry import INTERNAL, op
from jaxort.ops.standard.control_flow import Body
from jaxort.typing import PyTree

_TIMESTAMP_PROCESSOR = 1  # The value of `logits_processor` that enables Whisper's timestamps.


@op("Generate", domain=INTERNAL, host_only=True, speculative=True)
def generate(
    *values: RuntimeValue,
    decoder: Body,
    encoder: Body | None = None,
    init_decoder: Body | None = None,
    signature: Signature,
    attributes: Attributes,
    input_names: Sequence[str],
    output_names: Sequence[str],
    score_dtype: np.dtype,
    context: LoweringContext,
) -> tuple[np.ndarray, ...]:
    if not decoder.on_host:
        raise NeedsHostError(f"{context.node} chooses its tokens on the host")
    tensors, captured = decoder.split_captures(values)
    inputs = Inputs.from_tensors(dict(zip(input_names, tensors, strict=True)))
    iterations = itertools.count()

    def bind_body(body: Body | None) -> decoders.RunSubgraph:
        assert body is not None
        return lambda *feeds: body.run(context, *feeds, *captured, iteration=next(iterations))

    model: decoders.Decoder
    if isinstance(signature, GptSignature):
        bodies = bind_body(decoder), bind_body(init_decoder or decoder)
        model, uses_timestamps = decoders.GptDecoder(signature, inputs, attributes, *bodies), False
    else:
        bodies = bind_body(decoder), bind_body(encoder)
        model = decoders.EncoderDecoder(signature, inputs, attributes, *bodies)
        uses_timestamps = signature.is_whisper and inputs.logits_processor == _TIMESTAMP_PROCESSOR
    outputs = _run_search(model, inputs, attributes, output_names, uses_timestamps)
    return outputs["sequences"], *(
        outputs[name].astype(score_dtype, copy=False) for name in output_names[1:]
    )


def _run_search(
    model: decoders.Decoder,
    inputs: Inputs,
    attributes: Attributes,
    output_names: Sequence[str],
    uses_timestamps: bool,
) -> dict[str, np.ndarray]:
    prompt_length, beam_count = model.prompt.shape[1], inputs.num_beams or 1
    inputs.check_max_length(prompt_length)
    scorer = (
        BeamScorer(inputs, attributes, records_scores="scores" in output_names)
        if inputs.num_beams
        else GreedyScorer(inputs, attributes)
    )
    prompt_logits = _get_last_logits(model.run_prompt(), attributes)
    model.repeat_rows(beam_count)
    logits, sequences = prompt_logits.repeat(beam_count, 0), model.prompt.repeat(beam_count, 0)
    while True:
        scores, is_first_step = scorer.compute_scores(logits), sequences.shape[1] == prompt_length
        logits_processors.process_scores(
            scores, sequences, inputs, attributes, is_first_step=is_first_step
        )
        if uses_timestamps:
            logits_processors.apply_timestamp_rules(scores, sequences, attributes)
        source_rows, tokens = scorer.select_tokens(scores, sequences)
        sequences = np.column_stack([sequences[source_rows], tokens])
        if scorer.is_done.all() or sequences.shape[1] == inputs.max_length:
            break
        if beam_count > 1:
            model.gather_caches(source_rows)
        logits = _get_last_logits(model.run_step(sequences), attributes)
    outputs = scorer.collect_outputs(sequences)
    if "no_speech_probs" in output_names:
        log_probabilities = logits_processors.compute_log_softmax(prompt_logits)
        outputs["no_speech_probs"] = np.exp(log_probabilities[:, attributes["no_speech_token_id"]])
    return outputs


def _get_last_logits(logits: PyTree, attributes: Attributes) -> np.ndarray:
    """Returns the last position's logits, without the padding beyond `vocab_size`."""
    logits = np.asarray(logits)[:, -1]
    if (vocab_size := attributes.get("vocab_size", -1)) > 0:
        check_range("vocab_size", vocab_size, 1, logits.shape[1])
        logits = logits[:, :vocab_size]
    return logits.astype(np.float32, copy=False)
