import os
from unittest import mock

import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort import errors, pipeline
from jaxort.runtime import model_cache
from tests import models
from tests.ops.microsoft import generation_models as tiny
from tests.runtime import model_cache_test

PROMPTS = [[0, 0, 7, 2], [4, 9, 0, 6], [1, 8, 5, 11]]
FEATURES = models.sample_array(np.random.default_rng(1), (2, 3, tiny.WIDTH))
ALL_OUTPUTS = ("sequences", "sequences_scores", "scores")
ENCODER_MASK = "int32[B, E] encoder_attention_mask"
MASKS = {
    "vocab_mask": np.arange(tiny.VOCABULARY_SIZE) % 5 != 1,
    "prefix_vocab_mask": np.arange(3 * tiny.VOCABULARY_SIZE).reshape(3, -1) % 7 > 2,
    "attention_mask": [[0, 1, 1, 1], [0, 0, 1, 1], [1, 1, 1, 1]],
}
BEAM_DEFAULTS = {
    "input_ids": PROMPTS,
    "max_length": 12,
    "min_length": 0,
    "num_beams": 3,
    "num_return_sequences": 2,
    "length_penalty": 1.0,
    "repetition_penalty": 1.0,
}
BEAM_VARIANTS = (
    {},
    {"num_beams": 1, "num_return_sequences": 1},
    {"num_return_sequences": 3, "length_penalty": 0.0},
    {"min_length": 9, "length_penalty": 2.0, "repetition_penalty": 1.7},
    {"max_length": 5, "repetition_penalty": 0.5},
)


def create_session(model):
    """The interpreter serves every cache length without compiling a program for it."""
    return models.create_session(model, compilation="background")


def pad_finished_sequences(sequences, prompt_length):
    """onnxruntime's GreedySearch does not initialize the columns after all rows have ended."""
    has_ended = np.logical_or.accumulate(sequences[:, prompt_length:] == tiny.PAD, 1)
    sequences[:, prompt_length:][:, has_ended.all(0)] = tiny.PAD
    return sequences


def make_gpt_model(feeds, op_type="BeamSearch", **keywords):
    return tiny.make_search_model(op_type, feeds, **{"decoder": tiny.make_gpt_decoder()} | keywords)


def make_whisper_model(feeds, op_type="WhisperBeamSearch", **keywords):
    return tiny.make_search_model(
        op_type,
        feeds,
        encoder=tiny.make_encoder(is_whisper=True),
        decoder=tiny.make_decoder(vocabulary_size=tiny.WHISPER_VOCABULARY_SIZE),
        model_type=2,
        decoder_start_token_id=tiny.START,
        **keywords,
    )


