import os
from unittest import mock

import jax
import numpy as np
from absl.testing import parameterized

import jaxort
from jaxort import jax_internals
from jaxort.cuda import driver
from jaxort.kernels import backends
from jaxort.ort import providers
from jaxort.ort.providers import CPU, CUDA
from jaxort.runtime import worker
from tests import models
from tests.cuda import gpu

MODEL, FEEDS = models.make_node_model("MatMul", [np.eye(2, dtype=np.float32)] * 2)
CUBLAS = {"xla_gpu_enable_triton_gemm": False}


class ProvidersTest(parameterized.TestCase):
    def use_fake_platforms(self, *platforms):
        """Reports the CPU device for each of `platforms`. Its compiler accepts GPU options too."""
        devices = mock.patch.object(
            providers, "_get_local_devices", lambda name: jax.devices("cpu") * (name in platforms)
        )
        self.enter_context(devices)

    def test_unavailable_provider_warns_and_falls_back_to_cpu(self):
        self.use_fake_platforms("cpu")
        with self.assertWarnsRegex(UserWarning, CUDA):
            session = models.assert_agrees(MODEL, FEEDS, providers=[CUDA])
        self.assertEqual(session.get_provider_options(), {CPU: {}})
        self.assertEqual(
            (session.get_providers(), jaxort.get_available_providers()), ([CPU], [CPU])
        )

    @parameterized.parameters(
        ({}, CUBLAS | {"xla_gpu_exclude_nondeterministic_ops": True}),
        (
            {"cudnn_conv_algo_search": "HEURISTIC"},
            CUBLAS | {"xla_gpu_exclude_nondeterministic_ops": True},
        ),
        ({"cudnn_conv_algo_search": "DEFAULT"}, CUBLAS | {"xla_gpu_autotune_level": 0}),
    )
    def test_convolution_search_reaches_the_compiler(self, options, expected):
        self.use_fake_platforms("cuda", "cpu")
        self.enter_context(mock.patch.object(worker, "submit_job"))
        compile_ = jax.stages.Lowered.compile
        with mock.patch.object(
            jax.stages.Lowered, "compile", autospec=True, side_effect=compile_
        ) as spy:
            session = models.assert_agrees(MODEL, FEEDS, providers=[(CUDA, options)])
            session.set_providers([CPU])
            session.run(None, FEEDS)
        self.assertEqual([call.args[1] for call in spy.call_args_list], [expected, {}])

    @parameterized.parameters("EXHAUSTIVE", "DEFAULT")
    def test_deterministic_compute_applies_in_every_search_mode(self, mode):
        self.use_fake_platforms("cuda", "cpu")
        session_options = jaxort.SessionOptions()
        session_options.use_deterministic_compute = True
        session = jaxort.InferenceSession(
            MODEL, session_options, [(CUDA, {"cudnn_conv_algo_search": mode})]
        )
        self.assertIsNone(session._selection.compiler_options.tuned)
        options = session._selection.compiler_options.initial
        self.assertTrue(options["xla_gpu_exclude_nondeterministic_ops"])
        self.assertFalse(options["xla_gpu_enable_triton_gemm"])

    def test_device_id(self):
        devices = [jax.devices("cpu")[0], jax_internals.get_synchronous_cpu_device()]
        self.enter_context(mock.patch.object(providers, "_get_local_devices", lambda _: devices))
        selection = providers.select_provider([(CUDA, {"device_id": 1})], None, deterministic=False)
        self.assertEqual(selection.devices.members, (devices[1],))
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "one of '0', '1', but is '2'"):
            providers.select_provider([(CUDA, {"device_id": 2})], None, deterministic=False)

    @parameterized.parameters(
        ({}, None, "HIGH"),
        ({"use_tf32": 0}, None, "HIGHEST"),
        ({"use_tf32": False}, "bfloat16", "DEFAULT"),
    )
    def test_use_tf32(self, options, precision, expected):
        self.use_fake_platforms("cuda", "cpu")
        session = jaxort.InferenceSession(MODEL, None, [CUDA], [options], precision=precision)
        self.assertEqual(session._loaded.executor.context.config.precision.name, expected)
        self.assertEqual(session.get_providers(), [CUDA, CPU])

    @parameterized.parameters(
        ({"cudnn_conv_algo_search": "FAST"}, "'EXHAUSTIVE', 'HEURISTIC', 'DEFAULT', but is 'FAST'"),
        ({"use_tf32": 2}, "use_tf32 must be one of '0', '1'"),
        ({"gpu_mem_limit": "2GB"}, "gpu_mem_limit must be a non-negative integer, but is '2GB'"),
    )
    def test_invalid_cuda_option_lists_valid_values_without_gpu(self, options, message):
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, message):
            jaxort.InferenceSession(MODEL, providers=[(CUDA, options), CPU])

    def test_only_unknown_cuda_options_warn(self):
        self.use_fake_platforms("cuda", "cpu")
        options = {"arena_extend_strategy": "kSameAsRequested", "gpu_mem_limit": 2**30}
        jaxort.InferenceSession(MODEL, providers=[(CUDA, options)])
        with self.assertWarnsRegex(UserWarning, r"\['gpu_mem_limt'\].*'gpu_mem_limit'") as caught:
            jaxort.InferenceSession(MODEL, providers=[(CUDA, options | {"gpu_mem_limt": 1})])
        self.assertEqual(caught.filename, __file__)

    def test_cpu_session_initializes_no_jax_backend(self):
        """A CPU session must not initialize CUDA, and must work under `JAX_PLATFORMS=cuda`."""
        graph = """(float[N, 3, 8, 8] x) => (y, z) {
            a = Conv(x, w)  b = Softmax(a)  i = NonZero(b)  y = Gather(i, first)
            noise = RandomNormalLike(b)  z = Unique(noise)
        }"""
        model = models.parse_model(graph, w=np.ones((64, 3, 7, 7), "f"), first=np.array(0))
        source = f"""
            import os
            os.environ |= {{"JAX_PLATFORMS": "absent", "JAXORT_CACHE_MB": ""}}
            os.environ["JAXORT_CACHE_DIR"] = {self.create_tempdir().full_path!r} + "/cache"
            import numpy as np, jaxort
            session = jaxort.InferenceSession({self.save_model(model)!r}, providers=[{CPU!r}])
            for batch in 1, 3:
                x = jaxort.OrtValue.ortvalue_from_numpy(np.ones((batch, 3, 8, 8), "f"))
                print(session.run_with_ort_values(None, {{"x": x}})[0].numpy().shape)
        """
        self.assertEqual(models.run_python(source).split(), ["(256,)", "(768,)"])

    def save_model(self, model):
        return self.create_tempfile(content=model.SerializeToString(), mode="wb").full_path

    @parameterized.parameters(
        ({}, "false"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, None),
    )
    def test_preallocation_is_off_unless_the_user_configured_memory(self, environment, expected):
        observed_values = []
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.object(
                jax,
                "local_devices",
                lambda: observed_values.append(os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE")),
            ),
        ):
            backends.initialize_backends.__wrapped__()
            self.assertEqual(dict(os.environ), environment)
        self.assertEqual(observed_values, [expected])


class CudaOptionsTest(gpu.GpuTestCase):
    def test_gpu_mem_limit_bounds_weights_and_buffers(self):
        model = models.parse_model(
            "(float[N, 256] x) => (y) { y = MatMul(x, w) }", w=np.eye(256, dtype=np.float32)
        )
        with self.assertRaisesRegex(jaxort.errors.Fail, "weights need 262,144 .* is 100,000"):
            gpu.create_session(model, gpu_mem_limit=100_000)
        session = gpu.create_session(model, gpu_mem_limit=50 * 2**20)
        with self.assertRaisesRegex(jaxort.errors.Fail, "these input shapes need .* gpu_mem_limit"):
            session.run(None, {"x": np.ones((2**16, 256), np.float32)})
        self.assertEqual(session.run(None, {"x": np.ones((2, 256), np.float32)})[0].sum(), 512)

    def test_run_synchronizes_user_compute_stream(self):
        session = gpu.create_session(MODEL, user_compute_stream=1234)
        with mock.patch.object(driver.Context, "synchronize") as synchronize:
            session.run(None, FEEDS)
        synchronize.assert_called_once_with(1234)
