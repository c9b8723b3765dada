"""Compiles sessions' programs for an H100, which needs JAX's CUDA plugin and no GPU."""

import importlib.util
import re

import numpy as np
from absl.testing import absltest, parameterized

from benchmarks.accelerator.cross_compile import compile_for_h100
from jaxort.cuda import graphs
from tests import models
from tests.cuda import gpu, launcher_test

RNG = np.random.default_rng(0)


def list_kernels(hlo):
    """Returns the entry computation's fusions and copies by name, and custom calls by target."""
    pattern = r'%(\S+) = .*? (?:fusion\(|copy\(|custom-call\(.*?custom_call_target="(.*?)")'
    return [target or name for name, target in re.findall(pattern, hlo[hlo.index("ENTRY") :])]


def create_quantized_resnet(dtype):
    """Returns a convolution and two residual blocks in onnxruntime's static QDQ format."""

    def emit_qdq(name):
        return f"{name}q = QuantizeLinear({name}, s, z)  {name}f = DequantizeLinear({name}q, s, z)"

    def emit_convolution(name, source, kernel_size):
        weights[f"{name}w"] = models.sample_array(RNG, (64, 64, kernel_size, kernel_size), np.int8)
        return f"""{name}v = DequantizeLinear({name}w, s)
            {name} = Conv<pads = {[kernel_size // 2] * 4}>({source}f, {name}v)  {emit_qdq(name)}"""

    weights = {}
    nodes = [emit_qdq("x"), emit_convolution("stem", "x", 3)]
    for block, source in ("a", "stem"), ("b", "a"):
        nodes += [
            emit_convolution(f"{block}1", source, 1),
            emit_convolution(f"{block}2", f"{block}1", 3),
        ]
        nodes += [f"{block} = Add({block}2f, {source}f)", emit_qdq(block)]
    graph = f"(float[N, 64, 8, 8] x) => (bf) {{ {' '.join(nodes)} }}"
    return models.parse_model(graph, s=np.float32(0.1), z=dtype(3), **weights)


@absltest.skipIf(gpu.HAS_GPU, "The other tests run these programs.")
@absltest.skipUnless(importlib.util.find_spec("jax_cuda13_plugin"), "It needs the extra `cuda`.")
class H100Test(parameterized.TestCase):
    def test_float16_transformer_gets_cudnn_attention(self):
        model = models.parse_model(
            """(float16[2, 16, 64] x, float16[2, 1, 1, 16] mask) => (y) {
                n = LayerNormalization(x, gain)  p = MatMul(n, w)  heads = Reshape(p, split)
                q = Transpose<perm = [0, 2, 1, 3]>(heads)  k = Transpose<perm = [0, 2, 3, 1]>(heads)
                scores = MatMul(q, k)  logits = Add(scores, mask)  weights = Softmax(logits)
                y = MatMul(weights, q)
            }""",
            gain=np.ones(64, np.float16),
            w=models.sample_array(RNG, (64, 64), np.float16),
            split=np.array([2, 16, 2, 32]),
        )
        feeds = {"x": np.ones((2, 16, 64), np.float16), "mask": np.zeros((2, 1, 1, 16), np.float16)}
        (module,) = compile_for_h100(model, [feeds])
        self.assertIn("__cudnn$fmhaScaleBiasSoftmax", module)

    @parameterized.parameters(np.int8, np.uint8)
    def test_int8_keeps_one_layout_with_residuals_fused(self, dtype):
        feeds = {"x": models.sample_array(RNG, (64, 64, 8, 8))}
        (hlo,) = compile_for_h100(create_quantized_resnet(dtype), [feeds])
        self.assertTrue(graphs.is_capturable(hlo))
        kernels = [name for name in list_kernels(hlo) if "broadcast" not in name]
        first = kernels.index("mosaic_gpu_v2")
        self.assertEqual(kernels[first : first + 5], ["mosaic_gpu_v2"] * 5)
        self.assertEqual(kernels.count("mosaic_gpu_v2"), 5)

    @parameterized.parameters((np.float16, 64, False), (np.float16, 61, True), (np.int8, 61, True))
    def test_matmul_is_padded_only_for_its_minor_dimensions(self, dtype, columns, is_padded):
        inputs = [np.ones((49, 256), dtype), models.sample_array(RNG, (256, columns), dtype)]
        model, feeds = models.make_node_model(
            "MatMulInteger" if dtype == np.int8 else "MatMul", inputs
        )
        (hlo,) = compile_for_h100(model, [feeds], kernels="xla")
        self.assertEqual(" pad(" in hlo, is_padded)

    def test_weights_are_not_concatenated_on_each_call(self):
        graph = "(float16[64, 128] x) => (q, k) { q = MatMul(x, v)  k = MatMul(x, w) }"
        v, w = models.sample_array(RNG, (2, 128, 128), np.float16)
        (hlo,) = compile_for_h100(
            models.parse_model(graph, v=v, w=w), [{"x": np.ones((64, 128), "f2")}]
        )
        self.assertNotIn(" concatenate(", hlo)

    def test_decoder_updates_its_cache_without_a_copy(self):
        new = np.ones((1, 2, 1, 64), "f")
        calls = [{"past": np.ones((1, 2, n, 64), "f"), "new": new} for n in (33, 34)]
        _, hlo = compile_for_h100(launcher_test.DECODER, calls)
        self.assertTrue(graphs.is_capturable(hlo))
        self.assertRegex(hlo, r"dynamic_update_slice\S* = f32\[1,2,65,64\]\S* fusion\(%outputs_0")
        self.assertNotRegex(" ".join(list_kernels(hlo)), "copy|pad")

    def test_program_that_waits_for_the_gpu_is_not_captured(self):
        model, feeds = models.make_node_model("Det", [models.sample_array(RNG, (2, 5, 5))])
        (hlo,) = compile_for_h100(model, [feeds])
        self.assertNotIn("jaxort_end_capture", hlo)
