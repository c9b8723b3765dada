import gc
import os
import pathlib
import weakref
from unittest import mock

import jax
import numpy as np
import threadpoolctl
from absl.testing import absltest, parameterized

import jaxort
from jaxort import ffi, host_resources, jax_internals
from jaxort.interpreter import InterpretedProgram
from jaxort.ort import building
from tests import models

_GRAPH = "(float[n, 128] x) => (float[n, 128] y) { h = MatMul(x, w) y = Softmax(h) }"


def _create_session(thread_count=0, **options):
    session_options = jaxort.SessionOptions()
    session_options.intra_op_num_threads = thread_count
    model = models.parse_model(_GRAPH, w=np.eye(128, dtype=np.float32))
    cache = jaxort.CacheConfig(max_bytes=0)
    return jaxort.InferenceSession(
        model.SerializeToString(), session_options, ["CPUExecutionProvider"], cache=cache, **options
    )


def _get_blas_thread_counts():
    return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}


class ThreadsTest(parameterized.TestCase):
    def test_thread_count_sizes_xla_pool(self):
        pool_sizes, environment = [], dict(os.environ)
        handler = ffi.create_handler(lambda frame: pool_sizes.append(frame.count_threads()))
        jax.ffi.register_ffi_target("count_threads", jax.ffi.pycapsule(handler), platform="cpu")
        call = jax.ffi.ffi_call("count_threads", jax.ShapeDtypeStruct((), np.int32))
        for thread_count in (1, 3, 100):
            with mock.patch.object(host_resources, "get_host_cpu_count", return_value=5):
                device = _create_session(thread_count)._loaded.executor.devices.local_device
            with jax_internals.use_default_config(), jax.default_device(device):
                jax.jit(call)().block_until_ready()
        self.assertEqual(pool_sizes, [1, 3, 5])
        self.assertEqual(os.environ.get("PJRT_NPROC"), environment.get("PJRT_NPROC"))

    def test_thread_count_limits_blas_only_during_run(self):
        original_counts, run, counts = _get_blas_thread_counts(), InterpretedProgram.run, []

        def record_counts(*arguments):
            counts.append(_get_blas_thread_counts())
            return run(*arguments)

        with mock.patch.object(InterpretedProgram, "run", record_counts):
            _create_session(1, compilation="background").run(None, {"x": np.ones((2, 128), "f")})
        self.assertEqual(counts, [{1}])
        self.assertEqual(_get_blas_thread_counts(), original_counts)

    @parameterized.parameters(
        ("0::/", {}, []),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "150000 100000"}, [4, 2]),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, [1]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    )
    def test_reads_cgroup_cpu_quotas(self, membership, files, expected):
        root = self.create_tempdir()
        root.create_file("proc/self/cgroup", membership)
        for name, content in files.items():
            root.create_file(f"sys/fs/cgroup/{name}", content)
        self.assertEqual(host_resources._read_cpu_quotas(pathlib.Path(root)), expected)


class MemoryTest(parameterized.TestCase):
    @parameterized.parameters("background", "blocking")
    def test_model_and_weights_are_freed_without_collection(self, compilation):
        read_model, graphs, buffers = building.read_model, [], []

        def record_graph(*arguments):
            model = read_model(*arguments)
            model.graph.meta["marker"] = marker = np.zeros(1)
            graphs.append(weakref.ref(marker))
            return model

        gc.disable()
        self.addCleanup(gc.enable)
        device_put = jax.device_put

        def record_buffer(x, device):
            buffers.append(weakref.ref(x.base))
            return device_put(x, device)

        with (
            mock.patch.object(building, "read_model", record_graph),
            mock.patch.object(jax, "device_put", record_buffer),
        ):
            session = _create_session(compilation=compilation)
        self.assertEqual([graph() for graph in graphs], [None])
        for row_count in (2, 5):
            session.run(None, {"x": np.ones((row_count, 128), np.float32)})
        self.assertIsNotNone(buffers[0]())
        del session
        self.assertEqual([buffer() for buffer in buffers], [None])


if __name__ == "__main__":
    absltest.main()
