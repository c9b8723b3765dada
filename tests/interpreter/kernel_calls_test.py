"""Compiled kernels give the model's results at any size, whatever their padding contains."""

from unittest import mock

import numpy as np
from absl.testing import parameterized

from jaxort import pallas_cpu
from tests import models
from tests.interpreter import harness

IMAGES = [(1, 32, 20, 24), (1, 32, 7, 61), (2, 32, 1, 1), (1, 32, 140, 9), (3, 32, 33, 35)]
SIGNALS = [(1, 32, 90), (2, 32, 1), (1, 32, 510), (9, 32, 17), (1, 32, 700)]
SEQUENCES = [(2, 9, 32), (1, 1, 32), (1, 1, 32), (5, 30, 32), (1, 130, 32)]
MODELS = {
    "winograd_2d": ("t = Conv<pads = [1, 1, 1, 1]>(x, w3x3)  y = Add(t, x)", IMAGES),
    "direct": ("y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w3x3)", IMAGES),
    "separable": (
        """a = Conv(x, w1x1)  b = Relu(a)  c = Conv<group = 32, pads = [1, 1, 1, 1]>(b, depthwise)
        y = Conv(c, w1x1)""",
        [(1, 32, 100, 90), *IMAGES],
    ),
    "pools": (
        """a = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)  b = GlobalAveragePool(a)
        y = Mul(a, b)""",
        IMAGES,
    ),
    "winograd_1d": ("y = Conv<pads = [6, 6], dilations = [3]>(x, w5)", SIGNALS),
    "transformer": (
        """a = MatMul(x, matrix)  b = Attention<q_num_heads = 2, kv_num_heads = 2>(a, x, x)
        c = Sum(a, b, x)  y = LayerNormalization(c, scale)""",
        SEQUENCES,
    ),
}
WEIGHTS = {
    "w3x3": (32, 32, 3, 3),
    "w1x1": (32, 32, 1, 1),
    "depthwise": (32, 1, 3, 3),
    "w5": (32, 32, 5),
    "matrix": (32, 32),
    "scale": (32,),
}


class KernelCallsTest(harness.InterpreterTestCase):
    @parameterized.named_parameters((name, *case) for name, case in MODELS.items())
    def test_matches_onnxruntime(self, body, shapes):
        rng = np.random.default_rng(0)
        weights = {k: 0.2 * models.sample_array(rng, v) for k, v in WEIGHTS.items() if k in body}
        sizes = [
            "32" if set(sizes) == {32} else f"n{i}"
            for i, sizes in enumerate(zip(*shapes, strict=True))
        ]
        model = models.parse_model(
            f"(float[{', '.join(sizes)}] x) => (y) {{ {body} }}", 23, **weights
        )
        session = models.create_session(model)
        run_kernel = self.enter_context(
            mock.patch.object(pallas_cpu, "run_kernel", wraps=pallas_cpu.run_kernel)
        )
        for shape in shapes:
            feeds = {"x": models.sample_array(rng, shape)}
            (expected,) = models.run_onnxruntime(model, feeds)
            with harness.use_compiled_kernels():
                for _ in range(2):
                    run_kernel.reset_mock()
                    models.assert_close(session.run(None, feeds)[0], expected, 1e-4)
                    session._loaded.executor.wait_for_compilations()
            run_kernel.assert_called()
