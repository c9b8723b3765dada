import os
import pathlib
from unittest import mock

import numpy as np
import onnx
from absl.testing import parameterized

import jaxort
from jaxort import jax_internals, pallas_cpu
from jaxort.runtime import compiler, fingerprints, support_code
from tests import models
from tests.runtime.program_cache_test import LINEAR, W, run_and_check


def count_compilations(*lengths, **options):
    target = pallas_cpu.get_requested_target()
    support_code.compile_support_code(  # It compiles once for each device.
        compiler.get_portable_device(target)
        if target
        else jax_internals.get_synchronous_cpu_device()
    )
    session = models.create_session(LINEAR, **options)
    with models.record_compilations() as events:
        for length in lengths:
            run_and_check(session, 1, length)
    return len(events)


class DiskCacheTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.home = pathlib.Path(self.create_tempdir())
        self.directory = self.home / "jaxort"
        settings = {"JAXORT_CACHE_MB": "", "JAXORT_CACHE_DIR": str(self.directory)}
        self.enter_context(mock.patch.dict(os.environ, settings))

    def test_other_process_reuses_bucket(self):
        self.assertEqual(count_compilations(3, 40), 2)
        source = "from tests.runtime.disk_cache_test import *; os.environ['JAXORT_CACHE_MB'] = ''"
        self.assertEqual(
            models.run_python(f"{source}; print(count_compilations(57, 3))").strip(), "0"
        )

    def test_dynamic_axes_persist_across_sessions(self):
        self.assertEqual([count_compilations(n) for n in (3, 40, 41, 100, 101)], [1, 1, 0, 1, 0])

    def test_default_directory_is_private_user_cache(self):
        os.environ.update(JAXORT_CACHE_DIR="", XDG_CACHE_HOME=str(self.home))
        count_compilations(3)
        (entry,) = self.directory.iterdir()
        self.assertEqual([path.stat().st_mode & 0o077 for path in (self.directory, entry)], [0, 0])

    def test_weights_are_encrypted(self):
        count_compilations(3)
        (entry,) = self.directory.iterdir()
        content = entry.read_bytes()
        self.assertLess(sum(value.tobytes() in content for value in W.flat), 2)

    def test_tilde_is_expanded(self):
        os.environ.update(HOME=str(self.home), JAXORT_CACHE_DIR="~/jaxort")
        count_compilations(3)
        self.assertLen(list(self.directory.iterdir()), 1)

    def test_key_covers_bytecode_where_there_are_no_sources(self):
        for name in "ops/shapes.pyc", "ops/__pycache__/shapes.pyc":
            (self.home / name).parent.mkdir(exist_ok=True)
            (self.home / name).write_text(name)
        self.assertEqual(list(fingerprints._read_code(self.home)), [b"ops/shapes.pyc"])

    def test_world_writable_directory_is_ignored(self):
        count_compilations(3)
        self.directory.chmod(0o777)
        self.assertEqual(count_compilations(3), 1)

    def test_key_covers_options_and_installation(self):
        self.assertEqual([count_compilations(3), count_compilations(3, kernels="xla")], [1, 1])
        with mock.patch.object(fingerprints, "_hash_installation", return_value=b"another release"):
            self.assertEqual(count_compilations(3), 1)

    @parameterized.parameters(23, 2000)
    def test_changed_weights_change_results(self, columns):
        x = np.ones((1, 3, 7), np.float32)
        for value in (1, 2):
            model = onnx.ModelProto.FromString(LINEAR.SerializeToString())
            w = np.full((len(W), columns), value, np.float32)
            model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(w, "w"))
            models.assert_close(models.create_session(model).run(None, {"x": x})[0], x @ w)

    @parameterized.named_parameters(
        ("empty", lambda content: b""),
        ("truncated", lambda content: content[:-100]),
        ("bad_header", lambda content: content[:50] + b"?" + content[51:]),
        ("bad_program", lambda content: content[:-999] + b"?" * 9 + content[-990:]),
    )
    def test_corrupt_entry_is_recompiled_once(self, corrupt):
        count_compilations(3)
        (entry,) = self.directory.iterdir()
        entry.write_bytes(corrupt(entry.read_bytes()))
        self.assertEqual([count_compilations(3), count_compilations(3)], [1, 0])

    def test_uncreatable_directory_disables_cache(self):
        self.directory.write_text("not a directory")
        self.assertEqual([count_compilations(3), count_compilations(3)], [1, 1])

    def test_eviction_removes_only_oldest_entries(self):
        os.environ["JAXORT_CACHE_MB"] = "1"
        self.directory.mkdir(0o700)
        old, other = self.directory / "old.jaxort-program", self.directory / "notes.txt"
        for path in (old, other):
            path.write_bytes(bytes(2**20))
            os.utime(path, (0, 0))
        self.assertEqual([count_compilations(3), count_compilations(3)], [1, 0])
        self.assertEqual([old.exists(), other.exists()], [False, True])

    def test_zero_size_disables_cache(self):
        os.environ["JAXORT_CACHE_MB"] = "0"
        self.assertEqual([count_compilations(3), count_compilations(3)], [1, 1])
        self.assertFalse(self.directory.exists())

    @parameterized.parameters("session", "load")
    def test_cache_config_overrides_environment(self, interface):
        def has_cache_miss(cache):
            x = np.ones((1, 3, 7), np.float32)
            with models.record_compilations() as events:
                if interface == "session":
                    (y,) = models.create_session(LINEAR, cache=cache).run(None, {"x": x})
                else:
                    y = jaxort.load(LINEAR, precision="float32", cache=cache)(x)
            models.assert_close(y, x @ W)
            return bool(events)

        os.environ["JAXORT_CACHE_MB"] = "0"
        directory = self.home / "configured"
        enabled = jaxort.CacheConfig(directory=directory, max_bytes=2**24)
        self.assertEqual([has_cache_miss(enabled) for _ in range(2)], [True, False])
        self.assertLen(list(directory.iterdir()), 1)

        os.environ["JAXORT_CACHE_MB"] = ""
        disabled = jaxort.CacheConfig(directory=directory, max_bytes=0)
        self.assertTrue(has_cache_miss(disabled))
        self.assertFalse(self.directory.exists())

    @parameterized.parameters(-1, 1.5, "10", None)
    def test_cache_config_rejects_invalid_max_bytes(self, max_bytes):
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "max_bytes must be"):
            jaxort.CacheConfig(max_bytes=max_bytes)

    def test_cache_option_must_be_cache_config(self):
        for create in jaxort.InferenceSession, jaxort.load:
            with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "must be a CacheConfig"):
                create(LINEAR, cache=str(self.directory))

    def test_invalid_size_variable_raises(self):
        os.environ["JAXORT_CACHE_MB"] = "lots"
        with self.assertRaisesRegex(jaxort.errors.InvalidArgument, "JAXORT_CACHE_MB"):
            count_compilations(3)
