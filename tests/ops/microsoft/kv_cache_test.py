"""Sliding-window, quantized and shared key-value caches, and Attention's rotary embedding."""

import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models
from tests.interpreter import harness
from tests.ops.microsoft.harness import RNG, NodeRunner, run_baseline, sample_normal

I32 = np.int32
WINDOW = {"sliding_window_cache": 1, "local_window_size": 4}
DECODER_MASKED = "DecoderMaskedMultiHeadAttention"


def count_resident_tokens(length, capacity, window_size):
    step = capacity - window_size + 1
    return length - step * max(-(-(length - capacity) // step), 0)


def assert_decoding_agrees(
    steps, capacity=0, bits=0, mode="PER_TENSOR", has_bias=False, dtype=np.float32, **attributes
):
    """Runs GroupQueryAttention. Each of `steps` has the number of new tokens in each batch row."""
    scales, caches = [None] * 2, np.zeros((2, len(steps[0]), 2, capacity, 32), dtype)
    if bits:
        attributes |= {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": bits}
        scale_shape = (1,) if mode == "PER_TENSOR" else (1, 2, 1, 32)
        scales = np.float32(RNG.uniform(3, 6, (2, *scale_shape)) / 2**bits)
        caches = caches[..., : 4 * bits].astype(np.int8 if bits == 8 else np.uint8)
    runner = NodeRunner(
        "GroupQueryAttention", outputs=3, num_heads=4, kv_num_heads=2, do_rotary=1, **attributes
    )
    angles, lengths = sample_normal(40, 8).astype(dtype), 0
    tolerance = 1e-4 if dtype == np.float32 else 0.02
    for counts in map(I32, steps):
        lengths, batch = lengths + counts, len(counts)
        bias = sample_normal(1, 4, counts.max(), lengths.max()) if has_bias else None
        inputs = [
            *np.split(sample_normal(batch, counts.max(), 256).astype(dtype), [128, 192], 2),
            *caches,
        ]
        inputs += [lengths - 1, lengths.max(), np.cos(angles), np.sin(angles), None, bias, None]
        inputs += [*scales, None, None, counts if batch > 1 else None]
        (y, *caches), (expected, *expected_caches) = (
            runner.run_actual(inputs),
            runner.run_baseline(inputs),
        )
        for row, (count, length) in enumerate(zip(counts, lengths, strict=True)):
            models.assert_close(y[row, :count], expected[row, :count], tolerance)
            is_windowed = "sliding_window_cache" in attributes
            n = count_resident_tokens(length, capacity, 4) if is_windowed else length
            for cache, baseline in zip(caches, expected_caches, strict=True):
                assert (cache.shape, cache.dtype) == (baseline.shape, baseline.dtype)
                if dtype == np.float32:  # In float16, onnxruntime rounds before it quantizes.
                    models.assert_close(cache[row, :, :n], baseline[row, :, :n], tolerance)


def assert_shared_buffer_agrees(op_type, past_lengths, beam_count=0):
    attributes = (
        {"past_present_share_buffer": 1, "output_qk": 1} if op_type == DECODER_MASKED else {}
    )
    runner = NodeRunner(op_type, outputs=4, num_heads=2, **attributes)
    for length in past_lengths:
        qkv, bias, past = sample_normal(3, 6, 1, 8), sample_normal(24), sample_normal(2, 6, 2, 9, 4)
        mask = RNG.integers(0, 2, (6, length + 1), I32) | (np.arange(length + 1) == length)
        beams = RNG.integers(0, beam_count, (2, beam_count, 9), I32) if beam_count else None
        if op_type == DECODER_MASKED:
            width = I32([beam_count]) if beam_count else None
            runner.assert_agrees([*qkv, mask, None, *past, I32([length]), width, beams, bias])
        else:
            runner.assert_agrees([*qkv, bias, mask, None, *past, I32([length]), beams])


def assert_rotary_attention_agrees(shares_buffer, rotary_size):
    """onnxruntime's CPU provider has neither option, so its baseline is a decomposition."""
    w, b, steps = sample_normal(6, 48) / 2, sample_normal(48), ((0, 3), (3, 2))
    size = rotary_size or 8
    angles = np.float32(np.arange(9)[:, None] / 10000 ** (np.arange(0, size, 2) / size))
    attributes = {"num_heads": 2, "unidirectional": 1}
    runner = NodeRunner(
        "Attention",
        fed=(0, 4, 6),
        outputs=2,
        do_rotary=1,
        rotary_embedding_dim=rotary_size,
        past_present_share_buffer=shares_buffer,
        **attributes,
    )
    past = sample_normal(2, 1, 2, 9 * shares_buffer, 8)
    for start, count in steps:
        x = sample_normal(1, count, 6)
        q, k, v = np.split(x @ w + b, 3, 2)
        tables = [np.int64([start]), np.cos(angles), np.sin(angles)]
        (q,), (k,) = (
            run_baseline("RotaryEmbedding", [each, *tables], num_heads=2, rotary_embedding_dim=size)
            for each in (q, k)
        )
        expected, *caches = run_baseline(
            "MultiHeadAttention",
            [q, k, v, None, None, None, *past[..., :start, :]],
            outputs=3,
            **attributes,
        )
        y, present = runner.run_actual(
            [x, w, b, None, past, None, I32([start]) if shares_buffer else None]
        )
        models.assert_close(y, expected, 1e-4)
        models.assert_close(
            present, np.concatenate([caches, past[..., start + count :, :]], 3), 1e-4
        )
        past = present


class InterpretedTest(harness.InterpreterTestCase):
    @parameterized.parameters(
        WINDOW | {"capacity": 4},
        WINDOW | {"capacity": 6},
        WINDOW | {"capacity": 6, "has_bias": True},
        WINDOW | {"capacity": 6, "bits": 4, "mode": "PER_CHANNEL"},
        {"bits": 8},
        {"bits": 8, "mode": "PER_CHANNEL", "capacity": 32},
        {"bits": 4, "capacity": 32},
        {"bits": 8, "dtype": np.float16},
    )
    def test_group_query_attention_matches_onnxruntime(self, **options):
        assert_decoding_agrees([[3], [1], [1], [1], [1], [9], [1], [2]], **options)

    def test_sliding_window_with_ragged_batch_in_compiled_kernel(self):
        with harness.use_compiled_kernels():
            steps = [9, 2], [1, 1], [1, 0], [2, 5], [1, 1]
            assert_decoding_agrees(steps, capacity=6, **WINDOW)

    @parameterized.product(op_type=("MultiHeadAttention", DECODER_MASKED), beam_count=(0, 3))
    def test_shared_buffer_matches_onnxruntime(self, op_type, beam_count):
        assert_shared_buffer_agrees(op_type, (2, 0, 1, 8), beam_count)

    def test_decoder_masked_cross_attention_matches_onnxruntime(self):
        inputs = [sample_normal(2, 1, 8), *sample_normal(2, 2, 2, 5, 4), *[None] * 7]
        NodeRunner(DECODER_MASKED, num_heads=2).assert_agrees([*inputs, sample_normal(24)])

    def test_decoder_masked_packed_input_matches_separate_inputs(self):
        qkv = sample_normal(3, 2, 1, 8)
        rest = [None, sample_normal(2, 2, 1, 4), *sample_normal(2, 2, 2, 5, 4), I32([3])]
        runner = NodeRunner(DECODER_MASKED, outputs=3, num_heads=2, past_present_share_buffer=1)
        actual = runner.run_actual([np.concatenate(qkv, 2), None, None, *rest])
        for pair in zip(actual, runner.run_baseline([*qkv, *rest]), strict=True):
            models.assert_close(*pair, 1e-4)

    @parameterized.parameters((0, 0), (1, 4))
    def test_rotary_attention_matches_decomposition(self, shares_buffer, rotary_size):
        assert_rotary_attention_agrees(shares_buffer, rotary_size)


class CompiledTest(parameterized.TestCase):
    @parameterized.parameters({}, {"bits": 4, "has_bias": True})
    def test_sliding_window_matches_onnxruntime(self, **options):
        assert_decoding_agrees([[9], [5], [7]], capacity=6, **WINDOW, **options)

    def test_shared_buffer_matches_onnxruntime(self):
        assert_shared_buffer_agrees(DECODER_MASKED, (2, 5, 6), beam_count=3)

    def test_rotary_attention_matches_decomposition(self):
        assert_rotary_attention_agrees(shares_buffer=1, rotary_size=0)

    @parameterized.parameters(
        (np.float32, WINDOW, "local_window_size.*which is 2"),
        (np.int8, {}, "requires k_quant_type"),
        (np.int8, {"k_quant_type": "PER_TENSOR"}, "kv_cache_bit_width is 0"),
        (np.int8, {"k_quant_type": "PER_TENSOR", "kv_cache_bit_width": 4}, "type uint8"),
        (np.int8, {"k_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}, "k_scale"),
    )
    def test_invalid_cache_format_raises(self, dtype, attributes, message):
        inputs = [*sample_normal(3, 1, 1, 16), *np.zeros((2, 1, 1, 2, 16), dtype), I32([1]), I32(2)]
        runner = NodeRunner("GroupQueryAttention", num_heads=1, kv_num_heads=1, **attributes)
        with self.assertRaisesRegex(jaxort.errors.Fail, f"'node'.*{message}"):
            runner.run_actual(inputs)

    @parameterized.parameters(
        (3, 0, jaxort.errors.Fail, "length 3"),
        (-1, 0, jaxort.errors.Fail, "length -1"),
        (1, 2, jaxort.errors.InvalidArgument, "index 2"),
    )
    def test_out_of_range_length_or_beam_raises(self, length, beam, error, message):
        inputs = [*sample_normal(3, 2, 1, 4), None, None, None, *sample_normal(2, 2, 1, 3, 4)]
        inputs += [I32([length]), np.full((1, 2, 3), beam, I32)]
        with self.assertRaisesRegex(error, f"'node'.*{message}"):
            NodeRunner("MultiHeadAttention", num_heads=1).run_actual(inputs)
