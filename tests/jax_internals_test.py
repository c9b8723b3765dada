"""Each private name of JAX that `jax_internals` uses still exists, and still has its effect."""

import ast
import importlib.util
import inspect
import pkgutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.experimental import checkify
from jax.extend.core import Primitive

from jaxort import jax_internals
from jaxort.shapes.sizes import ShapeEnv
from tests import models

# Maps each name in `jax._src` to the members of it that `jax_internals` uses.
PRIVATE_NAMES = {
    "checkify.checkify_jaxpr": [],
    "checkify.error_checks": ["__setitem__"],
    "compiler.backend_compile_and_load": [],
    "config._check_vma": ["__call__"],
    "core.pytype_aval_mappings": ["__setitem__"],
    "dispatch.prim_requires_devices_during_lowering": ["add"],
    "dtypes.python_scalar_types_to_dtypes": ["__setitem__"],
    "dtypes.register_weak_scalar_type": [],
    "interpreters.mlir._thread_local_context": ["set_local"],
    "interpreters.mlir.global_thread_pool": [],
    "interpreters.partial_eval._cached_abstract_eval": ["cache_clear"],
    "interpreters.partial_eval.trace_to_jaxpr": ["cache_keys", "evict_weakref"],
    "lib._jax.DeviceTopology": ["deserialize"],
    "lib._jax.collect_garbage": [],
    "lib._jax.get_topology_for_devices": [],
    "lib._jax.dlpack_managed_tensor_to_buffer": [],
    "lib._profiler.ProfilerSession": ["stop_and_get_profile_data"],
    "lib.cuda_versions": [],
    "lib.xla_client.make_c_api_client": [],
    "lib.xla_client.make_cpu_client": [],
    "lib.xla_client.CompileOptions": ["ParseFromString"],
    "lib.xla_client.DeviceList": [],
    "pjit._infer_params_cached": ["cache_clear"],
    "pjit._process_in_axis_resources": ["cache_clear"],
    "xla_bridge._backends": ["values"],
}


def resolve_private_name(name):
    return pkgutil.resolve_name(f"jax._src.{name}")