class AgreementTest(parameterized.TestCase):
    def assert_agrees(self, model, defaults, variants, create=create_session):
        """Compares the model with onnxruntime on each of `variants`, and returns the sequences."""
        session, sequences = create(model), []
        for variant in variants:
            feeds = tiny.make_feeds(**defaults | variant)
            actual, expected = session.run(None, feeds), models.run_onnxruntime(model, feeds)
            if len(actual) > 2:  # onnxruntime does not initialize the steps after the last.
                is_computed = actual[2].any((1, 2, 3))
                self.assertTrue(is_computed[0])
                actual[2], expected[2] = (x[2][is_computed].clip(-1e4) for x in (actual, expected))
                np.testing.assert_allclose(actual[2], expected[2], atol=1e-3)
            if actual[0].ndim == 2:
                expected[0] = pad_finished_sequences(expected[0], feeds["input_ids"].shape[1])
            for pair in zip(actual, expected, strict=True):
                models.assert_close(*pair, 1e-4)
            sequences.append(actual[0])
        return sequences

    @parameterized.parameters(({}, 0), (MASKS, 2), ({}, 1))
    def test_greedy_search(self, masks, ngram_size):
        defaults = {"input_ids": PROMPTS, "max_length": 12, "min_length": 0} | masks
        defaults["repetition_penalty"] = 1.0
        model = make_gpt_model(
            tiny.make_feeds(**defaults), "GreedySearch", no_repeat_ngram_size=ngram_size
        )
        variants = {}, {"min_length": 9, "repetition_penalty": 3.0}, {"max_length": 5}
        self.assert_agrees(model, defaults, variants)

    @parameterized.named_parameters(
        ("defaults", {}, {}),
        ("masks", MASKS, {"no_repeat_ngram_size": 2}),
        ("early_stopping", {}, {"early_stopping": 1, "no_repeat_ngram_size": 3}),
        ("init_decoder", {}, {"init_decoder": tiny.make_gpt_decoder(position_op="Sub")}),
    )
    def test_gpt_beam_search(self, inputs, attributes):
        defaults = BEAM_DEFAULTS | inputs
        model = make_gpt_model(tiny.make_feeds(**defaults), outputs=ALL_OUTPUTS, **attributes)
        self.assert_agrees(model, defaults, BEAM_VARIANTS)

    def test_compiled_subgraph_with_captured_feed(self):
        defaults = BEAM_DEFAULTS | {"bias": np.linspace(1, 0, tiny.VOCABULARY_SIZE)}
        model = make_gpt_model(tiny.make_feeds(**defaults), outputs=ALL_OUTPUTS[:2])
        with models.use_poisoned_padding():
            self.assert_agrees(model, defaults, [{"max_length": 8}], models.create_session)

    @parameterized.named_parameters(
        ("cross_caches_only", False, [ENCODER_MASK], 1, {}),
        ("masks", True, [ENCODER_MASK], 1, MASKS),
        ("whole_sequence", True, [ENCODER_MASK], "S", {"decoder_input_ids": [[1, 2]] * 3}),
        (
            "all_encoder_values",
            True,
            ["int32[B, E] encoder_input_ids", ENCODER_MASK, "float[B, E, 4] encoder_hidden_states"],
            1,
            {},
        ),
    )
    def test_t5_beam_search(self, returns_logits, encoder_values, length, inputs):
        defaults = BEAM_DEFAULTS | inputs
        model = tiny.make_search_model(
            "BeamSearch",
            tiny.make_feeds(**defaults),
            ALL_OUTPUTS,
            encoder=tiny.make_encoder(returns_logits=returns_logits),
            decoder=tiny.make_decoder(encoder_values, length),
            model_type=1,
            decoder_start_token_id=tiny.START,
        )
        self.assert_agrees(model, defaults, BEAM_VARIANTS)

    def test_beam_search_on_whisper(self):
        defaults = BEAM_DEFAULTS | {"input_ids": FEATURES}
        model = make_whisper_model(tiny.make_feeds(**defaults), "BeamSearch", outputs=ALL_OUTPUTS)
        self.assert_agrees(model, defaults, BEAM_VARIANTS[:2])

    def test_whisper_beam_search(self):
        defaults = BEAM_DEFAULTS | {
            "input_ids": FEATURES,
            "decoder_input_ids": [[tiny.START, 8], [tiny.START, 7]],
            "logits_processor": 1,
            "temperature": 1.0,
        }
        model = make_whisper_model(
            tiny.make_feeds(**defaults), outputs=ALL_OUTPUTS, **tiny.WHISPER_TOKEN_IDS
        )
        variants = (
            *BEAM_VARIANTS,
            {"logits_processor": 0},
            {"temperature": 0.6},
            {"temperature": 1.5},
            {"decoder_input_ids": [[tiny.START, 8, tiny.FIRST_TIMESTAMP]] * 2},
        )
        sequences = self.assert_agrees(model, defaults, variants)
        self.assertTrue((sequences[0] >= tiny.FIRST_TIMESTAMP).any())

    def test_no_speech_probabilities_are_softmax_of_first_logits(self):
        """onnxruntime's CPU provider leaves this output uninitialized."""
        feeds = tiny.make_feeds(**BEAM_DEFAULTS | {"input_ids": FEATURES, "max_length": 3})
        outputs = (*ALL_OUTPUTS, "", "no_speech_probs")
        model = make_whisper_model(feeds, outputs=outputs, **tiny.WHISPER_TOKEN_IDS)
        first_scores = models.run_onnxruntime(model, feeds)[2][0, :, 0]
        actual = create_session(model).run(["no_speech_probs"], feeds)[0]
        models.assert_close(actual, np.exp(first_scores[:, tiny.NO_SPEECH]), 1e-4)

    def test_vocab_size_excludes_padded_logits(self):
        """onnxruntime's CPU provider misreads padded logits, so its model has a mask instead."""
        feeds = tiny.make_feeds(input_ids=PROMPTS, max_length=10, min_length=9)
        masked = feeds | tiny.make_feeds(vocab_mask=np.arange(tiny.VOCABULARY_SIZE) < 5)
        (expected,) = models.run_onnxruntime(make_gpt_model(masked, "GreedySearch"), masked)
        session = create_session(make_gpt_model(feeds, "GreedySearch", vocab_size=5))
        models.assert_close(session.run(None, feeds)[0], expected)

    def test_constant_inputs(self):
        constants = tiny.make_feeds(input_ids=PROMPTS, max_length=6)
        model = make_gpt_model(constants, "GreedySearch")
        del model.graph.input[:]
        model.graph.initializer.extend(
            models.parse_model("() => () {}", **constants).graph.initializer
        )
        models.assert_agrees(model, {})

    def test_jax_function(self):
        feeds = tiny.make_feeds(input_ids=PROMPTS, max_length=6)
        model = make_gpt_model(feeds, "GreedySearch")
        models.assert_close(jaxort.load(model)(**feeds), *models.run_onnxruntime(model, feeds))

    def test_plan_is_restored_from_model_cache(self):
        directory = self.create_tempdir().full_path
        self.enter_context(
            mock.patch.dict(os.environ, JAXORT_CACHE_DIR=directory, JAXORT_CACHE_MB="9")
        )
        self.enter_context(mock.patch.object(model_cache, "_MIN_MODEL_BYTES", 0))
        model = make_gpt_model(tiny.make_feeds(**BEAM_DEFAULTS))
        path = self.create_tempfile("model.onnx", model.SerializeToString(), "wb").full_path
        with mock.patch.object(pipeline, "make_plan", wraps=pipeline.make_plan) as make_plan:
            for _ in range(2):
                self.assert_agrees(model, BEAM_DEFAULTS, [{}], lambda _: create_session(path))
                model_cache_test.wait_for_writers()
        make_plan.assert_called_once()


