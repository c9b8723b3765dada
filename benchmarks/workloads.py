"""The timed workloads: each has a model, feeds, and a tolerance relative to onnxruntime."""

import dataclasses
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from benchmarks import inputs, models, timing
from benchmarks.inputs import Feeds
from benchmarks.runtimes import Run


def compute_first_output(run: Run, feeds: Feeds) -> np.ndarray:
    return run(feeds)[0]


def generate_tokens(run: Run, feeds: Feeds) -> np.ndarray:
    """Returns 64 tokens from greedy decoding."""
    tokens = []
    for _ in range(64):
        logits, *present = run(feeds)
        tokens.append(logits[:, -1:].argmax(-1))
        feeds = inputs.create_decoder_step_feeds(tokens[-1], present)
    return np.concatenate(tokens, axis=1)


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    create_feeds: Callable[[], Feeds]
    tolerance: float = 1e-4
    distance: Callable[..., float] = timing.compute_relative_error
    driver: Callable[[Run, Feeds], np.ndarray] = compute_first_output
    skipped_runtimes: tuple[str, ...] = ()  # The runtimes that cannot run it.


@cache
def _compute_prefill_cache() -> list[np.ndarray]:
    """Returns a real key/value cache, since a random one makes attention ill-conditioned."""
    import onnxruntime

    session = onnxruntime.InferenceSession(models.get_model_path("smollm2"))
    return session.run(
        None, inputs.create_decoder_prompt_feeds(np.random.default_rng(0).integers(200, 20000, 400))
    )[1:]


def create_smollm2_feeds(past_length: int) -> Feeds:
    past_cache = [x[:, :, :past_length].copy() for x in _compute_prefill_cache()]
    return inputs.create_decoder_step_feeds(np.array([[1000 + past_length]]), past_cache)


def create_kokoro_feeds(count: int) -> Feeds:
    return inputs.create_styled_phoneme_feeds(count, models.get_kokoro_voice_path())


# `jit` cannot run workloads whose shapes are data-dependent or change on every call.
_JIT = ("jaxort.load",)
# OpenVINO has no tree ensembles, and rejects a pooling window larger than its input.
_OPENVINO = ("openvino",)

MAIN = {
    "resnet50": Workload("resnet50", partial(inputs.create_pixel_feeds, 1)),
    "resnet50-int8": Workload("resnet50_int8", partial(inputs.create_pixel_feeds, 1), 3e-2),
    "mobilenetv2": Workload("mobilenetv2", partial(inputs.create_pixel_feeds, 1)),
    "vit": Workload("vit", partial(inputs.create_pixel_feeds, 1)),
    "minilm-1x16": Workload("minilm", partial(inputs.create_token_feeds, 1, 16)),
    "minilm-16x128": Workload("minilm", partial(inputs.create_token_feeds, 16, 128)),
    "minilm-int8-1x128": Workload("minilm_int8", partial(inputs.create_token_feeds, 1, 128), 0.2),
    "smollm2-64-tokens": Workload(
        "smollm2", inputs.create_story_feeds, 0, driver=generate_tokens, skipped_runtimes=_JIT
    ),
    "whisper-encoder": Workload("whisper_encoder", inputs.create_spectrogram_feeds),
    "piper-40": Workload(
        "piper", partial(inputs.create_phoneme_feeds, 40), 2e-3, skipped_runtimes=_JIT
    ),
    "kokoro-40": Workload(
        "kokoro",
        partial(create_kokoro_feeds, 40),
        0.1,
        timing.compute_spectral_distance,
        skipped_runtimes=_JIT,
    ),
    "forest-256": Workload(
        "forest", partial(inputs.create_digit_feeds, 256), skipped_runtimes=_OPENVINO
    ),
}

# Other models and sizes, which show whether the speedup generalizes.
OTHERS = {
    "resnet50-batch8": Workload("resnet50", partial(inputs.create_pixel_feeds, 8)),
    "mobilenetv2-batch8": Workload("mobilenetv2", partial(inputs.create_pixel_feeds, 8)),
    "mobilenetv2-int8": Workload("mobilenetv2_int8", partial(inputs.create_pixel_feeds, 1), 0.2),
    "minilm-1x5": Workload("minilm", partial(inputs.create_token_feeds, 1, 5)),
    "minilm-3x499": Workload("minilm", partial(inputs.create_token_feeds, 3, 499)),
    "minilm-int8-8x50": Workload("minilm_int8", partial(inputs.create_token_feeds, 8, 50), 0.2),
    "minilm-float16-4x60": Workload(
        "minilm_float16", partial(inputs.create_token_feeds, 4, 60), 1e-2
    ),
    "distilbert-2x77": Workload(
        "distilbert", partial(inputs.create_token_feeds, 2, 77, with_token_types=False)
    ),
    "smollm2-step-270": Workload("smollm2", partial(create_smollm2_feeds, 270)),
    "smollm2-4bit-64-tokens": Workload(
        "smollm2_4bit", inputs.create_story_feeds, 0, driver=generate_tokens, skipped_runtimes=_JIT
    ),
    "minilm-fused-8x100": Workload("minilm_fused", partial(inputs.create_token_feeds, 8, 100)),
    "forest-10000": Workload(
        "forest", partial(inputs.create_digit_feeds, 10_000), skipped_runtimes=_OPENVINO
    ),
    "forest-1": Workload(
        "forest", partial(inputs.create_digit_feeds, 1), skipped_runtimes=_OPENVINO
    ),
    "boosted-trees-1000": Workload(
        "boosted_trees", partial(inputs.create_digit_feeds, 1000), skipped_runtimes=_OPENVINO
    ),
    "silero-vad": Workload("silero_vad", inputs.create_audio_chunk_feeds),
    "sum-8x4M": Workload("sum_of_8", partial(inputs.create_vector_feeds, 2**22)),
    "sum-8x1K": Workload("sum_of_8", partial(inputs.create_vector_feeds, 2**10)),
}

# Held-out models, which were not used to tune the kernels.
NEW = {
    "resnet18-batch3": Workload("resnet18", partial(inputs.create_pixel_feeds, 3)),
    "convnext": Workload("convnext", partial(inputs.create_pixel_feeds, 1)),
    "efficientnet-b0": Workload(
        "efficientnet", partial(inputs.create_pixel_feeds, 1), skipped_runtimes=_OPENVINO
    ),
    "dinov2-batch2": Workload("dinov2", partial(inputs.create_pixel_feeds, 2)),
    "bert-ner-3x45": Workload(
        "bert_ner",
        partial(inputs.create_token_feeds, 3, 45, with_token_types=False, vocabulary_size=28000),
    ),
    "distilgpt2-prompt-90": Workload("distilgpt2", partial(inputs.create_prompt_feeds, 90)),
    "piper-high-33": Workload(
        "piper_high", partial(inputs.create_phoneme_feeds, 33), 2e-3, skipped_runtimes=_JIT
    ),
    "regnet-y-400mf": Workload("regnet", partial(inputs.create_pixel_feeds, 1)),
    "segformer-b0": Workload("segformer", partial(inputs.create_pixel_feeds, 1)),
    "poolformer-batch2": Workload("poolformer", partial(inputs.create_pixel_feeds, 2)),
    "mpnet-2x70": Workload(
        "mpnet", partial(inputs.create_token_feeds, 2, 70, with_token_types=False)
    ),
}

ALL = MAIN | OTHERS | NEW