def find_private_names():
    """Returns the dotted names under `jax._src` that the source of `jax_internals` refers to."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(jax_internals))))
    imports = {
        alias.asname or alias.name: f"{node.module}.{alias.name}".removeprefix("jax._src.")
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jax._src")
        for alias in node.names
    }
    prefixes = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    references = [
        ast.unparse(node).partition(".")
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute) and node not in prefixes
    ]
    return {imports[root] + dot + rest for root, dot, rest in references if root in imports}


class TrimTraceCachesTest(parameterized.TestCase):
    def test_evicts_library_traces_and_keeps_those_of_the_caller(self):
        traced_shapes = []

        @jax.jit
        def double(x):
            traced_shapes.append(x.shape)
            return jax.numpy.add(x, x)

        x = jax.numpy.ones(3)
        double(x)
        first_jaxpr = jax.numpy.sin.trace(x).jaxpr
        self.assertIs(jax.numpy.sin.trace(x).jaxpr, first_jaxpr)
        with mock.patch.object(jax_internals, "_MAX_LIBRARY_TRACES", 0):
            jax_internals.trim_trace_caches()
        self.assertIsNot(jax.numpy.sin.trace(x).jaxpr, first_jaxpr)
        double.trace(x)
        with models.record_compilations() as compilations:
            double(x)
        self.assertEmpty(compilations)
        self.assertEqual(traced_shapes, [(3,)])


class PrivateNamesTest(parameterized.TestCase):
    @parameterized.named_parameters((name, name) for name in PRIVATE_NAMES)
    def test_exists(self, name):
        value = resolve_private_name(name)
        for member in PRIVATE_NAMES[name]:
            self.assertTrue(hasattr(value, member), f"jax._src.{name} has no {member}")

    def test_every_private_name_is_listed(self):
        names = find_private_names()
        listed = {
            next((each for each in PRIVATE_NAMES if name.startswith(f"{each}.")), name)
            for name in names
        }
        self.assertCountEqual(listed, PRIVATE_NAMES)

    def test_pytype_aval_mappings_makes_size_an_operand(self):
        self.assertEqual(self.trace_with_size(lambda x, n: jnp.minimum(x, n)).dtype, np.float16)

    def test_register_weak_scalar_type_makes_size_weakly_typed(self):
        self.assertTrue(self.trace_with_size(lambda x, n: jnp.asarray(n)).weak_type)

    def test_python_scalar_types_to_dtypes_gives_size_a_dtype(self):
        self.assertEqual(
            self.trace_with_size(lambda x, n: jnp.full(2, n)).dtype, jnp.result_type(int)
        )

    def test_einsum_needs_no_handler_for_sizes(self):
        result = self.trace_with_size(lambda x, n: jnp.einsum("i,j,j->i", x, x, x))
        self.assertEqual(repr(result.shape), "(n,)")

    def trace_with_size(self, function):
        """Returns the type of `function(x, n)`, for a float16 vector of the symbolic size `n`."""
        with ShapeEnv() as shape_env:
            n = shape_env.create_symbol("n", 0, 6, (5, 8))
            x = jax.ShapeDtypeStruct((n,), np.float16)
            return jax.make_jaxpr(lambda x: function(x, n))(x).out_avals[0]

    def test_error_checks_and_checkify_jaxpr_run_registered_check(self):
        primitive = Primitive("check_positive")
        primitive.multiple_results = True
        primitive.def_abstract_eval(lambda x: [])
        jax_internals.register_check(primitive, lambda x: checkify.check(x > 0, "not positive"))
        function = checkify.checkify(lambda x: primitive.bind(jnp.asarray(x)))
        self.assertIsNone(function(1)[0].get())
        self.assertIn("not positive", function(-1)[0].get())

    def test_unloaded_executable_and_backend_compile_and_load_recompile_module(self):
        x = np.arange(3, dtype=np.float32)
        compiled = jax.jit(lambda x: x + 1).lower(x).compile()
        bytecode = jax_internals.get_bytecode(jax.jit(lambda x: x * 2).lower(x))
        recompiled = jax_internals.recompile_module(compiled, bytecode, {})
        self.assertEqual(recompiled(x).tolist(), [0, 2, 4])

    def test_check_vma_disables_varying_axis_types(self):
        setting = resolve_private_name("config._check_vma")
        with setting(True), jax_internals.disable_manual_axis_checks():
            self.assertFalse(setting.value)

    def test_prim_requires_devices_during_lowering_is_read_by_jax(self):
        primitive = Primitive("needs_devices")
        primitive.def_abstract_eval(lambda x: x)
        jaxpr = jax.make_jaxpr(primitive.bind)(1.0)
        requires_devices = resolve_private_name("dispatch.jaxpr_has_prim_requiring_devices")
        jax_internals.require_devices_for_lowering(primitive)
        self.assertTrue(requires_devices(jaxpr))

    def test_make_cpu_client_creates_separate_client(self):
        device = jax_internals.get_synchronous_cpu_device()
        self.assertIsNot(device.client, jax.devices("cpu")[0].client)
        self.assertEqual((jax.device_put(np.int32(1), device) + 1).devices(), {device})

    def test_make_c_api_client_takes_plugin_name_and_options(self):
        function = resolve_private_name("lib.xla_client.make_c_api_client")
        self.assertEqual(
            list(inspect.signature(function).parameters)[:2], ["plugin_name", "options"]
        )

    @absltest.skipUnless(
        importlib.util.find_spec("jax_cuda13_plugin"), "It needs the extra `cuda`."
    )
    def test_cuda_versions_has_cudnn_and_cublas(self):
        versions = resolve_private_name("lib.cuda_versions")
        self.assertContainsSubset(["cudnn_get_version", "cublas_get_version"], dir(versions))

    def test_dlpack_managed_tensor_to_buffer_does_not_copy(self):
        device = jax.devices("cpu")[0]
        x = jax.device_put(np.arange(64, dtype=np.float32), device)
        imported = jax_internals.import_capsule(x.__dlpack__(), device)
        self.assertEqual(imported.unsafe_buffer_pointer(), x.unsafe_buffer_pointer())

    def test_profiler_session_records_instructions(self):
        x = jnp.ones((64, 64))
        stop_profiler = jax_internals.start_profiler()
        try:
            jax.block_until_ready(x @ x)
        finally:
            events = stop_profiler()
        self.assertNotEmpty(events)


class DefaultConfigTest(absltest.TestCase):
    def test_resets_and_restores_settings(self):
        with jax.disable_jit():
            with jax_internals.use_default_config():
                self.assertFalse(jax.config.jax_disable_jit)
                self.assertTrue(jax.config.jax_enable_x64)
            self.assertTrue(jax.config.jax_disable_jit)
        with jax.numpy_rank_promotion("raise"), jax_internals.use_default_config():
            self.assertEqual(jax.config.jax_numpy_rank_promotion, "allow")

    def test_leaves_enclosing_trace(self):
        def compute_constant():
            with jax_internals.use_default_config():
                return float(jnp.ones(2).sum())

        self.assertEqual(jax.jit(compute_constant)(), 2)
