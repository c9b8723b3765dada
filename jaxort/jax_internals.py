"""Every use of JAX beyond its public API."""

import contextlib
import ctypes
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax._src import compiler, config, core, dispatch, dtypes, lib, pjit, xla_bridge
from jax._src.checkify import checkify_jaxpr, error_checks
from jax._src.interpreters import mlir as internal_mlir
from jax._src.interpreters import partial_eval
from jax.experimental import checkify
from jax.extend import backend, source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, find_top_trace, jaxprs_in_params
from jax.interpreters import mlir, xla

from jaxort import environ, forking, host_resources

_CLIENT_LOCK = forking.create_lock()
_CPU_DEVICES: dict[tuple[str, int], jax.Device] = {}
_MAX_LIBRARY_TRACES = 128


class Block(NamedTuple):
    array: jax.ShapeDtypeStruct
    shape: tuple[int | None, ...]
    index_map: Jaxpr


class PallasCall(NamedTuple):
    kernel: Jaxpr
    grid: tuple[int, ...]
    blocks: list[Block]  # The operands' blocks, then the results'.
    scratch: list[jax.ShapeDtypeStruct]


def trace_pallas_call(call: Callable[..., object], operands: Sequence[Any]) -> PallasCall:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    eqn = jax.make_jaxpr(call)(*shapes).eqns[-1]
    while "grid_mapping" not in eqn.params:
        eqn = eqn.params["jaxpr"].eqns[-1]
    kernel, mapping = eqn.params["jaxpr"], eqn.params["grid_mapping"]
    blocks = [
        Block(
            jax.ShapeDtypeStruct(block.array_aval.shape, block.array_aval.dtype),
            tuple(map(_get_block_size, block.block_shape)),
            block.index_map_jaxpr,
        )
        for block in mapping.block_mappings
    ]
    scratch = [
        jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in kernel.invars[len(blocks) :]
    ]
    return PallasCall(kernel, tuple(mapping.grid), blocks, scratch)


def _get_block_size(dimension: object) -> int | None:
    from jax.experimental import pallas as pl  # A cached program does not need Pallas.

    if not isinstance(dimension, pl.Blocked | pl.Squeezed):
        raise NotImplementedError(f"a CPU kernel's block cannot have the dimension {dimension}")
    return getattr(dimension, "block_size", None)


def iter_ref_transforms(eqn: JaxprEqn, leaves: Sequence[object]) -> Iterator[tuple[str, Any]]:
    """Yields the transforms that a `get` or `swap` applies to its ref, with `leaves` as the
    indices.
    """
    for transform in jax.tree.unflatten(eqn.params["tree"], leaves):
        match type(transform).__name__:
            case "NDIndexer":
                yield "index", transform.indices
            case "ReshapeTransform":
                yield "reshape", transform.shape
            case name:
                yield name, None


def iter_leaf_equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yields the equations of `jaxpr`, with calls to jitted functions inlined."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit":
            yield from iter_leaf_equations(eqn.params["jaxpr"])
        else:
            yield eqn


def is_exported(context: mlir.LoweringRuleContext) -> bool:
    """Returns whether the module that is being lowered may run in another process."""
    module = context.module_context
    return module.lowering_parameters.for_export or len(module.platforms) > 1


def can_be_partitioned(context: mlir.LoweringRuleContext) -> bool:
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.manual_axes) != set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", 1) > 1


_DEFAULT_SETTINGS: Mapping[Any, Any] = {
    jax.check_tracer_leaks: False,
    jax.debug_infs: False,
    jax.debug_nans: False,
    jax.default_matmul_precision: None,
    jax.numpy_dtype_promotion: "standard",
    jax.numpy_rank_promotion: "allow",
    jax.transfer_guard_device_to_host: None,
    jax.transfer_guard_host_to_device: None,
}
_DEFAULT_VALUES = list(_DEFAULT_SETTINGS.values())

with jax.core.eval_context():
    _EAGER_TRACE = find_top_trace(())


