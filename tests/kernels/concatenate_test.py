import numpy as np
from absl.testing import parameterized

from jaxort.kernels.concatenate import concatenate
from tests import models
from tests.kernels import harness


class ConcatenateTest(parameterized.TestCase):
    @parameterized.named_parameters(harness.TARGETS)
    def test_matches_reference(self, target):
        rng, cpu = np.random.default_rng(0), harness.make_cpu_backend(target)
        parts = [models.sample_array(rng, (3, n, 7)) for n in (9, 1, 30)]
        harness.assert_matches_reference(concatenate, cpu, parts, tolerance=0, axis=1)

    @parameterized.parameters(np.float32, np.uint8, np.int64, np.bool_)
    def test_growing_cache_uses_kernel(self, dtype):
        rng = np.random.default_rng(0)
        calls = [
            {f"x{i}": models.sample_array(rng, (3, n, 50), dtype) for i, n in enumerate(lengths)}
            for lengths in [(40, 1), (41, 1), (47, 1), (50, 3), (44, 7)]
        ]
        model, _ = models.make_node_model("Concat", list(calls[0].values()), axis=1)
        session = models.assert_agrees_on_all_feeds(models.clear_input_sizes(model), calls)
        kernels = models.count_kernel_calls(models.get_compiled_text(session))
        self.assertEqual(kernels, len(models.get_executables(session)) * models.ON_CPU)
