"""Small models after onnxruntime's quantizers and optimizers have transformed them."""

import logging
import pathlib
import tempfile
import warnings

import numpy as np
import onnx
import onnxruntime
from absl.testing import parameterized

from tests import models

with warnings.catch_warnings(action="ignore"):
    from onnxruntime import quantization
    from onnxruntime.quantization import matmul_nbits_quantizer
    from onnxruntime.transformers import fusion_options, optimizer

RNG = np.random.default_rng(0)


def sample_weights(**shapes):
    return {
        name: models.sample_array(RNG, shape) / np.float32(np.sqrt(shape[0]))
        for name, shape in shapes.items()
    }


def make_bert_model():
    def format_dense(name, x):
        return f"{name}_product = MatMul({x}, {name}_w)  {name} = Add({name}_product, {name}_b)"

    def format_heads(name, permutation):
        return f"""{format_dense(name, "h")}  {name}_pad_split = Reshape({name}, split)
            {name}_heads = Transpose<perm = {permutation}>({name}_pad_split)"""

    graph = f"""(int64[B, S] ids, int64[B, S] types, int64[B, S] mask) => (float[B, S, 32] y) {{
        sizes = Shape(ids)  length = Gather(sizes, one)  end = Unsqueeze(length, zeros)
        position_ids = Slice(all_position_ids, zeros, end, ones, ones)
        word = Gather(words, ids)  segment = Gather(segments, types)
        position = Gather(positions, position_ids)
        partial = Add(word, segment)  embedded = Add(partial, position)
        h = LayerNormalization<axis = -1, epsilon = 1e-5>(embedded, gamma, beta)
        m1 = Unsqueeze(mask, ones)  m2 = Unsqueeze(m1, twos)  m3 = Cast<to = 1>(m2)
        m4 = Sub(unit, m3)  mask_bias = Mul(m4, mask_value)
        {format_heads("q", [0, 2, 1, 3])}  {format_heads("k", [0, 2, 3, 1])}
        {format_heads("v", [0, 2, 1, 3])}
        qk = MatMul(q_heads, k_heads)  scaled = Div(qk, root)  masked = Add(scaled, mask_bias)
        p = Softmax<axis = 3>(masked)  attended = MatMul(p, v_heads)
        transposed = Transpose<perm = [0, 2, 1, 3]>(attended)  merged = Reshape(transposed, merge)
        {format_dense("o", "merged")}  sum1 = Add(o, h)
        n = LayerNormalization<axis = -1, epsilon = 1e-5>(sum1, gamma, beta)
        {format_dense("up", "n")}  g1 = Div(up, root2)  g2 = Erf(g1)  g3 = Add(g2, unit)
        g4 = Mul(up, g3)  g5 = Mul(g4, half)  {format_dense("down", "g5")}  sum2 = Add(down, n)
        y = LayerNormalization<axis = -1, epsilon = 1e-5>(sum2, gamma, beta)
    }}"""
    layers = {
        f"{n}_{p}": s
        for n in ("q", "k", "v", "o", "up", "down")
        for p, s in (("w", (32, 32)), ("b", (32,)))
    }
    scalars = {"unit": 1, "mask_value": -1e4, "root": 4, "root2": 2**0.5, "half": 0.5}
    return models.parse_model(
        graph,
        17,
        **sample_weights(words=(50, 32), segments=(2, 32), positions=(40, 32)),
        **sample_weights(gamma=(32,), beta=(32,)),
        **sample_weights(**layers),
        **{name: np.float32(n) for name, n in scalars.items()},
        one=1, zeros=[0], ones=[1], twos=[2], split=[0, 0, 2, 16], merge=[0, 0, 32],
        all_position_ids=[range(40)],
    )  # fmt: skip


def iter_bert_feeds():
    for batch, length in (1, 7), (3, 12), (2, 5):
        mask = np.arange(length) < RNG.integers(2, length + 1, (batch, 1))
        ids = RNG.integers(0, 50, (batch, length))
        yield {"ids": ids, "types": ids % 2, "mask": mask.astype(np.int64)}


def make_cnn_model():
    graph = """(float[N, 3, 8, 8] x) => (float[N, 5] y, float[N, 4, 8, 8] chosen) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  b = LeakyRelu<alpha = 0.1>(a)
        c = Conv(b, w2)  gate = Sigmoid(c)  d = Mul(b, gate)  e = Add(d, a)
        chosen = Where(pattern, d, e)  f = Concat<axis = 1>(e, b)
        g = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(f)  h = GlobalAveragePool(g)
        i = Flatten(h)  j = Gemm(i, w3, b3)  k = Relu(j)  t = Transpose(w4)
        l = MatMul(k, t)  m = Mul(l, half)  y = Softmax(m)
    }"""
    tensors = sample_weights(
        w1=(4, 3, 3, 3), b1=(4,), w2=(4, 4, 1, 1), w3=(8, 6), b3=(6,), w4=(5, 6)
    )
    return models.parse_model(
        graph, 17, **tensors, half=np.float32(0.5), pattern=np.eye(8, dtype=bool)
    )


def make_cnn_feeds():
    return [{"x": models.sample_array(RNG, (n, 3, 8, 8))} for n in (1, 3, 2)]


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.remaining_feeds = iter(feeds)

    def get_next(self):
        return next(self.remaining_feeds, None)