def use_default_config() -> contextlib.AbstractContextManager[object]:
    """Returns a context with JAX's defaults and 64-bit types, outside any trace or mesh."""
    if (
        [setting.value for setting in _DEFAULT_SETTINGS] == _DEFAULT_VALUES
        and not jax.config.jax_disable_jit
        and find_top_trace(()) in (_EAGER_TRACE, None)
        and jax.sharding.get_abstract_mesh().empty
    ):
        return jax.enable_x64(True)
    return _reset_config()


@contextlib.contextmanager
def _reset_config() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, default in _DEFAULT_SETTINGS.items():
            stack.enter_context(setting(default))
        with (
            jax.enable_x64(True),
            jax.transfer_guard("allow"),
            jax.disable_jit(False),
            jax.core.eval_context(),
            jax.set_mesh(None),
        ):
            yield


def disable_manual_axis_checks() -> contextlib.AbstractContextManager[object]:
    """Returns a context for lowering inside `shard_map`, which has already checked the types."""
    return config._check_vma(False)


def register_dimension(dimension_type: type) -> None:
    """Lets JAX accept instances of `dimension_type` as weakly typed integer scalars."""
    core.pytype_aval_mappings[dimension_type] = lambda _: jax.typeof(0)
    dtypes.register_weak_scalar_type(dimension_type)
    dtypes.python_scalar_types_to_dtypes[dimension_type] = dtypes.python_scalar_types_to_dtypes[int]
    xla.canonicalize_dtype_handlers[dimension_type] = None


def is_caller_jax() -> bool:
    """Returns whether the first frame outside the calling module belongs to JAX.

    `_evaluate_equality` in `shapes/sizes.py` explains why comparisons need this.
    """
    frame = sys._getframe(1)
    module_globals = frame.f_globals
    while frame.f_globals is module_globals and frame.f_back:
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("jax.")


def find_dimensions[T](eqn: JaxprEqn, dimension_type: type[T]) -> list[T]:
    """Returns each `dimension_type` in the shapes and parameters of `eqn`, or of its bodies."""
    shapes = [getattr(atom.aval, "shape", ()) for atom in (*eqn.invars, *eqn.outvars)]
    dimensions = [n for n in jax.tree.leaves((shapes, eqn.params)) if isinstance(n, dimension_type)]
    bodies = jaxprs_in_params(eqn.params)
    return dimensions or [
        n for body in bodies for e in body.eqns for n in find_dimensions(e, dimension_type)
    ]


def get_synchronous_cpu_device(purpose: str = "", thread_count: int | None = None) -> jax.Device:
    """Returns a CPU device that runs programs on the calling thread, without waking others.

    Each `purpose` and `thread_count` gets its own client, and therefore its own thread pool.
    """
    key = purpose, thread_count or host_resources.get_host_cpu_count()
    with _CLIENT_LOCK:
        if key not in _CPU_DEVICES:
            with environ.override_variables({"PJRT_NPROC": str(key[1])}):
                client: Any = lib.xla_client.make_cpu_client(asynchronous=False, num_devices=1)
            _CPU_DEVICES[key] = client.local_devices()[0]
        return _CPU_DEVICES[key]


def release_aliased_arrays() -> None:
    """Frees the NumPy arrays that deleted JAX arrays aliased, which JAX defers to its next call."""
    for _ in range(2):  # Freeing a NumPy view of a JAX array defers that array's own release.
        lib._jax.collect_garbage()


def trim_trace_caches() -> None:
    """Evicts the traces of JAX's and jaxort's own functions, once they exceed a limit.

    JAX keeps a trace for each shape that a function such as `jnp.add` has seen, without a bound.
    Every executable stays cached, and so do the traces of the caller's functions.
    """
    traces: Any = partial_eval.trace_to_jaxpr
    functions = [reference() for reference, *_ in traces.cache_keys()]
    library_functions = [
        function
        for function in functions
        if str(getattr(function, "__module__", "")).startswith(("jax._src.", "jaxort."))
        and not _wraps_other_code(function)
    ]
    if len(library_functions) > _MAX_LIBRARY_TRACES:
        for function in {id(each): each for each in library_functions}.values():
            traces.evict_weakref(function)
        memos: Any = (
            partial_eval._cached_abstract_eval,
            pjit._infer_params_cached,
            pjit._process_in_axis_resources,
        )
        for memo in memos:  # They refer to those traces, and are quick to refill.
            memo.cache_clear()


