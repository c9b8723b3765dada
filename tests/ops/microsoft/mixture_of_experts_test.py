"""MoE and QMoE. Options are interpreted, which is fast, and each strategy is also compiled."""

import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models
from tests.interpreter import harness
from tests.ops.microsoft.harness import (
    RNG,
    NodeRunner,
    make_node_model,
    run_baseline,
    sample_normal,
)

EXPERTS, HIDDEN, INNER = 5, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.8}


def sample_tokens(*shape):
    return [sample_normal(*shape, HIDDEN), sample_normal(np.prod(shape), EXPERTS)]


def get_weight_shapes(attributes):
    return (EXPERTS, INNER * (1 + ("swiglu_fusion" in attributes)), HIDDEN), (
        EXPERTS,
        HIDDEN,
        INNER,
    )


def sample_float_weights(attributes):
    shapes = get_weight_shapes(attributes)
    return [x for shape in shapes for x in (sample_normal(*shape) / 8, sample_normal(*shape[:2]))]


def sample_quantized_weights(attributes, has_zero_points=False, dtype=np.float32):
    weights, zero_points = [], []
    for number, (*shape, depth) in enumerate(get_weight_shapes(attributes), 1):
        bits = attributes.get(
            f"fc{number}_expert_weight_bits", attributes.get("expert_weight_bits", 4)
        )
        size = attributes.get("block_size")
        scales = sample_normal(*shape, *([-(-depth // size)] if size else [])) / 2**bits / 4
        codes = models.sample_array(RNG, (*shape, depth * bits // 8), np.uint8)
        weights += [codes, scales.astype(dtype), sample_normal(*shape).astype(dtype)]
        packed_shape = *scales.shape[:-1], -(-scales.shape[-1] * bits // 8)
        zero_points.append(models.sample_array(RNG, packed_shape, np.uint8))
    return [*weights, None, None, None, *(zero_points if has_zero_points else [None] * 2)]


def assert_agrees_at_shapes(op_type, weights, attributes, shapes, tolerance=1e-4):
    runner = NodeRunner(op_type, fed=(0, 1), **attributes)
    for shape in shapes:
        runner.assert_agrees([*sample_tokens(*shape), *weights], tolerance)
    return runner.session


class InterpretedTest(harness.InterpreterTestCase):
    @parameterized.parameters(
        {},
        {"activation_type": "gelu", "k": 2},
        {"activation_type": "silu", "k": 3, "normalize_routing_weights": 1},
        {"activation_type": "identity", "k": EXPERTS},
        {"k": 2, "use_sparse_mixer": 1},
        SWIGLU | CLAMPED | {"k": 2},
    )
    def test_moe_matches_onnxruntime(self, **attributes):
        shapes = (2, 45), (1, 1), (1, 3), (2, 6), (0, 2)
        assert_agrees_at_shapes("MoE", sample_float_weights(attributes), attributes, shapes)

    @parameterized.parameters(
        (False, {}),
        (True, {"activation_type": "silu"}),
        (True, {"expert_weight_bits": 8}),
        (True, {"expert_weight_bits": 2, "block_size": 16}),
        (True, SWIGLU | CLAMPED | {"block_size": 32}),
        # onnxruntime rounds the activations to int8 for 8-bit blocks at any accuracy level.
        (True, {"expert_weight_bits": 8, "block_size": 32}, 0.02),
        (False, SWIGLU | {"block_size": 32, "accuracy_level": 4}, 0.02),
    )
    def test_qmoe_matches_onnxruntime(self, has_zero_points, attributes, tolerance=1e-4):
        weights = sample_quantized_weights(attributes, has_zero_points)
        assert_agrees_at_shapes("QMoE", weights, attributes | {"k": 2}, [(70,), (1,)], tolerance)

    @parameterized.parameters({}, {"block_size": 32, "accuracy_level": 4})
    def test_qmoe_runs_in_compiled_kernels(self, **attributes):
        runner = NodeRunner("QMoE", fed=(0, 1), k=2, **attributes)
        weights = sample_quantized_weights(attributes, has_zero_points=True)
        with harness.use_compiled_kernels(), self.assertLogs("jaxort", "DEBUG") as logs:
            for token_count in 40, 1, 50, 2:
                runner.assert_agrees(
                    [*sample_tokens(token_count), *weights], 0.02 if attributes else 1e-4
                )
                runner.session._loaded.executor.wait_for_compilations()
        self.assertLen([line for line in logs.output if "for the interpreter" in line], 1)
        self.assertEmpty([line for line in logs.output if "falls back" in line])

    def test_mixed_bit_widths_match_uniform_width(self):
        """onnxruntime's CPU provider supports only one width, so it gets widened codes."""
        tokens, weights = sample_tokens(4), sample_quantized_weights({"fc1_expert_weight_bits": 8})
        runner = NodeRunner("QMoE", fed=(0, 1), fc1_expert_weight_bits=8)
        (actual,) = runner.run_actual([*tokens, *weights])
        nibbles = np.stack([weights[3] & 15, weights[3] >> 4], -1)
        weights[3] = nibbles.reshape(EXPERTS, HIDDEN, INNER) + (128 - 8)
        (expected,) = run_baseline("QMoE", [*tokens, *weights], expert_weight_bits=8)
        models.assert_close(actual, expected, 1e-4)

    @parameterized.parameters(0, 1)
    def test_router_weights_match_onnxruntime(self, normalize):
        router_weights = sample_normal(6, EXPERTS)
        router_weights[0] = 0
        inputs = [*sample_tokens(6), *sample_quantized_weights({}), None, router_weights]
        runner = NodeRunner("QMoE", fed=(0, 1, 14), k=2, normalize_routing_weights=normalize)
        runner.assert_agrees(inputs)

    def test_tied_logits_route_all_tokens_to_last_experts(self):
        x, logits = sample_tokens(64)
        NodeRunner("MoE", k=2).assert_agrees([x, np.ones_like(logits), *sample_float_weights({})])

    def test_float16_matches_onnxruntime(self):
        tokens = [x.astype(np.float16) for x in sample_tokens(20)]
        weights = sample_quantized_weights({}, dtype=np.float16)
        NodeRunner("QMoE", fed=(0, 1), k=2).assert_agrees([*tokens, *weights], 5e-3)

    def test_reversed_weight_shapes_match_onnxruntime(self):
        weights = sample_float_weights({})
        weights[::2] = (w.reshape(w.mT.shape) for w in weights[::2])
        assert_agrees_at_shapes("MoE", weights, {"k": 2}, [(4,)])

    def test_other_gate_layouts_match_interleaved(self):
        """onnxruntime's CPU provider supports only the interleaved layout."""
        tokens, (w, b, *fc2) = sample_tokens(4), sample_float_weights(SWIGLU)
        (expected,) = run_baseline("MoE", [*tokens, w, b, *fc2], **SWIGLU)
        gate, linear = ([x[:, start::2] for x in (w, b)] for start in (0, 1))
        concatenated = [np.concatenate(pair, 1) for pair in zip(gate, linear, strict=True)]
        for weights, attributes in (
            ([*concatenated, *fc2], SWIGLU | {"swiglu_fusion": 2}),
            ([*gate, *fc2, *linear], {"activation_type": "swiglu"}),
            ([*gate, *fc2, *linear], {"activation_type": "silu"}),
        ):
            (actual,) = NodeRunner("MoE", **attributes).run_actual([*tokens, *weights])
            models.assert_close(actual, expected, 1e-4)

    def test_qmoe_with_fc3_matches_interleaved(self):
        tokens, weights = sample_tokens(4), sample_quantized_weights(SWIGLU)
        (expected,) = run_baseline("QMoE", [*tokens, *weights], **SWIGLU)
        gate, linear = ([x[:, start::2] for x in weights[:3]] for start in (0, 1))
        runner = NodeRunner("QMoE", fed=(0, 1), activation_type="silu")
        (actual,) = runner.run_actual([*tokens, *gate, *weights[3:6], *linear])
        models.assert_close(actual, expected, 1e-4)

    @parameterized.parameters(
        ({"activation_type": "relu2"}, lambda g: np.maximum(g, 0) ** 2),
        (
            {"activation_type": "geglu", "swiglu_fusion": 1},
            lambda g: jax.nn.gelu(g[:, ::2]) * g[:, 1::2],
        ),
        (
            SWIGLU | {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda g: np.minimum(jax.nn.silu(g[:, ::2]), 0.5) * g[:, 1::2].clip(-0.5, 0.5),
        ),
    )
    def test_cuda_only_activations_match_formula(self, attributes, activation):
        x, weights = sample_normal(3, HIDDEN), [w[:1] for w in sample_float_weights(attributes)]
        (actual,) = NodeRunner("MoE", **attributes).run_actual([x, sample_normal(3, 1), *weights])
        w1, b1, w2, b2 = (w[0] for w in weights)
        models.assert_close(actual, activation(x @ w1.T + b1) @ w2.T + b2, 1e-4)


class CompiledTest(parameterized.TestCase):
    def test_moe_matches_onnxruntime_in_padded_programs(self):
        shapes = (1,), (5,), (7,), (45,), (47,)
        session = assert_agrees_at_shapes(
            "MoE", sample_float_weights(SWIGLU), SWIGLU | {"k": 2}, shapes
        )
        self.assertLen(models.get_executables(session), 3)

    def test_qmoe_matches_onnxruntime_in_padded_programs(self):
        attributes = SWIGLU | {"k": 2, "block_size": 32}
        weights = sample_quantized_weights(attributes, has_zero_points=True)
        session = assert_agrees_at_shapes("QMoE", weights, attributes, [(1, 1), (3, 13), (3, 15)])
        self.assertLen(models.get_executables(session), 2)
        if models.ON_CPU:
            self.assertGreater(models.count_kernel_calls(models.get_compiled_text(session)), 0)

    def test_derivative_matches_dense_computation(self):
        (x, logits), (w1, b1, w2, b2) = sample_tokens(20), sample_float_weights({})
        model, _ = make_node_model("MoE", [x, logits, w1, b1, w2, b2], fed=(0, 1), k=EXPERTS)

        def compute_dense(x, logits):
            y = jax.nn.relu(x[None] @ w1.mT + b1[:, None]) @ w2.mT + b2[:, None]
            return (y * jax.nn.softmax(logits).T[..., None]).sum(0)

        with jax.default_matmul_precision("float32"):
            actual, expected = (
                jax.jit(jax.grad(lambda *inputs, f=f: (f(*inputs) ** 2).sum(), (0, 1)))(x, logits)
                for f in (jaxort.load(model, precision="float32"), compute_dense)
            )
        jax.tree.map(lambda a, b: models.assert_close(a, b, 1e-4), actual, expected)

    @parameterized.parameters(
        ({"k": EXPERTS + 1}, "k is 6"),
        ({"activation_type": "tanh"}, "activation_type is 'tanh'"),
        ({"activation_type": "swiglu"}, "swiglu_fusion"),
        (SWIGLU, "fc1_experts_weights has shape"),
        ({"block_size": 32}, "fc1_scales has shape"),
        ({"block_size": 24}, "block_size is 24"),
        ({"quant_type": "fp4"}, "quant_type"),
        ({"expert_weight_bits": 3}, "expert_weight_bits"),
        ({"weights_prepacked": 1}, "weights_prepacked"),
    )
    def test_invalid_attributes_raise(self, attributes, message):
        inputs = [*sample_tokens(2), *sample_quantized_weights({})]
        with self.assertRaisesRegex(Exception, f"'node'.*{message}"):
            NodeRunner("QMoE", fed=(0, 1), **attributes).run_actual(inputs)
