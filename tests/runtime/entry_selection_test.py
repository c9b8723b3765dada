import os
import pathlib
import platform
import re
import shutil
from unittest import mock

import jax
from absl.testing import absltest, parameterized

import jaxort
from jaxort import pallas_cpu, tooling
from jaxort.pallas_cpu.codegen import targets
from jaxort.runtime import disk_cache, entry_selection
from tests import models
from tests.runtime.disk_cache_test import count_compilations
from tests.runtime.program_cache_test import LINEAR, run_and_check


@absltest.skipUnless(pallas_cpu.get_host_target(), "The kernels do not support this CPU.")
class EntrySelectionTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.directory = pathlib.Path(self.create_tempdir(), "cache")
        self.cache = jaxort.CacheConfig(directory=self.directory, max_bytes=2**24)
        self.warn = self.enter_context(mock.patch.object(disk_cache.logger, "warning"))
        self.enter_context(mock.patch.dict(os.environ, JAXORT_CPU_THREADS="4"))
        disk_cache.warn_once.cache_clear()

    def export_program(self, thread_count=None):
        with tooling.export_cache(self.directory, thread_count=thread_count) as cache:
            self.assertEqual(count_compilations(3, cache=cache), 1)

    def assert_warns_once(self, pattern):
        (call,) = self.warn.call_args_list
        self.assertRegex(call.args[1], pattern)

    def test_export_works_read_only_under_another_path(self):
        self.export_program(thread_count=16)
        paths = [self.directory, *self.directory.iterdir()]
        self.assertEqual([path.stat().st_mode & 0o777 for path in paths], [0o755, 0o644])
        copy = shutil.copytree(self.directory, self.directory.with_name("copy"))
        shutil.rmtree(self.directory)
        copy.chmod(0o555)
        self.addCleanup(copy.chmod, 0o755)
        cache = jaxort.CacheConfig(directory=copy, max_bytes=1)
        self.assertEqual(count_compilations(3, cache=cache), 0)
        self.warn.assert_not_called()

    @absltest.skipUnless(platform.machine() == "x86_64", "The features are x86's.")
    def test_xla_code_is_restricted_to_target(self):
        with tooling.export_cache(self.directory, "avx2") as cache:
            session = models.create_session(LINEAR, cache=cache, kernels="xla")
            run_and_check(session, 1, 3)
        ((program,),) = session._loaded.executor.program_caches.values()
        (features,) = set(re.findall(rb"(?:\+[a-z0-9.]+,){5,}\+[a-z]+3", program.image))
        self.assertCountEqual(
            features.decode().replace("+", "").split(","), targets.AVX2.portable_features
        )

    def test_missing_cpu_feature_prevents_loading(self):
        self.export_program()
        feature = pallas_cpu.get_host_target().portable_features[-1]
        features = pallas_cpu.detect_host_features() - {feature}
        with mock.patch.object(pallas_cpu, "detect_host_features", return_value=features):
            self.assertEqual(count_compilations(3, cache=self.cache), 1)
        self.assert_warns_once(f"this CPU lacks {feature}")

    def test_export_needs_only_features_of_target(self):
        self.export_program()
        features = frozenset(pallas_cpu.get_host_target().portable_features)
        with mock.patch.object(pallas_cpu, "detect_host_features", return_value=features):
            self.assertEqual(count_compilations(3, cache=self.cache), 0)

    def test_other_version_warns_once(self):
        self.export_program()
        version = jax.__version__
        with mock.patch.object(jax, "__version__", "9.9"):
            self.assertEqual(count_compilations(3, 40, cache=self.cache), 2)
        self.assert_warns_once(f"jax is {version} there and 9.9 here")

    def test_other_option_warns(self):
        self.export_program()
        self.assertEqual(count_compilations(3, cache=self.cache, kernels="xla"), 1)
        self.assert_warns_once("kernels is auto there and xla here")

    def test_other_target_warns(self):
        self.export_program()
        with mock.patch.object(pallas_cpu, "get_host_target", return_value=None):
            self.assertEqual(count_compilations(3, cache=self.cache), 1)
        self.assert_warns_once("the CPU target is .* there and none here")

    def test_closest_sufficient_thread_count_is_preferred(self):
        for thread_count in 3, 16, 6:
            self.export_program(thread_count=thread_count)
        with self.assertLogs(entry_selection.logger, "INFO") as logs:
            self.assertEqual(count_compilations(3, cache=self.cache), 0)
        self.assertRegex(logs.output[0], "thread count of 6, and so uses 4 of the 4")

    def test_export_for_far_fewer_threads_is_used_with_warning(self):
        self.export_program(thread_count=2)
        self.assertEqual(count_compilations(3, cache=self.cache), 0)
        self.assert_warns_once("jaxort compile --threads 4")

    def test_ordinary_entry_serves_fewer_cores_but_not_more(self):
        counts = []
        for thread_count in 4, 1, 8:
            os.environ["JAXORT_CPU_THREADS"] = str(thread_count)
            counts.append(count_compilations(3, cache=self.cache))
        self.assertEqual(counts, [1, 0, 1])

    def test_thread_limit_of_session_rejects_program_for_more(self):
        self.export_program()
        options = jaxort.SessionOptions(intra_op_num_threads=1)
        run_and_check(jaxort.InferenceSession(LINEAR, options, cache=self.cache), 1, 3)
        self.assert_warns_once("the thread count is 4 there and 1 here")

    @parameterized.parameters((0, True, True), (0, False, False), (7, True, False))
    def test_directory_of_other_owner(self, owner, is_named, is_trusted):
        self.directory.mkdir(0o755)
        status = os.stat_result((0o40755, 0, 0, 0, owner, 0, 0, 0, 0, 0))
        config = jaxort.CacheConfig(directory=self.directory if is_named else None, max_bytes=1)
        with (
            mock.patch("platformdirs.user_cache_dir", return_value=self.directory),
            mock.patch.object(os, "geteuid", return_value=1000),
            mock.patch.object(pathlib.Path, "stat", return_value=status),
        ):
            cache = disk_cache.open_cache(config, tuple)
        self.assertEqual(cache.directory is not None, is_trusted)
        self.assertEqual(self.warn.called, is_named and not is_trusted)

    def test_world_writable_entry_is_not_loaded(self):
        self.export_program()
        (entry,) = self.directory.iterdir()
        entry.chmod(0o666)
        self.assertEqual(count_compilations(3, cache=self.cache), 1)

    def test_changed_provenance_invalidates_entry(self):
        self.export_program()
        (entry,) = self.directory.iterdir()
        entry.write_bytes(entry.read_bytes().replace(b'count": 4', b'count": 5', 1))
        self.assertEqual(count_compilations(3, cache=self.cache), 1)
