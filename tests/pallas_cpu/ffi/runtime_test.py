import concurrent.futures
import mmap
import sys
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import pallas as pl

import jaxort
from jaxort import pallas_cpu
from jaxort.pallas_cpu.codegen import targets
from jaxort.pallas_cpu.ffi import runtime
from tests import models


def make_doubling_function(step_count, threads=None):
    """The kernel goes through scratch, to detect two threads that share a worker slot."""

    def run_kernel(x_ref, out_ref, scratch_ref):
        scratch_ref[...] = x_ref[...]
        out_ref[...] = jax.lax.fori_loop(
            0, 50, lambda _, y: x_ref[...] + scratch_ref[...], x_ref[...]
        )

    spec = pl.BlockSpec((16,), lambda i: (i,))
    options = {"in_specs": [spec], "out_specs": spec, "scratch_shapes": [pl.ANY((16,), np.float32)]}
    shape = jax.ShapeDtypeStruct((16 * step_count,), np.float32)
    return jax.jit(
        pallas_cpu.pallas_call(run_kernel, shape, grid=(step_count,), threads=threads, **options)
    )


def put_between_guard_pages(x):
    inner = models.allocate_between_guard_pages(x)
    array = jax.device_put(inner)
    assert array.unsafe_buffer_pointer() == inner.ctypes.data
    return array


class RuntimeTest(parameterized.TestCase):
    @parameterized.parameters((1, None), (3, 1), (7, 2), (5, 64), (1000, 64))
    def test_every_step_runs(self, steps, threads):
        x = np.arange(16 * steps, dtype=np.float32)
        np.testing.assert_array_equal(make_doubling_function(steps, threads)(x), 2 * x)

    def test_more_callers_than_jobs(self):
        function = make_doubling_function(200, threads=4)

        def call_repeatedly(seed):
            x = models.sample_array(np.random.default_rng(seed), 3200)
            return all(np.array_equal(function(x), 2 * x) for _ in range(100))

        with concurrent.futures.ThreadPoolExecutor(12) as pool:
            self.assertEqual(list(pool.map(call_repeatedly, range(12), timeout=120)), [True] * 12)

    @absltest.skipUnless(sys.platform == "linux", "sets the process's affinity")
    def test_single_core_process_exits_cleanly(self):
        stdout = models.run_python("""
            import os
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            import numpy as np
            from tests.pallas_cpu.ffi.runtime_test import make_doubling_function
            function = make_doubling_function(64, threads=8)
            print(sum(int(function(np.ones(1024, np.float32)).sum()) for _ in range(300)))
        """)
        self.assertEqual(int(stdout), 300 * 2048)

    @absltest.skipUnless(sys.platform == "linux", "relies on Linux's placement of mappings")
    def test_code_loads_into_fragmented_address_space(self):
        stdout = models.run_python("""
            import ctypes, mmap
            import numpy as np
            from jaxort.pallas_cpu.codegen import compiler, targets
            from jaxort.pallas_cpu.ffi import runtime

            def reserve(size):
                memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
                return np.frombuffer(memory, np.uint8).ctypes.data, memory

            source = "define float @f(float %x) nounwind { %y = fmul float %x, 2.5 ret float %y }"
            image = compiler.compile_to_object(source, targets.detect_host_targets()[0])
            runtime._get_linker()
            # The only free page above the 5 GB of `barrier` is `hole`.
            hole, barrier, fillers = reserve(mmap.PAGESIZE), reserve(5 * 2**30), []
            for size in (256 * mmap.PAGESIZE, mmap.PAGESIZE):
                while (filler := reserve(size))[0] > barrier[0]:
                    fillers.append(filler)
            hole[1].close()
            library = runtime._load_object(image, "f")
            print(ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)(library["f"])(2))
        """)
        self.assertEqual(float(stdout), 5)

    @parameterized.parameters(np.float32, np.uint8)
    def test_kernels_do_not_access_guard_pages(self, dtype):
        rng = np.random.default_rng(0)
        x = models.sample_array(rng, (mmap.PAGESIZE // 64, 1, 64, 5), dtype)
        w = models.sample_array(rng, (19, 1, 3, 3), np.float32 if dtype == np.float32 else np.int8)
        matmul_op_type = "MatMul" if dtype == np.float32 else "MatMulInteger"
        for op_type, inputs, attributes in [
            ("Conv" if dtype == np.float32 else "ConvInteger", [x, w], {"pads": [1] * 4}),
            (matmul_op_type, [x, w.ravel()[:95].reshape(5, 19)], {}),
            ("MaxPool", [x], {"kernel_shape": [3, 3], "pads": [1] * 4}),
            ("Max", [x, x[0, 0, 0]], {}),
        ]:
            model, _ = models.make_node_model(op_type, inputs, fed=[0], **attributes)
            result = jaxort.load(model, kernels="pallas")(put_between_guard_pages(x))
            models.assert_close(result, jaxort.load(model, kernels="xla")(x))

    def test_unknown_kernel_key_raises(self):
        x = np.ones(16, np.float32)
        make_doubling_function(1)(x)
        call = jax.ffi.ffi_call(runtime.FFI_TARGET, [jax.ShapeDtypeStruct((16,), np.float32)] * 2)
        with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "not loaded in this process"):
            jax.block_until_ready(call(x, kernel=np.int64(1)))

    @parameterized.parameters(
        (runtime, "_read_ffi_version", (1, 0)), (targets, "detect_host_targets", ())
    )
    def test_unsupported_host_falls_back_to_reference(self, module, name, return_value):
        rng = np.random.default_rng(0)
        inputs = [models.sample_array(rng, (1, 8, 5, 5)), models.sample_array(rng, (4, 8, 3, 3))]
        model, feeds = models.make_node_model("Conv", inputs, fed=[0])
        self.assertEqual(
            models.count_kernel_calls(models.get_compiled_text(models.assert_agrees(model, feeds))),
            1,
        )
        runtime.get_host_target.cache_clear()
        self.addCleanup(runtime.get_host_target.cache_clear)
        with mock.patch.object(module, name, return_value=return_value):
            session = models.assert_agrees(model, feeds)
        self.assertEqual(models.count_kernel_calls(models.get_compiled_text(session)), 0)


class AvailabilityTest(absltest.TestCase):
    def test_unknown_ffi_version_is_reported(self):
        with (
            mock.patch.object(runtime, "_read_ffi_version", return_value=(0, 99)),
            self.assertLogs("jaxort", "WARNING") as logs,
        ):
            self.assertIsNone(runtime.get_host_target.__wrapped__())
        self.assertIn("FFI version is (0, 99)", logs.output[0])