def _wraps_other_code(function: object) -> bool:
    """A closure, as from `jax.grad`, or a `jaxort.Model` may be what a caller has jitted."""
    return "<locals>" in getattr(function, "__qualname__", "<locals>") or (
        getattr(function, "__module__", "") == "jaxort.model"
    )


def abandon_thread_pools() -> bool:
    """Replaces the CPU clients and MLIR's pool in a forked child, where they have no threads.

    Returns whether the parent had a client, and so may have started XLA's compilation threads.
    """
    if not (_CPU_DEVICES or xla_bridge._backends):
        return False
    context = internal_mlir._thread_local_context
    # Their destructors would wait for the missing threads.
    inherited = [device.client for device in _CPU_DEVICES.values()]
    inherited += [*xla_bridge._backends.values(), internal_mlir.global_thread_pool, context.value]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    _CPU_DEVICES.clear()
    internal_mlir.global_thread_pool = mlir.ir.ThreadPool()
    context.set_local(None)
    return True


def redirect_compilation(compile_remotely: Callable[[bytes, bytes], bytes]) -> None:
    """Routes each compilation for a synchronous CPU device, of eager operations too, elsewhere.

    `compile_remotely` takes the bytecode and the options of `compile_bytecode`, and returns its
    result. JAX has no hook for this, so its function is replaced.
    """
    compile_locally = compiler.backend_compile_and_load

    def compile_and_load(*arguments: Any) -> object:  # noqa: ANN401
        client, module, devices, options, host_callbacks = arguments
        if devices[0] not in _CPU_DEVICES.values():
            return compile_locally(*arguments)
        if host_callbacks:
            raise NotImplementedError(
                "a program with a Python callback cannot be compiled after a fork. Start the "
                "process with the spawn method"
            )
        image = compile_remotely(mlir.module_to_bytecode(module), options.SerializeAsString())
        return client.deserialize_executable(image, devices, options)

    compiler.backend_compile_and_load = cast(Any, compile_and_load)


def compile_bytecode(bytecode: bytes, options: bytes, device: jax.Device) -> bytes:
    """Compiles a StableHLO module with serialized `CompileOptions`, and serializes the result."""
    with mlir.make_ir_context():
        executable = compiler.backend_compile_and_load(
            device.client,
            mlir.ir.Module.parse(bytecode),
            lib.xla_client.DeviceList((device,)),
            lib.xla_client.CompileOptions.ParseFromString(options),
            (),
        )
    return device.client.serialize_executable(executable)


@functools.cache
def get_compile_only_cpu_device(triple: str, cpu: str, features: tuple[str, ...]) -> jax.Device:
    """Returns a device for which XLA generates code with only the LLVM `features` and `cpu`'s.

    `xla_cpu_max_isa` would not do. XLA reads it only from `XLA_FLAGS`, and it leaves the host's
    other extensions enabled, such as SSE4A and GFNI.
    """
    from google.protobuf import wrappers_pb2

    def encode_field(number: int, content: bytes) -> bytes:
        return (
            bytes([number << 3 | 2])
            + wrappers_pb2.BytesValue(value=content).SerializeToString()[1:]
        )

    # jaxlib has no Python classes for these messages: a TargetMachineOptionsProto in a
    # CpuTopologyProto with one device, which replaces the value of the host's Any when appended.
    strings = triple, cpu, ",".join(f"+{feature}" for feature in features)
    machine = b"".join(encode_field(i, text.encode()) for i, text in enumerate(strings, start=1))
    replacement = encode_field(9, encode_field(2, b"\n\0" + encode_field(5, machine)))
    host = lib._jax.get_topology_for_devices([get_synchronous_cpu_device()])
    topology = lib._jax.DeviceTopology.deserialize(host.serialize() + replacement)
    if encode_field(2, cpu.encode()) not in topology.serialize():
        raise NotImplementedError("This version of jaxlib cannot compile for another CPU.")
    return topology._make_compile_only_devices()[0]