class ToolsTest(parameterized.TestCase):
    def setUp(self):
        self.path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "model.onnx"
        self.enter_context(warnings.catch_warnings(action="ignore"))
        logging.disable(logging.WARNING)
        self.addCleanup(logging.disable, logging.NOTSET)

    def assert_matches_onnxruntime(self, model, op_types, calls, tolerance=1e-4):
        self.assertContainsSubset(op_types.split(), {node.op_type for node in model.graph.node})
        return models.assert_agrees_on_all_feeds(model, calls, tolerance)

    def make_fused_bert(self, *, multi_head=False):
        options = fusion_options.FusionOptions("bert")
        options.use_multi_head_attention = multi_head
        return optimizer.optimize_model(make_bert_model(), "bert", 2, 32, options, opt_level=0)

    def save_optimized_model(self, model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(self.path)
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(self.path)

    @parameterized.parameters("Attention", "MultiHeadAttention")
    def test_fused_bert_matches_onnxruntime(self, attention):
        model = self.make_fused_bert(multi_head=attention == "MultiHeadAttention").model
        op_types = f"{attention} BiasGelu EmbedLayerNormalization SkipLayerNormalization"
        session = self.assert_matches_onnxruntime(model, op_types, iter_bert_feeds())
        self.assertNotIn("PackWeights", models.count_device_steps(session))
        self.assertNotIn("Slice", models.count_device_steps(session))

    def test_float16_fused_bert_matches_onnxruntime(self):
        fused = self.make_fused_bert()
        fused.convert_float_to_float16(keep_io_types=True)
        self.assert_matches_onnxruntime(fused.model, "Attention", iter_bert_feeds(), 0.02)

    @parameterized.parameters(False, True)
    def test_dynamically_quantized_bert_matches_onnxruntime(self, per_channel):
        extra_options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            self.make_fused_bert().model,
            self.path,
            per_channel=per_channel,
            reduce_range=True,
            extra_options=extra_options,
        )
        model = onnx.load(self.path)
        self.assert_matches_onnxruntime(
            model, "QAttention QEmbedLayerNormalization", iter_bert_feeds(), 0.03
        )
        self.assert_matches_onnxruntime(
            self.save_optimized_model(model), "DynamicQuantizeMatMul", iter_bert_feeds(), 0.03
        )

    @parameterized.parameters(False, True)
    def test_dynamically_quantized_lstm_matches_onnxruntime(self, per_channel):
        graph = """(float[T, 2, 8] x) => (float[T, 2, 2, 4] y, float[2, 2, 4] h) {
            y, h = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b)
        }"""
        model = models.parse_model(
            graph, 17, **sample_weights(w=(2, 16, 8), r=(2, 16, 4), b=(2, 32))
        )
        quantization.quantize_dynamic(model, self.path, per_channel=per_channel, reduce_range=True)
        calls = [{"x": models.sample_array(RNG, (n, 2, 8))} for n in (3, 5, 9)]
        self.assert_matches_onnxruntime(onnx.load(self.path), "DynamicQuantizeLSTM", calls, 0.05)

    @parameterized.parameters("QUInt8", "QInt8")
    def test_statically_quantized_cnn_matches_onnxruntime(self, activations):
        quantization.quantize_static(
            make_cnn_model(),
            self.path,
            CalibrationReader(make_cnn_feeds()),
            quantization.QuantFormat.QOperator,
            reduce_range=True,
            activation_type=quantization.QuantType[activations],
            extra_options={"ForceQuantizeNoInputCheck": True},
        )
        names = "Add AveragePool Concat GlobalAveragePool LeakyRelu Mul Sigmoid Softmax Where"
        names = " ".join(f"QLinear{name}" for name in names.split())
        self.assert_matches_onnxruntime(
            onnx.load(self.path), f"QGemm {names}", make_cnn_feeds(), 0.02
        )

    def test_contrib_qdq_nodes_are_fused(self):
        extra_options = {"UseQDQContribOps": True}
        quantization.quantize_static(
            make_cnn_model(),
            self.path,
            CalibrationReader(make_cnn_feeds()),
            extra_options=extra_options,
        )
        model = onnx.load(self.path)
        self.assertIn("com.microsoft", {node.domain for node in model.graph.node})
        session = self.assert_matches_onnxruntime(model, "QuantizeLinear", make_cnn_feeds(), 0.02)
        self.assertEqual(models.count_device_steps(session)["QLinearConv"], 2)

    @parameterized.product(bits=[2, 4, 8], symmetric=[False, True])
    def test_weight_only_quantized_bert_matches_onnxruntime(self, bits, symmetric):
        types = ("MatMul", "Gather") if bits == 4 else ("MatMul",)
        config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(
            16, symmetric, op_types_to_quantize=types, bits=bits
        )
        model = make_bert_model()
        model.opset_import[0].version = 21
        quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
            model, bits, algo_config=config, nodes_to_exclude=["length"]
        )
        for node in model.graph.node:
            node.name = node.output[0]
        quantizer.process()
        self.assert_matches_onnxruntime(
            quantizer.model.model,
            "MatMulNBits " + "GatherBlockQuantized" * (bits == 4),
            iter_bert_feeds(),
        )

    def test_saved_optimized_models_match_onnxruntime(self):
        self.assert_matches_onnxruntime(
            self.save_optimized_model(make_cnn_model()),
            "FusedConv FusedGemm FusedMatMul",
            make_cnn_feeds(),
        )
        self.assert_matches_onnxruntime(
            self.save_optimized_model(make_bert_model()), "BiasGelu FusedMatMul", iter_bert_feeds()
        )
