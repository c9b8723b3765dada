import jax.numpy as jnp
from absl.testing import parameterized

from jaxort.jaxpr_passes.materialization import resolve_materialization
from jaxort.kernels.rearrange import mark_materialized
from jaxort.pallas_cpu import spans
from tests.jaxpr_passes.harness import CONFIG, apply_rule, sample_floats, sample_span


def resolve_marker(function, x, is_result=False):
    def run_marked(x):
        return mark_materialized(CONFIG, function(spans.to_arrays(x)), is_result=is_result)

    return apply_rule(resolve_materialization, run_marked, x)


class MaterializationTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("transpose", lambda x: x.T, (16, 32)),
        ("large_slice", lambda x: x[:, 1:257], (256, 300)),
        ("large_split", lambda x: jnp.split(x, [44], 1)[1], (256, 300)),
    )
    def test_movement_of_materialized_array_uses_kernel(self, function, shape):
        self.assertEqual(resolve_marker(function, sample_span(*shape)), {"span": 1, "rearrange": 1})

    def test_small_slice_falls_back_to_xla(self):
        counts = resolve_marker(lambda x: x[:, 1:9], sample_span(16, 32))
        self.assertEqual(counts, {"span": 1, "slice": 1})

    def test_movement_of_fusible_array_falls_back_to_xla(self):
        counts = resolve_marker(lambda x: (-x).T, sample_floats(16, 32))
        self.assertEqual(counts, {"neg": 1, "transpose": 1})

    @parameterized.parameters(False, True)
    def test_span_is_copied_by_kernel_only_as_result(self, is_result):
        counts = resolve_marker(lambda x: x, sample_span(16, 32), is_result)
        self.assertEqual((counts["elementwise"], counts["materialize"]), (is_result, 0))
