import hashlib
import os
import pathlib
import shutil
import threading
from unittest import mock

import jax
import numpy as np
import onnx
from absl.testing import parameterized

import jaxort
from jaxort import pallas_cpu, pipeline, tooling
from jaxort.ops import registry
from jaxort.runtime import file_digests, weights
from tests import models

W = np.random.default_rng(0).standard_normal((512, 640), np.float32)
X = np.random.default_rng(1).standard_normal((2, 512), np.float32)
LINEAR = "(float[n, 512] x) => (float[n, 640] y) { y = MatMul (x, w) }"
CPU = ["CPUExecutionProvider"]


def wait_for_writers():
    for thread in threading.enumerate():
        if thread.name == "jaxort-model-cache":
            thread.join()


def overwrite_in_place(path, offset, content):
    """Keeps the inode, the size and the mtime of `path`."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def negate_first_row(path):
    overwrite_in_place(path, path.read_bytes().index(W[0].tobytes()), (-W[0]).tobytes())
    return np.concatenate([-W[:1], W[1:]])


class ModelCacheTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.home = pathlib.Path(self.create_tempdir())
        self.directory, self.path = self.home / "cache", self.home / "model.onnx"
        self.lower_model = self.enter_context(
            mock.patch.object(pipeline, "lower_model", wraps=pipeline.lower_model)
        )
        self.save_model()

    def save_model(self, graph=LINEAR, *, external=False, **initializers):
        model = models.parse_model(graph, **{"w": W} | initializers)
        onnx.helper.set_model_props(model, {"author": "someone"})
        onnx.save(model, self.path, save_as_external_data=external, location="data")

    def create_session(self, *, expect_hit, source=None, max_bytes=2**30, **options):
        self.lower_model.reset_mock()
        cache = jaxort.CacheConfig(directory=self.directory, max_bytes=max_bytes)
        session = jaxort.InferenceSession(
            source or self.path, providers=CPU, cache=cache, **options
        )
        wait_for_writers()
        self.assertEqual(not self.lower_model.called, expect_hit)
        return session

    def check_result(self, session, w=W):
        np.testing.assert_allclose(session.run(None, {"x": X})[0], X @ w, atol=1e-3)

    def list_weight_files(self):
        return list(self.directory.glob("*.jaxort-weights"))

    def set_racy_interval(self, seconds):
        self.enter_context(mock.patch.object(file_digests, "_RACY_NANOSECONDS", seconds * 10**9))

    @parameterized.parameters(0o644, 0o600)
    def test_exported_weights_are_as_private_as_the_model(self, mode):
        self.path.chmod(mode)
        with tooling.export_cache(self.directory) as cache:
            jaxort.InferenceSession(self.path, providers=CPU, cache=cache)
        self.assertEqual([x.stat().st_mode & 0o777 for x in self.list_weight_files()], [mode])
        self.check_result(self.create_session(expect_hit=True))

    def test_cached_session_has_same_interface_and_compiles_nothing(self):
        first = self.create_session(expect_hit=False)
        self.check_result(first)
        second = self.create_session(expect_hit=True)
        with models.record_compilations() as events:
            self.check_result(second)
        self.assertEmpty(events)
        for method in "get_inputs", "get_outputs", "get_modelmeta", "placement":
            self.assertEqual(getattr(second, method)(), getattr(first, method)())

    def test_cached_session_is_interpreted(self):
        self.create_session(expect_hit=False)
        self.check_result(self.create_session(expect_hit=True, compilation="background"))

    def test_process_writes_entry_before_exit(self):
        models.run_python(f"""
            import jaxort
            cache = jaxort.CacheConfig(directory={str(self.directory)!r}, max_bytes=2**30)
            jaxort.InferenceSession({str(self.path)!r}, providers={CPU}, cache=cache)
        """)
        self.check_result(self.create_session(expect_hit=True))

    def test_weights_are_mapped_and_survive_eviction(self):
        self.create_session(expect_hit=False)
        session = self.create_session(expect_hit=True)
        (path,) = self.list_weight_files()
        self.assertEqual(path.stat().st_mode & 0o077, 0)
        if (maps := pathlib.Path("/proc/self/maps")).exists():
            (line,) = [line for line in maps.read_text().splitlines() if str(path) in line]
            mapped = range(*(int(address, 16) for address in line.split()[0].split("-")))
            (weight,) = jax.tree.leaves(session._loaded.executor.weights)
            self.assertTrue(weight.unsafe_buffer_pointer() in mapped)
        shutil.rmtree(self.directory)
        self.check_result(session)

    def test_weights_of_any_dtype_and_subgraphs_round_trip(self):
        graph = """(bool c, int64[2] i) => (float[2, 640] y, float[512, 640] v) {
            v = Identity (w)
            y = If (c) <
                then_branch = a () => (float[2, 640] t) {
                    d = DequantizeLinear (q, s)
                    t = Gather (d, i)
                },
                else_branch = b () => (float[2, 640] e) {
                    g = Gather (h, i)
                    e = Cast <to = 1> (g)
                }
            >
        }"""
        q, h = W[:3].astype(jax.numpy.int4), W[:3].astype(jax.numpy.bfloat16)
        self.save_model(graph, q=q, s=np.array(0.5, np.float32), h=h)
        sessions = [self.create_session(expect_hit=each) for each in (False, True)]
        for condition in True, False:
            feeds = {"c": np.array(condition), "i": np.array([2, 0])}
            expected, actual = (session.run(None, feeds) for session in sessions)
            np.testing.assert_equal(actual, expected)
            actual[1][...] = 0  # A result must not alias the read-only map.

    @parameterized.product(external=[False, True], racy_seconds=[0, 1000])
    def test_rewrite_with_restored_mtime_is_noticed(self, external, racy_seconds):
        self.set_racy_interval(racy_seconds)
        self.save_model(external=external)
        self.create_session(expect_hit=False)
        self.create_session(expect_hit=True)
        w = negate_first_row(self.home / "data" if external else self.path)
        self.check_result(self.create_session(expect_hit=False), w)

    def test_rewrite_within_timestamp_granularity_is_noticed(self):
        self.set_racy_interval(1000)
        ctime_ns = self.path.stat().st_ctime_ns
        status = file_digests._FileStatus(1, 1, W.nbytes, ctime_ns, ctime_ns)
        with mock.patch.object(file_digests._FileStatus, "from_file", return_value=status):
            self.create_session(expect_hit=False)
            self.create_session(expect_hit=True)
            negate_first_row(self.path)
            self.create_session(expect_hit=False)

    @parameterized.parameters(0, 1000)
    def test_model_that_changes_during_load_is_not_stored(self, racy_seconds):
        self.set_racy_interval(racy_seconds)
        upload_weights = weights.upload_weights

        def change_model_and_upload(*arguments):
            negate_first_row(self.path)
            return upload_weights(*arguments)

        with mock.patch.object(weights, "upload_weights", change_model_and_upload):
            self.create_session(expect_hit=False)
        self.assertEmpty(self.list_weight_files())

    def test_missing_data_file_raises(self):
        self.save_model(external=True)
        self.create_session(expect_hit=False)
        (self.home / "data").unlink()
        with self.assertRaises(jaxort.errors.NoSuchFile):
            self.create_session(expect_hit=False)

    def test_unchanged_files_are_not_read(self):
        self.set_racy_interval(0)
        for expect_hit in False, True:
            self.create_session(expect_hit=expect_hit)
        with mock.patch.object(hashlib, "file_digest") as file_digest:
            self.create_session(expect_hit=True)
        file_digest.assert_not_called()

    def test_read_only_copy_hits_under_other_path_and_core_count(self):
        self.save_model(external=True)
        self.create_session(expect_hit=False)
        image = shutil.copytree(self.home, pathlib.Path(self.create_tempdir()) / "image")
        self.path, self.directory = image / "model.onnx", image / "cache"
        self.directory.chmod(0o500)
        self.addCleanup(self.directory.chmod, 0o700)
        with mock.patch.object(pallas_cpu, "get_host_thread_count", return_value=7):
            options = jaxort.SessionOptions(intra_op_num_threads=3)
            session = self.create_session(expect_hit=True, sess_options=options)
        self.check_result(session)

    def test_read_only_cache_memoizes_digests_in_the_user_cache(self):
        self.create_session(expect_hit=False)
        self.set_racy_interval(0)
        user_directory = self.create_tempdir().full_path
        self.enter_context(mock.patch("platformdirs.user_cache_dir", return_value=user_directory))
        access = os.access  # Permissions would not restrict root.
        self.enter_context(
            mock.patch(
                "os.access",
                lambda path, mode: (
                    access(path, mode) and not (path == self.directory and mode & os.W_OK)
                ),
            )
        )
        self.create_session(expect_hit=True)
        with mock.patch.object(hashlib, "file_digest") as file_digest:
            self.check_result(self.create_session(expect_hit=True))
        file_digest.assert_not_called()
        w = negate_first_row(self.path)
        self.check_result(self.create_session(expect_hit=False), w)

    @parameterized.product(
        suffix=[".jaxort-weights", ".jaxort-program"],
        damage=[
            lambda path: os.truncate(path, path.stat().st_size // 2),
            lambda path: overwrite_in_place(path, path.stat().st_size // 2, b"damaged!"),
            os.unlink,
        ],
    )
    def test_damaged_entry_is_rebuilt(self, suffix, damage):
        self.set_racy_interval(0)
        for expect_hit in False, True:
            self.create_session(expect_hit=expect_hit)
        damage(self.list_weight_files()[0].with_suffix(suffix))
        self.create_session(expect_hit=False)
        self.check_result(self.create_session(expect_hit=True))

    def test_settings_are_in_key(self):
        fixed_size, unoptimized = jaxort.SessionOptions(), jaxort.SessionOptions()
        fixed_size.add_free_dimension_override_by_name("n", 2)
        unoptimized.graph_optimization_level = jaxort.GraphOptimizationLevel.ORT_DISABLE_ALL
        (node_name,) = self.create_session(expect_hit=False).placement()
        for options in [
            {"kernels": "xla"},
            {"precision": "bfloat16"},
            {"placement": {node_name: "host"}},
            {"sess_options": fixed_size},
            {"sess_options": unoptimized},
        ]:
            for expect_hit in False, True:
                self.create_session(expect_hit=expect_hit, **options)
        with mock.patch.object(pallas_cpu, "get_host_target", return_value=None):
            self.create_session(expect_hit=False)

    def test_initializer_override_bypasses_entry(self):
        self.create_session(expect_hit=False)
        options = jaxort.SessionOptions()
        options.add_initializer("w", jaxort.OrtValue.ortvalue_from_numpy(-W))
        self.check_result(self.create_session(expect_hit=False, sess_options=options), -W)
        self.check_result(self.create_session(expect_hit=True))

    def test_custom_operator_on_weights_is_not_cached(self):
        self.enter_context(mock.patch.dict(registry.OPERATORS))
        self.save_model(LINEAR.replace("y = MatMul (x, w)", "v = custom.F (w) y = MatMul (x, v)"))
        for function in jax.numpy.negative, jax.numpy.abs:
            jaxort.register_op("F", domain="custom")(lambda x, *, f=function: f(x))
            self.check_result(self.create_session(expect_hit=False), function(W))

    def test_uncacheable_models_leave_no_weights(self):
        self.create_session(expect_hit=False, source=self.path.read_bytes())
        self.create_session(expect_hit=False, source=onnx.load(self.path))
        self.create_session(expect_hit=False, max_bytes=W.nbytes // 2)
        self.save_model(LINEAR.replace("] x", "] x, float[512, 640] w"))
        self.create_session(expect_hit=False)
        self.save_model(LINEAR.replace("640", "8"), w=W[:, :8])
        self.create_session(expect_hit=False)
        self.assertEmpty(self.list_weight_files())

    def test_least_recently_used_weights_are_evicted(self):
        for kernels, expect_hit in [
            ("auto", False),
            ("xla", False),
            ("auto", True),
            ("pallas", False),
            ("auto", True),
            ("xla", False),
        ]:
            self.create_session(expect_hit=expect_hit, kernels=kernels, max_bytes=W.nbytes * 5 // 2)
        self.assertLen(self.list_weight_files(), 2)
