import numpy as np
from absl.testing import parameterized

import jaxort
from tests import models

F = np.float32


def run_graph(body, x, session_options=None, **options):
    model = models.parse_model(f"(float[N] x) => (y) {{ {body} }}", tiny=F(1e-40))
    session = jaxort.InferenceSession(model, session_options, ["CPUExecutionProvider"], **options)
    return session.run(None, {"x": F(x)})[0]


class SubnormalsTest(parameterized.TestCase):
    @parameterized.product(kernels=["auto", "xla"], repeats=[1, 200_000])
    def test_all_threads_preserve_subnormals(self, kernels, repeats):
        y = run_graph("t = Add(x, tiny)  y = Log(t)", [0, 1] * repeats, kernels=kernels)
        np.testing.assert_allclose(y, [np.log(1e-40), 0] * repeats, rtol=1e-6)
        body = "e = Exp(x)  total = ReduceSum(e)  y = Div(e, total)"
        y = run_graph(body, [-90, -91] * repeats, kernels=kernels)
        np.testing.assert_allclose(y * repeats, [0.7310586, 0.2689414] * repeats, rtol=1e-3)

    def test_session_option_enables_flushing(self):
        session_options, x = jaxort.SessionOptions(), np.zeros(400_000)
        session_options.add_session_config_entry("session.set_denormal_as_zero", "1")
        for _ in range(2):
            self.assertFalse(run_graph("y = Add(x, tiny)", x + 1e-39, session_options).any())
            self.assertTrue(run_graph("y = Add(x, tiny)", x).all())

    def test_caller_float_environment_is_unchanged(self):
        run_graph("y = Add(x, tiny)", [0])
        self.assertGreater(F(1e-38) / F(100), 0)

    def test_pool_threads_run_no_python(self):
        """A pool thread that waits for the GIL during finalization deadlocks the exit."""
        source = """
            import sys, threading
            from jaxort import jax_internals
            from jaxort.pallas_cpu.ffi import subnormals
            thread_ids, start = set(), sys.monitoring.events.PY_START
            sys.monitoring.use_tool_id(1, "test")
            sys.monitoring.register_callback(
                1, start, lambda *_: thread_ids.add(threading.get_ident())
            )
            sys.monitoring.set_events(1, start)
            subnormals.prepare_thread_pool(jax_internals.get_synchronous_cpu_device())
            sys.monitoring.set_events(1, 0)
            print(len(thread_ids))
        """
        self.assertEqual(models.run_python(source).strip(), "1")
