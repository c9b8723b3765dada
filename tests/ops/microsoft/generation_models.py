"""Tiny seeded models of GreedySearch, BeamSearch and WhisperBeamSearch.

Each decoder appends a vector to its caches and computes its logits from their sum, so a cache that
is given to the wrong beam changes the result.
"""

import numpy as np
from onnx import TensorProto, helper

from tests import models

WIDTH, PAD, EOS, START = 4, 0, 3, 5
VOCABULARY_SIZE, WHISPER_VOCABULARY_SIZE, FIRST_TIMESTAMP, NO_SPEECH = 12, 70, 12, 10
WHISPER_TOKEN_IDS = {
    "translate_token_id": 7,
    "transcribe_token_id": 8,
    "start_of_lm_token_id": 9,
    "no_speech_token_id": NO_SPEECH,
    "no_timestamps_token_id": 11,
    "beginning_timestamp_token_id": FIRST_TIMESTAMP,
}
_COMMON_INPUTS = "repetition_penalty vocab_mask prefix_vocab_mask attention_mask"
_BEAM_INPUTS = (
    f"num_beams num_return_sequences length_penalty {_COMMON_INPUTS} decoder_input_ids "
    "logits_processor"
)
_INPUTS = {
    "GreedySearch": _COMMON_INPUTS,
    "BeamSearch": _BEAM_INPUTS,
    "WhisperBeamSearch": f"{_BEAM_INPUTS} cross_qk_layer_head extra_decoding_ids temperature",
}


def _make_weights(vocabulary_size):
    rng = np.random.default_rng(0)
    bias = np.zeros(vocabulary_size, np.float32)
    bias[EOS], bias[PAD], bias[FIRST_TIMESTAMP:] = 1, -9, -2.5
    return {
        "embedding": models.sample_array(rng, (vocabulary_size, WIDTH)),
        "projection": models.sample_array(rng, (WIDTH, vocabulary_size)),
        "bias": bias,
        **{f"axis_{i}": np.int64([i]) for i in range(4)},
    }


def _parse_graph(inputs, outputs, body):
    return models.parse_model(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}").graph


def _declare_caches(prefix, kind, length):
    return [f"float[B, 1, {length}, {WIDTH}] {prefix}_{x}_{kind}_0" for x in ("key", "value")]


_LOGITS = """
    sine = Sin(state)
    projected = MatMul(sine, projection)
    logits = Add(projected, bias)
"""


def make_gpt_decoder(extra_inputs=(), position_op="Add"):
    return _parse_graph(
        [
            *("int32[B, S] input_ids", "int32[B, S] position_ids", "int32[B, T] attention_mask"),
            f"float[2, B, 1, P, {WIDTH}] past_0",
            *extra_inputs,
        ],
        [f"float[B, S, {VOCABULARY_SIZE}] logits", f"float[2, B, 1, T, {WIDTH}] present_0"],
        f"""
        tokens = Gather(embedding, input_ids)
        positions = Gather(embedding, position_ids)
        x = {position_op}(tokens, positions)
        heads = Unsqueeze(x, axis_1)
        key = Unsqueeze(heads, axis_0)
        value = Cos(key)
        rows = Concat<axis = 0>(key, value)
        present_0 = Concat<axis = 3>(past_0, rows)
        merged = ReduceSum<keepdims = 0>(present_0, axis_0)
        cache = Squeeze(merged, axis_1)
        float_mask = Cast<to = 1>(attention_mask)
        mask = Unsqueeze(float_mask, axis_1)
        total = MatMul(mask, cache)
        state = Add(total, x)
        {_LOGITS}""",
    )


def _format_decoder_step(tokens, cross_prefix, has_past):
    past_key, past_value = ("past_key_self_0,", "past_value_self_0,") if has_past else ("", "")
    return f"""
        x = Gather(embedding, {tokens})
        key = Unsqueeze(x, axis_1)
        value = Cos(key)
        present_key_self_0 = Concat<axis = 2>({past_key} key)
        present_value_self_0 = Concat<axis = 2>({past_value} value)
        self_rows = Add(present_key_self_0, present_value_self_0)
        cross_rows = Mul({cross_prefix}_key_cross_0, {cross_prefix}_value_cross_0)
        rows = Concat<axis = 2>(self_rows, cross_rows)
        total = ReduceSum<keepdims = 0>(rows, axis_2)
        state = Add(total, x)
        {_LOGITS}"""


def make_encoder(*, is_whisper=False, returns_logits=True):
    if is_whisper:
        inputs = [f"float[B, E, {WIDTH}] encoder_input_ids"]
        body = "encoder_hidden_states = Tanh(encoder_input_ids)"
    else:
        inputs = ["int32[B, E] encoder_input_ids", "int32[B, E] encoder_attention_mask"]
        body = """
            embedded = Gather(embedding, encoder_input_ids)
            float_mask = Cast<to = 1>(encoder_attention_mask)
            mask = Unsqueeze(float_mask, axis_2)
            encoder_hidden_states = Mul(embedded, mask)"""
    body += """
        present_key_cross_0 = Unsqueeze(encoder_hidden_states, axis_1)
        present_value_cross_0 = Cos(present_key_cross_0)"""
    outputs = _declare_caches("present", "cross", "E")
    if returns_logits:
        inputs.append("int32[B, S] decoder_input_ids")
        outputs[:0] = [
            f"float[B, S, {WHISPER_VOCABULARY_SIZE if is_whisper else VOCABULARY_SIZE}] logits",
            f"float[B, E, {WIDTH}] encoder_hidden_states",
            *_declare_caches("present", "self", "S"),
        ]
        body += _format_decoder_step("decoder_input_ids", "present", has_past=False)
    return _parse_graph(inputs, outputs, body)


def make_decoder(encoder_values=(), length=1, vocabulary_size=VOCABULARY_SIZE):
    return _parse_graph(
        [
            f"int32[B, {length}] input_ids",
            *encoder_values,
            *_declare_caches("past", "self", "P"),
            *_declare_caches("past", "cross", "E"),
        ],
        [f"float[B, {length}, {vocabulary_size}] logits", *_declare_caches("present", "self", "T")],
        _format_decoder_step("input_ids", "past", has_past=True),
    )


def make_feeds(**values):
    """Converts `values` to int32 or float32 tensors of at least rank 1."""
    arrays = {name: np.atleast_1d(x) for name, x in values.items()}
    return {k: x.astype("float32" if x.dtype.kind == "f" else "int32") for k, x in arrays.items()}


def make_search_model(op_type, feeds, outputs=("sequences",), **attributes):
    """Returns a model whose node reads `feeds`. An empty name omits one of `outputs`."""
    input_names = ["input_ids", "max_length", "min_length", *_INPUTS[op_type].split()]
    is_whisper = attributes.get("model_type") == 2
    weights = _make_weights(WHISPER_VOCABULARY_SIZE if is_whisper else VOCABULARY_SIZE)
    model = models.parse_model(
        "() => () {}", **{k: x for k, x in weights.items() if k not in feeds}
    )
    model.graph.node.append(
        helper.make_node(
            op_type,
            [name if name in feeds else "" for name in input_names],
            outputs,
            domain="com.microsoft",
            **{"eos_token_id": EOS, "pad_token_id": PAD} | attributes,
        )
    )
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for name, x in feeds.items()
    )
    model.graph.output.extend(
        helper.make_tensor_value_info(
            name, TensorProto.INT32 if name == "sequences" else TensorProto.FLOAT, None
        )
        for name in outputs
        if name
    )
    return model
