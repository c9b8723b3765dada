"""Typical programs that use libraries built on onnxruntime: `programs.py NAME DIRECTORY OUTPUT`."""

import contextlib
import pathlib
import sys

import huggingface_hub
import numpy as np

SENTENCES = ["Hello.", "The quick brown fox jumps over the lazy dog.", "It rained all week. " * 9]


def run_fastembed(directory):
    from fastembed import TextEmbedding

    files = ["*.json", "onnx/model.onnx"]
    huggingface_hub.snapshot_download(
        "Xenova/all-MiniLM-L6-v2", allow_patterns=files, local_dir=directory
    )
    (directory / "onnx/model.onnx").replace(directory / "model.onnx")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, specific_model_path=str(directory), threads=2)
    return [*model.embed(SENTENCES, batch_size=2), *model.query_embed("Which animal is lazy?")]


def _generate_speech(texts):
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = [
        huggingface_hub.hf_hub_download("rhasspy/piper-voices", name + suffix)
        for suffix in ("", ".json")
    ]
    voice = PiperVoice.load(*files)
    noiseless_config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return [
        chunk.audio_float_array
        for text in texts
        for chunk in voice.synthesize(text, noiseless_config)
    ]


def run_piper(directory):
    return _generate_speech(SENTENCES[:2])


def run_silero(directory):
    import silero_vad
    import torch

    if not (recording := directory / "speech.npy").exists():
        (speech,) = _generate_speech(SENTENCES[1:2])
        resampled = np.interp(np.arange(0, len(speech), 22050 / 16000), range(len(speech)), speech)
        np.save(recording, np.tile(np.pad(resampled, 12000), 2).astype(np.float32))
    audio, model = torch.from_numpy(np.load(recording)), silero_vad.load_silero_vad(onnx=True)
    spans = [
        [span["start"], span["end"]] for span in silero_vad.get_speech_timestamps(audio, model)
    ]
    assert len(spans) == 2
    return [np.array(spans), model.audio_forward(audio, 16000).numpy()]


def run_optimum(directory):
    """Runs a decoder and an encoder-decoder: greedily, and with beam search and IOBinding."""
    import transformers
    from optimum.utils import NormalizedConfig

    # optimum 2.1 stores these partials in classes, which Python 3.14 binds as methods.
    create_partial = NormalizedConfig.with_args.__func__
    NormalizedConfig.with_args = classmethod(
        lambda *arguments, **options: staticmethod(create_partial(*arguments, **options))
    )
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM

    results = []
    for model_class, name, prompts in (
        (
            ORTModelForCausalLM,
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            ["Once upon a time", "The capital of France is"],
        ),
        (
            ORTModelForSeq2SeqLM,
            "google-t5/t5-small",
            ["translate English to German: " + text for text in SENTENCES[:2]],
        ),
    ):
        if not (exported := directory / model_class.__name__).exists():
            model_class.from_pretrained(name, export=True).save_pretrained(exported)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        for use_io_binding, beam_count in (False, 1), (True, 2):
            model = model_class.from_pretrained(exported, use_io_binding=use_io_binding)
            results.append(
                model.generate(**inputs, max_new_tokens=12, num_beams=beam_count).numpy()
            )
    return results


def _convert_seeded_gpt2(directory, path):
    import torch
    import transformers
    from onnxruntime.transformers import convert_generation
    from transformers.models.gpt2 import modeling_gpt2

    def create_causal_mask(attention_mask, cache_position, **_):
        is_past = torch.arange(attention_mask.shape[1]) <= cache_position[:, None]
        return (1 - is_past.float() * attention_mask[:, None, None].float()) * -10000

    # The converter can export neither the mask nor the fused attention of transformers 4.57.
    modeling_gpt2.create_causal_mask = create_causal_mask
    modeling_gpt2.GPT2PreTrainedModel._supports_sdpa = False
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=101, n_embd=32, n_layer=2, n_head=2, eos_token_id=1, initializer_range=0.3
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(checkpoint := directory / "gpt2")
    arguments = ["-m", str(checkpoint), "--output", str(path), "--output_sequences_scores"]
    with contextlib.chdir(directory):  # The converter writes a report to the working directory.
        convert_generation.convert_generation_model(convert_generation.parse_arguments(arguments))


def run_generation_converter(directory):
    """Runs the BeamSearch model that onnxruntime's converter writes."""
    import onnxruntime

    if not (path := directory / "beam_search.onnx").exists():
        _convert_seeded_gpt2(directory, path)
    counts = {"max_length": 14, "min_length": 1, "num_beams": 3, "num_return_sequences": 2}
    feeds = {name: np.int32([count]) for name, count in counts.items()}
    feeds["input_ids"] = np.int32([[1, 1, 5, 9, 33], [7, 8, 9, 10, 11]])
    feeds["length_penalty"] = feeds["repetition_penalty"] = np.float32([1.3])
    return onnxruntime.InferenceSession(path).run(None, feeds)


if __name__ == "__main__":
    name, directory, result = sys.argv[1:]
    arrays = globals()[f"run_{name}"](pathlib.Path(directory))
    np.savez(result, *arrays, runtime=sys.modules["onnxruntime"].InferenceSession.__module__)
