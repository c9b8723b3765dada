import jax
import numpy as np
from absl.testing import parameterized
from jax import lax

from jaxort.kernels.cached_attention import cached_attention
from jaxort.kernels.cached_attention.operands import AttentionSpec, Rotary
from tests import models
from tests.kernels import harness


def make_arguments(spec, token_count, spans, capacity, *, is_packed=True, pair_count=4):
    """Returns arguments whose past is poisoned from each row's start on."""
    rng, batch, spans = np.random.default_rng(0), len(spans), np.int32(spans)
    head_counts = np.array([spec.heads, spec.kv_heads, spec.kv_heads])
    packed = models.sample_array(rng, (batch, token_count, head_counts.sum() * spec.head_size))
    split_indices = head_counts.cumsum()[:2] * spec.head_size
    qkv = (packed, None, None) if is_packed else np.split(packed, split_indices, 2)
    past = models.sample_array(rng, (2, batch, spec.kv_heads, spans[:, 0].max(), spec.head_size))
    for row, (start, _) in enumerate(spans):
        past[:, row, :, start:] = np.nan
    positions = None if is_packed else rng.integers(64, size=(batch, token_count), dtype=np.int32)
    rotary = Rotary(*models.sample_array(rng, (2, 64, pair_count)), positions)
    key_indices = np.arange(capacity, dtype=np.int32)
    return *qkv, tuple(past) if past.size else None, spans, key_indices, rotary


class CachedAttentionTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_prompt_after_past_matches_reference(self, target):
        spec = AttentionSpec(6, 2, 24, 0.2)
        arguments = make_arguments(spec, 12, [(9, 21), (0, 4)], 23)
        harness.assert_matches_reference(
            cached_attention, harness.make_cpu_backend(target), *arguments, spec=spec
        )

    @parameterized.named_parameters(harness.TARGETS)
    def test_step_over_split_keys_matches_reference(self, target):
        spec = AttentionSpec(6, 2, 32, 0.2, window_size=150)
        arguments = make_arguments(spec, 1, [(200, 201), (1, 2)], 203)
        harness.assert_matches_reference(
            cached_attention, harness.make_cpu_backend(target), *arguments, spec=spec
        )

    @parameterized.parameters(
        (AttentionSpec(2, 1, 16, 0.3), 3, [(70, 73), (0, 2)], 73, False),
        (AttentionSpec(2, 1, 16, 0.3, 90), 60, [(150, 210)], 210, True),
        (AttentionSpec(3, 1, 8, 0.3), 1, [(30, 31), (0, 1), (0, 0)], 31, True),
        (AttentionSpec(2, 2, 10, 0.3, 3, True), 19, [(0, 19), (0, 2)], 19, False),
        (AttentionSpec(1, 1, 8, 1.0), 1, [(0, 1)], 1, True),
    )
    def test_edge_cases_match_reference(self, spec, token_count, spans, capacity, is_packed):
        arguments = make_arguments(spec, token_count, spans, capacity, is_packed=is_packed)
        harness.assert_matches_reference(
            cached_attention, harness.make_cpu_backend(harness.HOST_TARGET), *arguments, spec=spec
        )

    def test_padding_is_skipped(self):
        spec = AttentionSpec(4, 2, 8, 0.3)
        query, _, _, past, spans, _, rotary = arguments = make_arguments(
            spec, 3, [(5, 8), (2, 5)], 9
        )
        expected = cached_attention.reference(
            lax.Precision.HIGHEST, *jax.device_put(arguments), spec=spec
        )
        padded = jax.device_put(
            (
                harness.pad_with_poison(query, (3, 16, 64)),
                None,
                None,
                tuple(harness.pad_with_poison(x, (3, 2, 32, 8)) for x in past),
                harness.pad_with_poison(spans, (3, 2)),
                np.arange(16, dtype=np.int32),
                rotary,
            )
        )
        cpu = harness.make_cpu_backend(harness.HOST_TARGET)
        for results in (
            cached_attention.cpu(cpu, *padded, spec=spec, true_sizes=tuple(np.int32([2, 3, 9]))),
            cached_attention.reference(lax.Precision.HIGHEST, *padded, spec=spec),
        ):
            for actual, y in zip(results, expected, strict=True):
                models.assert_close(actual[tuple(map(slice, y.shape))], y)
