import jax.numpy as jnp
from absl.testing import absltest

from jaxort.jaxpr_passes.span_forwarding import forward_spans
from jaxort.kernels.elementwise import elementwise
from jaxort.kernels.epilogue import Epilogue
from jaxort.pallas_cpu import spans
from tests.jaxpr_passes.harness import CONFIG, apply_rule, sample_span


def count_primitives_before_kernel(function):
    def run_kernel(x):
        return elementwise(CONFIG, function(spans.to_arrays(x)), Epilogue.from_function(jnp.tanh))

    counts = apply_rule(forward_spans, run_kernel, sample_span(16, 32))
    del counts["elementwise"]
    return counts


class SpanForwardingTest(absltest.TestCase):
    def test_kernel_reads_reshaped_span_directly(self):
        self.assertEmpty(count_primitives_before_kernel(lambda x: x.reshape(8, 64)))

    def test_transposed_span_is_not_forwarded(self):
        self.assertEqual(count_primitives_before_kernel(jnp.transpose), {"span": 1, "transpose": 1})