@functools.cache
def get_private_cuda_client() -> xla.Backend:
    """Returns a second client for JAX's GPUs, whose allocator grows and never shrinks."""
    options: dict[str, Any] = {
        "platform_name": "cuda",
        "allocator": "bfc",
        "preallocate": False,
        "memory_fraction": 1.0,
        "visible_devices": [gpu.local_hardware_id for gpu in jax.local_devices(backend="cuda")],
    }
    return lib.xla_client.make_c_api_client("cuda", options)


def get_cuda_library_versions() -> tuple[int, ...]:
    versions: Any = lib.cuda_versions
    return (versions.cudnn_get_version(), versions.cublas_get_version()) if versions else ()


def get_bytecode(lowered: jax.stages.Lowered) -> bytes:
    return mlir.module_to_bytecode(cast(mlir.ir.Module, lowered.compiler_ir("stablehlo")))


def recompile_module(
    compiled: jax.stages.Compiled, bytecode: bytes, options: Mapping[str, object]
) -> jax.stages.Compiled:
    """Returns `compiled` with other compiler options. `bytecode` is what it was compiled from."""
    original: Any = compiled._executable
    unloaded = original._unloaded_executable
    client, (device,) = unloaded.backend, unloaded.device_list
    compile_options = backend.get_compile_options(
        1, 1, np.array([[device.id]]), dict(options), backend=client
    )
    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(bytecode)
        executable = compiler.backend_compile_and_load(
            client, module, unloaded.device_list, compile_options, ()
        )
    loaded = dataclasses.replace(unloaded, xla_executable=executable).load()
    return jax.stages.Compiled(loaded, [], compiled.args_info, compiled.out_tree)


def import_capsule(capsule: object, device: jax.Device) -> jax.Array:
    """`jax.dlpack.from_dlpack` for a device of any client, with no copy and no synchronization."""
    return lib._jax.dlpack_managed_tensor_to_buffer(capsule, device, None, False)


def require_devices_for_lowering(primitive: Primitive) -> None:
    """Lets the lowering rule of `primitive` call functions that use `custom_partitioning`."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def start_profiler() -> Callable[[], list[tuple[str, float, float]]]:
    """Starts XLA's profiler, and returns a function that stops it.

    That function returns the name, start time and duration, in ns, of each HLO instruction that
    ran.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    session = lib._profiler.ProfilerSession(options)

    def stop_profiler() -> list[tuple[str, float, float]]:
        lines = (
            line for plane in session.stop_and_get_profile_data().planes for line in plane.lines
        )
        # jaxlib's own bindings raise a DeprecationWarning here.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            events: list[Any] = [
                (dict(e.stats).get("hlo_op"), e.start_ns, e.duration_ns)
                for line in lines
                for e in line.events
            ]
        return [event for event in events if event[0]]

    return stop_profiler


def register_check(primitive: Primitive, function: Callable[..., None]) -> None:
    """Makes `checkify` replace `primitive` with `function`, which calls `checkify.check`."""

    def apply_check(*arguments: object, **parameters: object) -> object:
        # jax 0.12 passes a context as the first argument, and jax 0.11 does not.
        start = int(not isinstance(arguments[0], checkify.Error))
        error, enabled, *operands = arguments[start:]
        jaxpr = jax.make_jaxpr(functools.partial(function, **parameters))(*operands)
        run: Callable[..., object] = checkify_jaxpr
        return run(*arguments[:start], jaxpr, enabled, error, *operands)

    error_checks[primitive] = apply_check


def use_source_info(eqn: JaxprEqn) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which new equations inherit the name stack and traceback of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def count_scan_operands(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns a scan's numbers of constants and of carries. Its parameters vary by version."""
    body, atoms = eqn.params["jaxpr"], cast(Any, (eqn.invars, eqn.outvars))
    input_count, carry_count = (
        sum(outer.aval.ndim == inner.ndim for outer, inner in zip(*pair, strict=True))
        for pair in zip(atoms, (body.in_avals, body.out_avals), strict=True)
    )
    return input_count - carry_count, carry_count
