"""Deterministic input generators for the benchmark models."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

Feeds = dict[str, np.ndarray]


def create_image_crops(count: int, size: int = 224, seed: int = 0) -> np.ndarray:
    """Returns random crops of scikit-learn's two sample images, normalized, in NCHW layout."""
    from sklearn.datasets import load_sample_images

    rng = np.random.default_rng(seed)
    images = load_sample_images().images
    crops = []
    for i in range(count):
        image = images[i % len(images)]
        top, left = (rng.integers(extent - size) for extent in image.shape[:2])
        crops.append(image[top : top + size, left : left + size].transpose(2, 0, 1))
    return np.ascontiguousarray((np.stack(crops) / 255 - 0.45) / 0.225, np.float32)


def create_pixel_feeds(count: int, dtype: str = "float32") -> Feeds:
    return {"pixel_values": create_image_crops(count).astype(dtype)}


def create_token_feeds(
    batch: int, length: int, *, with_token_types: bool = True, vocabulary_size: int = 30000
) -> Feeds:
    """Returns a padded batch in which each sequence is one token shorter than the previous one."""
    ids = np.random.default_rng(0).integers(1000, vocabulary_size, (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    feeds = {"input_ids": ids * mask, "attention_mask": mask}
    return feeds | {"token_type_ids": np.zeros_like(ids)} if with_token_types else feeds


def create_prompt_feeds(length: int) -> Feeds:
    return {"input_ids": create_token_feeds(1, length)["input_ids"]}


def create_spectrogram_feeds(batch: int = 1, dtype: str = "float32") -> Feeds:
    features = np.random.default_rng(0).standard_normal((batch, 80, 3000), np.float32)
    return {"input_features": features.astype(dtype)}


def create_vector_feeds(size: int) -> Feeds:
    rng = np.random.default_rng(0)
    return {f"x{i}": rng.standard_normal(size, np.float32) for i in range(8)}


def create_seeded_network_feeds(name: str, batch: int, dtype: str) -> Feeds:
    """Returns the feeds for `networks.create_seeded_network(name)`."""
    if name == "whisper":
        return create_spectrogram_feeds(batch, dtype)
    return (
        create_token_feeds(batch, 128, with_token_types=False)
        if name == "bert"
        else create_pixel_feeds(batch, dtype)
    )


def create_decoder_step_feeds(ids: np.ndarray, cache: Sequence[np.ndarray]) -> Feeds:
    """Returns SmolLM2's feeds for the tokens `ids`, which follow the tokens in `cache`."""
    (batch, length), past_length = ids.shape, cache[0].shape[2]
    names = (f"past_key_values.{i // 2}.{('key', 'value')[i % 2]}" for i in range(len(cache)))
    return {
        "input_ids": ids,
        "attention_mask": np.ones((batch, past_length + length), np.int64),
        "position_ids": np.tile(past_length + np.arange(length), (batch, 1)),
        **dict(zip(names, cache, strict=True)),
    }


def create_decoder_prompt_feeds(ids: Sequence[int], dtype: str = "float32") -> Feeds:
    return create_decoder_step_feeds(np.array([ids]), [np.zeros((1, 3, 0, 64), dtype)] * 60)


def create_story_feeds() -> Feeds:
    """Returns SmolLM2's feeds for "Once upon a time, in a village at the foot of a mountain"."""
    return create_decoder_prompt_feeds(
        [6403, 1980, 253, 655, 28, 281, 253, 6560, 418, 260, 3374, 282, 253, 6740]
    )


def create_phoneme_feeds(count: int) -> Feeds:
    """Returns Piper's feeds, with the noise scales at 0 so that runtimes can be compared."""
    return {
        "input": np.random.default_rng(count).integers(3, 130, (1, count)),
        "input_lengths": np.array([count]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def create_styled_phoneme_feeds(count: int, voice_path: Path) -> Feeds:
    """Returns Kokoro's feeds. Token 0 delimits the sentence, and `count` selects the style."""
    ids = np.random.default_rng(count).integers(43, 69, (1, count - 2))
    return {
        "input_ids": np.pad(ids, [(0, 0), (1, 1)]),
        "style": np.fromfile(voice_path, np.float32).reshape(-1, 1, 256)[count - 2],
        "speed": np.ones(1, np.float32),
    }


def create_waveform_feeds(sample_count: int) -> Feeds:
    return {"input_values": np.random.default_rng(0).standard_normal((1, sample_count), np.float32)}


def create_random_image_feeds(height: int, width: int) -> Feeds:
    shape = (1, 3, height, width)
    return {"pixel_values": np.random.default_rng(0).standard_normal(shape, np.float32)}


def create_image_feeds(height: int, width: int) -> Feeds:
    """Returns a detector's feeds: one image, with values from 0 to 1."""
    return {"image": np.random.default_rng(height).random((3, height, width), np.float32)}


def create_audio_chunk_feeds() -> Feeds:
    """Returns Silero's feeds: 32 ms at 16 kHz, preceded by 64 samples of context."""
    rng = np.random.default_rng(0)
    return {
        "input": 0.1 * rng.standard_normal((1, 576), np.float32),
        "state": 0.1 * rng.standard_normal((2, 1, 128), np.float32),
        "sr": np.array(16000),
    }


def create_digit_feeds(count: int) -> Feeds:
    """Returns scikit-learn's 8x8 digits, with noise so that no row is in the training set."""
    from sklearn import datasets

    rng = np.random.default_rng(0)
    x = rng.choice(datasets.load_digits().data, count)
    return {"X": (x + rng.standard_normal(x.shape)).astype(np.float32)}