class ErrorsTest(parameterized.TestCase):
    @parameterized.parameters(
        ({"max_length": 4}, r"max_length must be in \[5, 16384\], but is 4"),
        ({"max_length": 2**31 - 1}, "max_length must be in"),
        ({"max_length": [8, 9]}, r"max_length must have the shape \[1\]"),
        ({"num_beams": 0}, "num_beams must be in"),
        ({"num_return_sequences": 4}, r"num_return_sequences must be in \[1, 3\]"),
        ({"repetition_penalty": 0.0}, "repetition_penalty must be positive"),
        ({"input_ids": [1, 2]}, "input_ids must have rank 2"),
        ({"input_ids": np.zeros((1, 0), int)}, "the size of input_ids"),
        ({"vocab_mask": [1]}, r"vocab_mask must have the shape \[12\]"),
        ({"prefix_vocab_mask": [[1] * 12]}, r"prefix_vocab_mask must have the shape \[3, 12\]"),
        ({"attention_mask": [[1]]}, r"attention_mask must have the shape \[3, 4\]"),
    )
    def test_invalid_input_is_named(self, inputs, message):
        feeds = tiny.make_feeds(**BEAM_DEFAULTS | inputs)
        with self.assertRaisesRegex(errors.Fail, f"BeamSearch.*{message}"):
            create_session(make_gpt_model(feeds)).run(None, feeds)

    @parameterized.named_parameters(
        ("no_encoder", {"model_type": 1}, errors.InvalidGraph, "requires an encoder"),
        ("negative_token", {"eos_token_id": -1}, errors.InvalidGraph, "eos_token_id must be"),
        (
            "decoder_type",
            {"decoder": tiny.make_decoder()},
            errors.InvalidGraph,
            "past_key_cross_0. must have the shape",
        ),
        ("model_type", {"model_type": 3}, errors.NotImplemented, "model_type 3"),
        (
            "shared_buffer",
            {"decoder": tiny.make_gpt_decoder(["int32[1] past_sequence_length"])},
            errors.NotImplemented,
            "past_present_share_buffer",
        ),
    )
    def test_node_is_rejected_at_load(self, attributes, error_type, message):
        with self.assertRaisesRegex(error_type, f"BeamSearch.*{message}"):
            create_session(make_gpt_model(tiny.make_feeds(**BEAM_DEFAULTS), **attributes))

    def test_extra_decoding_ids_are_rejected_at_load(self):
        feeds = tiny.make_feeds(**BEAM_DEFAULTS, extra_decoding_ids=[[1]])
        with self.assertRaisesRegex(errors.NotImplemented, "extra_decoding_ids is not supported"):
            create_session(make_whisper_model(feeds))
