"""Single com.microsoft nodes, with options that the models in tools_test.py do not cover."""

from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort.interpreter import kernel_calls
from jaxort.ops.microsoft import group_query_attention
from tests import models

RNG = np.random.default_rng(0)
I32 = np.int32


def sample_normal(*shape):
    return models.sample_array(RNG, shape)


def make_node_model(op_type, inputs, **keywords):
    return models.make_node_model(op_type, inputs, **{"domain": "com.microsoft"} | keywords)


def assert_matches_at_sizes(op_type, make_inputs, sizes, tolerance=1e-4, **keywords):
    cases = [make_node_model(op_type, make_inputs(*each), **keywords) for each in sizes]
    return models.assert_agrees_on_all_feeds(
        models.clear_input_sizes(cases[0][0]), [feeds for _, feeds in cases], tolerance
    )


class FusedTest(parameterized.TestCase):
    @parameterized.parameters(
        ("Gelu", [(3, 4)], {}),
        ("FastGelu", [(3, 4), (4,)], {}),
        ("QuickGelu", [(3, 4)], {}),
        ("CDist", [(3, 4), (5, 4)], {"metric": "euclidean"}),
        ("FusedMatMul", [(2, 4, 3), (5, 4)], {"transA": 1, "transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [(3, 2, 4), (4, 2, 5)], {"transBatchA": 1, "transBatchB": 1}),
        ("FusedMatMul", [(4, 2, 3), (2, 4, 5)], {"transBatchA": 1, "transA": 1}),
        ("FusedGemm", [(3, 4), (4, 5)], {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        (
            "FusedConv",
            [(1, 2, 3, 3), (2, 2, 1, 1), (2,), (1, 2, 3, 3)],
            {"activation": "Clip", "activation_params": [0.0, 0.5]},
        ),
        ("SkipLayerNormalization", [(2, 3, 4), (3, 4), (4,), (4,), (4,)], {}),
        ("SkipSimplifiedLayerNormalization", [(2, 3, 4), (2, 3, 4), (4,)], {"epsilon": 0.1}),
        ("SimplifiedLayerNormalization", [(2, 3, 4), (4,)], {"domain": "", "opset": 14}),
        ("LayerNormalization", [(2, 3, 4), (4,), (4,)], {"domain": "", "opset": 11}),
        ("Affine", [(3,)], {"domain": "", "opset": 9, "alpha": 2.0, "beta": 1.0}),
        ("Crop", [(1, 2, 5, 6)], {"domain": "", "opset": 9, "border": [1, 2, 0, 1]}),
        (
            "ImageScaler",
            [(1, 2, 3, 3)],
            {"domain": "", "opset": 9, "bias": [1.0, 2.0], "scale": 3.0},
        ),
        ("ParametricSoftplus", [(3,)], {"domain": "", "opset": 9, "alpha": 2.0, "beta": 3.0}),
        ("ScaledTanh", [(3,)], {"domain": "", "opset": 9, "alpha": 2.0, "beta": 3.0}),
    )
    def test_node_matches_onnxruntime(self, op_type, shapes, keywords):
        keywords = {"domain": "com.microsoft"} | keywords
        models.assert_node_agrees(op_type, [sample_normal(*shape) for shape in shapes], **keywords)

    def test_skip_normalization_outputs_input_sum(self):
        body = 'y, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gamma)'
        model = models.parse_model(
            f"(float[1, 2, 4] x) => (y, total) {{ {body} }}", gamma=sample_normal(4)
        )
        models.assert_agrees(model, {"x": sample_normal(1, 2, 4)})

    def test_gpu_only_operators_match_numpy_reference(self):
        x, gamma, beta, skip = (
            sample_normal(2, 3, 5, 4),
            sample_normal(4),
            sample_normal(4),
            sample_normal(2, 4),
        )
        input_sum = x + skip[:, None, None]
        groups = input_sum.reshape(2, 15, 2, 2)
        normalized = (groups - groups.mean((1, 3), keepdims=True)) / groups.std(
            (1, 3), keepdims=True
        )
        y = normalized.reshape(x.shape) * gamma + beta
        for op_type, inputs, keywords, expected in (
            (
                "GroupNorm",
                [input_sum, gamma, beta],
                {"groups": 2, "activation": 1},
                y * jax.nn.sigmoid(y),
            ),
            ("SkipGroupNorm", [x, gamma, beta, skip], {"groups": 2, "activation": 0}, y),
            ("BiasAdd", [x, beta, y], {}, x + beta + y),
            (
                "BiasSplitGelu",
                [x, beta],
                {},
                (x + beta)[..., :2] * jax.nn.gelu((x + beta)[..., 2:], False),
            ),
        ):
            models.assert_close(
                models.run_node(op_type, inputs, domain="com.microsoft", **keywords), expected, 1e-4
            )

    def test_quantized_channels_last_operators_match_onnxruntime(self):
        x, w = (
            models.sample_array(RNG, (1, 5, 5, 2), np.uint8),
            RNG.integers(-9, 9, (3, 2, 2, 2), np.int8),
        )
        scale, zero_point = np.float32(0.1), np.uint8(100)
        attributes = {"kernel_shape": [2, 2], "channels_last": 1}
        models.assert_agrees(*make_node_model("NhwcMaxPool", [x], kernel_shape=[2, 2]))
        models.assert_agrees(
            *make_node_model(
                "QLinearConv",
                [x, scale, zero_point, w, scale, np.int8(0), scale * 3, zero_point],
                **attributes,
            )
        )
        models.assert_agrees(
            *make_node_model(
                "QLinearAveragePool",
                [x, scale, zero_point, np.float32(0.13), zero_point],
                **attributes,
            )
        )

    @parameterized.parameters(
        {"tokenexp": "a|ab|é+"}, {"separators": [" ", "b+"]}, {"separators": [""]}
    )
    def test_tokenizer_matches_onnxruntime(self, **attributes):
        texts = np.array(["ab a abb c", "", "éé b"], object)
        models.assert_agrees(
            *make_node_model(
                "Tokenizer", [texts], mark=1, mincharnum=1, pad_value="#", **attributes
            )
        )


class AttentionTest(parameterized.TestCase):
    @parameterized.product(mask=["none", "ends", "both", "keys", "pairs"], unidirectional=[0, 1])
    def test_attention_matches_onnxruntime_for_each_mask_format(self, mask, unidirectional):
        w, b = sample_normal(6, 24), sample_normal(24)

        def make_inputs(batch, length, past_length):
            is_attended = RNG.integers(0, 2, (batch, length, past_length + length), I32) | (
                np.arange(past_length + length) == 1
            )
            ends = RNG.integers(past_length + 1, past_length + length + 1, batch, I32)
            masks = {
                "none": None,
                "ends": ends,
                "both": np.r_[ends, ends * 0 + 1],
                "keys": is_attended[:, 0],
                "pairs": is_attended,
            }
            return [
                sample_normal(batch, length, 6) / 3,
                w,
                b,
                masks[mask],
                sample_normal(2, batch, 2, past_length, 4),
            ]

        keywords = {
            "fed": (0, 3, 4),
            "outputs": 2,
            "num_heads": 2,
            "unidirectional": unidirectional,
        }
        assert_matches_at_sizes(
            "Attention", make_inputs, [(1, 3, 2), (2, 1, 5), (3, 4, 3)], **keywords
        )

    def test_value_hidden_size_may_differ_from_key(self):
        inputs = [
            sample_normal(2, 3, 6),
            sample_normal(6, 20),
            sample_normal(20),
            None,
            None,
            sample_normal(1, 2, 3, 3),
        ]
        models.assert_agrees(
            *make_node_model(
                "Attention", inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 12], scale=0.1
            )
        )

    def test_cached_and_cross_attention_match_onnxruntime(self):
        def make_cached_inputs(batch, length, past_length):
            qkv, caches = (
                sample_normal(3, batch, length, 8),
                sample_normal(2, batch, 2, past_length, 4),
            )
            return [
                *qkv,
                sample_normal(24),
                None,
                sample_normal(1, 2, length, past_length + length),
                *caches,
            ]

        def make_cross_inputs(batch, length, key_length):
            mask = RNG.integers(1, key_length + 1, batch, I32)
            return [
                sample_normal(batch, length, 8),
                *sample_normal(2, batch, 2, key_length, 4),
                sample_normal(24),
                mask,
            ]

        sizes = [(1, 3, 2), (2, 1, 5), (3, 4, 3)]
        assert_matches_at_sizes(
            "MultiHeadAttention",
            make_cached_inputs,
            sizes,
            outputs=3,
            num_heads=2,
            unidirectional=1,
        )
        assert_matches_at_sizes("MultiHeadAttention", make_cross_inputs, sizes, num_heads=2)

    @parameterized.parameters(
        {},
        {"packed": True},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3},
        {"softcap": 1.5, "scale": 0.5},
        {"smooth_softmax": 1},
        {"sinks": sample_normal(4)},
        {"capacity": 20, "do_rotary": 1},
    )
    def test_group_query_attention_decodes(
        self, packed=False, sinks=None, capacity=0, **attributes
    ):
        """Prefills rows of different lengths, then decodes. Both runtimes read jaxort's cache."""
        angles, session = sample_normal(32, 8), None
        caches, lengths = np.zeros((2, 2, 2, capacity, 16), np.float32), I32([5, 3])
        for query_length in (5, 1, 1, 1):
            qkv = sample_normal(2, query_length, 128)
            inputs = [qkv, None, None] if packed else np.split(qkv, [64, 96], 2)
            tables = [np.cos(angles), np.sin(angles)] if attributes.get("do_rotary") else [None] * 2
            inputs += [*caches, lengths - 1, lengths.max(), *tables, None, None, sinks]
            model, feeds = make_node_model(
                "GroupQueryAttention", inputs, outputs=3, num_heads=4, kv_num_heads=2, **attributes
            )
            session = session or models.create_session(models.clear_input_sizes(model))
            with models.use_poisoned_padding():
                y, *caches = session.run(None, feeds)
            expected, *expected_caches = models.run_onnxruntime(model, feeds)
            for row, n in enumerate(lengths):
                models.assert_close(y[row, :n], expected[row, :n], 1e-4)
                for actual_cache, expected_cache in zip(caches, expected_caches, strict=True):
                    self.assertEqual(actual_cache.shape, expected_cache.shape)
                    models.assert_close(actual_cache[row, :, :n], expected_cache[row, :, :n], 1e-4)
            lengths += 1

    @parameterized.parameters((1, 7, 0), (1, 7, 3), (3, 7, 0), (7, 3, 0), (3, 7, 2))
    def test_causal_mask_with_unequal_lengths(self, query_length, key_length, past_length):
        inputs = [sample_normal(1, query_length, 16), *sample_normal(2, 1, key_length, 16)]
        inputs += [None] * 3 + [*sample_normal(2, 1, 2, past_length, 8)] if past_length else []
        options = {"outputs": 3 if past_length else 1, "num_heads": 2, "unidirectional": 1}
        models.assert_agrees(*make_node_model("MultiHeadAttention", inputs, **options))

    @parameterized.parameters(
        (1, 0, 4, 4, None),
        (3, 0, 5, 5, None),
        (4, 0, 4, 4, None),
        (1, 0, 8, 4, None),
        (4, 4, 0, 4, [[5, 1, 0, 1]]),
        (2, 2, 3, 5, [[5, 1]]),
    )
    def test_group_query_attention_with_shared_cache_or_positions(
        self, query_length, key_length, past_length, total_length, positions
    ):
        inputs = [
            sample_normal(1, query_length, 64),
            *sample_normal(2, 1, key_length, 32),
            *sample_normal(2, 1, 2, past_length, 16),
        ]
        inputs += [I32([total_length - 1]), I32(total_length), *sample_normal(2, 32, 8), positions]
        model, feeds = make_node_model(
            "GroupQueryAttention", inputs, outputs=3, num_heads=4, kv_num_heads=2, do_rotary=1
        )
        actual, expected = (
            models.create_session(model).run(None, feeds),
            models.run_onnxruntime(model, feeds),
        )
        models.assert_close(actual[0], expected[0], 1e-4)
        models.assert_close(actual[1][:, :, :total_length], expected[1][:, :, :total_length], 1e-4)

    @parameterized.product(compilation=("blocking", "background"), has_positions=(False, True))
    def test_group_query_attention_over_chat_turns(self, compilation, has_positions):
        tables, session = sample_normal(2, 32, 8), None
        caches = np.zeros((2, 1, 2, 0, 16), np.float32)
        self.enter_context(mock.patch.object(kernel_calls, "COMPILE_THRESHOLD_SECONDS", 0))
        unfused_attention = self.enter_context(
            mock.patch.object(group_query_attention, "compute_attention")
        )
        with self.assertLogs("jaxort", "DEBUG") as logs:
            for start, end in (0, 6), (6, 7), (7, 12), (12, 13), (0, 5):
                token_count, caches = end - start, [x[:, :, :start] for x in caches]
                positions = np.arange(start, end)[None] + 3 if has_positions else None
                inputs = [sample_normal(1, token_count, 128), None, None, *caches]
                inputs += [I32([end - 1]), I32(end), *tables, positions]
                model, feeds = make_node_model(
                    "GroupQueryAttention",
                    inputs,
                    outputs=3,
                    num_heads=4,
                    kv_num_heads=2,
                    do_rotary=1,
                )
                session = session or models.create_session(
                    models.clear_input_sizes(model), compilation=compilation
                )
                with models.use_poisoned_padding():
                    _, *caches = results = session.run(None, feeds)
                session._loaded.executor.wait_for_compilations()
                for actual, expected in zip(
                    results, models.run_onnxruntime(model, feeds), strict=True
                ):
                    models.assert_close(actual, expected, 1e-4)
        unfused_attention.assert_not_called()
        if models.ON_CPU:  # A fallback to the reference implementation logs the kernel's name.
            self.assertEmpty([line for line in logs.output if "cached_attention" in line])
        if compilation == "background" and models.ON_CPU:
            self.assertLen([line for line in logs.output if "for the interpreter" in line], 1)

    def test_group_query_attention_derivative_matches_unfused(self):
        inputs = [sample_normal(2, 3, 128), None, None, *sample_normal(2, 2, 2, 4, 16)]
        inputs += [I32([6, 1]), I32(7), *sample_normal(2, 32, 8)]

        def compute_gradient(softcap):
            model, _ = make_node_model(
                "GroupQueryAttention",
                inputs,
                fed=[0],
                outputs=3,
                num_heads=4,
                kv_num_heads=2,
                do_rotary=1,
                softcap=softcap,
            )
            loaded = jaxort.load(model, precision="float32")
            return jax.jit(jax.grad(lambda x: (jax.tree.leaves(loaded(x))[0] ** 2).sum()))(
                inputs[0]
            )

        # The kernel does not support a softcap, and one this large has no effect.
        models.assert_close(compute_gradient(0.0), compute_gradient(1e5), 1e-4)

    def test_negative_ids_and_positions_raise(self):
        valid, invalid, tables = I32([[0, 1]]), I32([[0, -1]]), sample_normal(2, 9, 2)
        embeddings = [*sample_normal(3, 5, 8), *sample_normal(2, 8), None]
        cases = [
            make_node_model(
                "RotaryEmbedding", [sample_normal(1, 2, 4), np.int64(invalid), *tables]
            ),
            make_node_model("RotaryEmbedding", [sample_normal(1, 2, 4), [-1], *tables]),
            make_node_model(
                "RotaryEmbedding",
                [sample_normal(1, 1, 2, 4), *tables, np.int64(invalid)],
                domain="",
                opset=23,
            ),
            *(
                make_node_model("EmbedLayerNormalization", [ids, segments, *embeddings, positions])
                for ids, segments, positions in (
                    (invalid, valid, valid),
                    (valid, invalid, valid),
                    (valid, valid, invalid),
                )
            ),
        ]
        for model, feeds in cases:
            with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'node'.*index -1"):
                models.create_session(model).run(None, feeds)

    def test_embedding_mask_counts_only_ones(self):
        inputs = [
            I32([[0, 1, 1]]),
            None,
            *sample_normal(2, 5, 8),
            None,
            *sample_normal(2, 8),
            I32([[1, 2, 0]]),
        ]
        models.assert_agrees(*make_node_model("EmbedLayerNormalization", inputs, outputs=2))

    def test_lengths_beyond_cache_capacity_raise(self):
        inputs = [*sample_normal(3, 1, 1, 16), *sample_normal(2, 1, 1, 2, 16), I32([7]), I32(3)]
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "'node'.*seqlens_k"):
            models.run_node(
                "GroupQueryAttention", inputs, domain="com.microsoft", num_heads=1, kv_num_heads=1
            )

    @parameterized.parameters({}, {"interleaved": 1}, {"num_heads": 1, "rotary_embedding_dim": 4})
    def test_rotary_embedding_matches_onnxruntime(self, **attributes):
        tables = sample_normal(2, 9, 2)
        for x, positions in (
            (sample_normal(2, 3, 8), [4]),
            (sample_normal(2, 1, 3, 8 if "num_heads" in attributes else 4), [[0, 1, 2], [8, 0, 3]]),
        ):
            models.assert_agrees(
                *make_node_model("RotaryEmbedding", [x, positions, *tables], **attributes)
            )


def unpack_nibbles(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1).astype(float)


class BlockQuantizedTest(parameterized.TestCase):
    def make_matmul_weights(self, depth, columns, bits, zero_point_format, dtype=np.float32):
        block_count = -(-depth // 32)
        zero_points = {
            None: None,
            "packed": models.sample_array(RNG, (columns, -(-block_count * bits // 8)), np.uint8),
            "float": sample_normal(columns, block_count).astype(dtype) + 2,
        }[zero_point_format]
        codes = models.sample_array(RNG, (columns, block_count, 4 * bits), np.uint8)
        inputs = [
            codes,
            (sample_normal(columns, block_count) / 2**bits).astype(dtype),
            zero_points,
            None,
            sample_normal(columns).astype(dtype),
        ]
        return inputs, {"K": depth, "N": columns, "bits": bits, "block_size": 32}

    @parameterized.parameters(
        (96, 70, 4, "packed"), (40, 3, 4, "float"), (64, 200, 8, None), (160, 64, 2, "packed")
    )
    def test_matmul_n_bits_matches_onnxruntime(self, depth, columns, bits, zero_point_format):
        weights, attributes = self.make_matmul_weights(depth, columns, bits, zero_point_format)
        for kernels in ("auto", "xla"):
            cases = [
                make_node_model(
                    "MatMulNBits", [sample_normal(*rows, depth), *weights], fed=[0], **attributes
                )
                for rows in ((1, 1), (1, 2), (2, 19), (3, 7))
            ]
            model, calls = models.clear_input_sizes(cases[0][0]), [feeds for _, feeds in cases]
            session = models.assert_agrees_on_all_feeds(model, calls, 1e-4, kernels=kernels)
            self.assertEqual(
                models.count_kernel_calls(models.get_compiled_text(session)) > 0,
                kernels == "auto" and models.ON_CPU,
            )
        models.assert_agrees(
            *make_node_model("MatMulNBits", [sample_normal(2, depth), *weights], **attributes), 1e-4
        )

    def test_matmul_n_bits_supports_float16_and_group_indices(self):
        weights, attributes = self.make_matmul_weights(64, 10, 4, "packed", np.float16)
        x = sample_normal(3, 64).astype(np.float16)
        models.assert_agrees(
            *make_node_model("MatMulNBits", [x, *weights], fed=[0], **attributes), 0.01
        )
        weights, attributes = self.make_matmul_weights(64, 10, 4, "float")
        weights[3] = RNG.permutation(64).astype(I32) // 32
        models.assert_agrees(
            *make_node_model(
                "MatMulNBits", [sample_normal(3, 64), *weights], fed=[0], **attributes
            ),
            1e-4,
        )

    def make_model_with_level(self, x, weights, attributes, accuracy_level=4):
        return make_node_model(
            "MatMulNBits", [x, *weights], fed=[0], accuracy_level=accuracy_level, **attributes
        )

    @parameterized.product(
        zero_point_format=(None, "packed"), compilation=("blocking", "background")
    )
    def test_int8_error_is_no_larger_than_onnxruntimes(self, zero_point_format, compilation):
        weights, attributes = self.make_matmul_weights(150, 200, 4, zero_point_format)
        codes, scales, zero_points, _, bias = weights
        zero_points = 8 if zero_points is None else unpack_nibbles(zero_points)[:, :5, None]
        w = ((unpack_nibbles(codes) - zero_points) * scales[..., None]).reshape(200, -1)[:, :150]
        session = None
        for rows in (1, 1), (2, 19), (2, 13):
            x = sample_normal(*rows, 150) ** 3
            model, feeds = self.make_model_with_level(x, weights, attributes)
            session = session or models.create_session(
                models.clear_input_sizes(model), compilation=compilation
            )
            with models.use_poisoned_padding():
                results = session.run(None, feeds), models.run_onnxruntime(model, feeds)
            actual, baseline = (np.linalg.norm(y - (x @ w.T + bias)) for (y,) in results)
            # The margin is for float32 rounding. The lower bound shows that int8 is in use.
            self.assertBetween(actual, 0.5 * baseline * models.ON_CPU, 1.001 * baseline)

    @parameterized.parameters((3, 4, "packed"), (4, 4, "float"), (4, 8, None))
    def test_other_configurations_keep_float_activations(self, level, bits, zero_point_format):
        weights, attributes = self.make_matmul_weights(64, 10, bits, zero_point_format)
        x = sample_normal(3, 64)
        model, feeds = self.make_model_with_level(x, weights, attributes, level)
        (expected,) = models.run_onnxruntime(*self.make_model_with_level(x, weights, attributes, 1))
        models.assert_close(models.create_session(model).run(None, feeds)[0], expected)

    @parameterized.parameters("auto", "xla")
    def test_int8_with_zero_tiny_and_non_finite_activations(self, kernels):
        weights, attributes = self.make_matmul_weights(64, 10, 4, "packed")
        x = sample_normal(6, 64)
        x[0], x[1], x[2, :32], x[3, 5], x[4, 40] = 0, 1e-38, 0, np.inf, np.nan
        model, feeds = self.make_model_with_level(x, weights, attributes)
        (actual,) = models.create_session(model, kernels=kernels).run(None, feeds)
        (expected,) = models.run_onnxruntime(*self.make_model_with_level(x, weights, attributes, 1))
        np.testing.assert_array_equal(actual[:2], [weights[-1]] * 2)
        self.assertFalse(np.isfinite(actual[3:5]).any())
        models.assert_close(actual[[2, 5]], expected[[2, 5]], 0.02)

    def test_int8_derivative_ignores_rounding(self):
        weights, attributes = self.make_matmul_weights(64, 10, 4, "packed")
        x = sample_normal(3, 64)
        x[0] = 0

        def compute_gradient(level):
            model, _ = self.make_model_with_level(x, weights, attributes, level)
            loaded = jaxort.load(model, precision="float32")
            return jax.jit(jax.grad(lambda x: loaded(x).sum()))(x)

        models.assert_close(compute_gradient(4), compute_gradient(0))

    def test_weights_stay_packed_in_memory(self):
        weights, attributes = self.make_matmul_weights(1024, 512, 4, "packed")
        model, feeds = make_node_model(
            "MatMulNBits", [sample_normal(1, 1024), *weights], fed=[0], **attributes
        )
        session = models.assert_agrees(model, feeds, 1e-4)
        weight_bytes = sum(x.nbytes for x in jax.tree.leaves(session._loaded.executor.weights))
        self.assertLess(weight_bytes, 1024 * 512 * 6 / 8)
        if models.ON_CPU:
            (program,) = models.get_executables(session)
            self.assertLess(program.memory_analysis().temp_size_in_bytes, 1024 * 512 / 8)

    @parameterized.parameters(
        ("uint8", 4, 0, 1), ("uint8", 8, 0, -1), ("int4", 4, 0, 0), ("uint4", 4, 1, 0)
    )
    def test_gather_block_quantized_matches_onnxruntime(
        self, dtype, bits, gather_axis, quantize_axis
    ):
        def sample_codes(*shape):
            return RNG.integers(0, 256 if dtype == "uint8" else 8, shape).astype(dtype)

        codes_per_byte = 8 // bits if dtype == "uint8" else 1
        scale_shape = [64, 64]
        scale_shape[quantize_axis] = 4
        for zero_points in (None, sample_codes(scale_shape[0], scale_shape[1] // codes_per_byte)):
            inputs = [
                sample_codes(64, 64 // codes_per_byte),
                [[3, -1], [40, 17]],
                sample_normal(*scale_shape),
                zero_points,
            ]
            attributes = {
                "bits": bits,
                "block_size": 16,
                "gather_axis": gather_axis,
                "quantize_axis": quantize_axis,
            }
            models.assert_agrees(
                *make_node_model("GatherBlockQuantized", inputs, fed=[1], **attributes)
            )
