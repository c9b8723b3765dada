"""Loads kernels into this process, and calls them from XLA programs through runtime.ll."""

import concurrent.futures
import contextlib
import contextvars
import ctypes
import dataclasses
import functools
import hashlib
import importlib.resources
import itertools
import logging
import pathlib
import re
import struct
import sys
import weakref
from _ctypes import CFuncPtr
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import llvmlite.binding as llvm
import numpy as np
from llvmlite.binding.orcjit import ResourceTracker

from jaxort import environ, forking, host_resources
from jaxort.addresses import get_addresses
from jaxort.pallas_cpu.codegen import compiler, targets
from jaxort.typing import Array

if TYPE_CHECKING:
    from jaxort.pallas_cpu.lowering.program import LoweredKernel

logger = logging.getLogger(__name__)

# Takes a kernel's key, its launch parameters, and a function that returns its object code.
type _Collector = Callable[[int, Sequence[int], Callable[[], bytes]], None]

FFI_TARGET = "jaxort_kernel"
ENVIRONMENT_TARGET = "jaxort_restore_environment"
MAX_THREADS = 64  # The number of worker slots in runtime.ll's %Job.

# The versions of XLA's FFI whose structures are known to be laid out as runtime.ll reads them.
_FFI_VERSIONS = {(0, 4), (0, 5), (0, 6)}

_HUGE_PAGE_BYTES = 2 * 2**20

_LOCK = forking.create_lock()  # Reentrant: garbage collection may unload a kernel during a load.
# The entries of runtime.ll's kernel table, which never shrinks.
_KERNEL_TABLE: dict[int, ctypes.Array[ctypes.c_uint64]] = {}
_LOADED_KERNELS: weakref.WeakValueDictionary[int, "LoadedKernel"] = weakref.WeakValueDictionary()
_PERMANENT_KERNELS: list[
    "LoadedKernel"
] = []  # The kernels of callers' own programs, whose lifetimes are unknown.
_library_counter = itertools.count()
# Set only inside `collect_kernels`. JAX has no public hook between lowering and execution, so
# `call_kernel` must know, during lowering, whether a caller will wait for background compilation.
_collector: contextvars.ContextVar[_Collector | None] = contextvars.ContextVar(
    "collector", default=None
)


@dataclasses.dataclass
class _Library:
    """runtime.ll. Both fields are empty until `load_library` is called."""

    object_code: bytes = b""
    functions: dict[str, CFuncPtr] = dataclasses.field(default_factory=dict)


_library = _Library()


class LoadedKernel:
    """A kernel's machine code, callable while this object is alive. Unpickling reloads it."""

    def __init__(self, key: int, launch_parameters: Sequence[int], object_code: bytes) -> None:
        self._constructor_arguments = key, launch_parameters, object_code
        functions, library = load_library(), _load_object(object_code, "step")
        step = library["step"]
        if key not in _KERNEL_TABLE:
            step_count, worker_count, *sizes = launch_parameters
            # A cached kernel may be from a machine with more cores.
            worker_count = min(worker_count, get_host_thread_count())
            _KERNEL_TABLE[key] = make_immortal(
                (ctypes.c_uint64 * 8)(0, key, 0, step_count, worker_count, *sizes, 0)
            )
            functions["insert_kernel"](_KERNEL_TABLE[key], None)
        functions["set_step_function"](_KERNEL_TABLE[key], step)
        weakref.finalize(self, _unload_kernel, key, step, library).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_kernel, self._constructor_arguments


@functools.cache
def get_host_target() -> targets.Target | None:
    """Returns the best target that this process can run, or None if it can run no kernel."""
    supported = targets.detect_host_targets()
    if not supported:
        reason = "this CPU has neither AVX2 with FMA nor ARM64's dot product"
    elif (version := _read_ffi_version()) not in _FFI_VERSIONS:
        reason = f"jaxlib's FFI version is {version}, and not one of {sorted(_FFI_VERSIONS)}"
    else:
        return targets.get_requested_target() or supported[0]
    logger.warning("jaxort's CPU kernels are off, which makes models much slower: %s.", reason)
    return None


def get_host_thread_count() -> int:
    return min(host_resources.get_host_cpu_count(), MAX_THREADS)


@contextlib.contextmanager
def override_host(target_name: str | None, thread_count: int | None) -> Iterator[None]:
    """Restricts code to a target, and plans it for `thread_count` threads. None means the host's.

    The settings are environment variables, so that the worker process and XLA see them too.
    """
    host_target, threads = get_host_target(), str(thread_count or get_host_thread_count())
    settings = {
        targets.TARGET_VARIABLE: target_name or (host_target.name if host_target else ""),
        host_resources.THREADS_VARIABLE: threads,
        "PJRT_NPROC": threads,  # XLA partitions its own loops for this many threads.
    }
    try:
        with environ.override_variables(settings):
            get_host_target.cache_clear()
            targets.get_requested_target()  # It raises for a target that this CPU lacks.
            yield
    finally:
        get_host_target.cache_clear()


def call_kernel(
    program: "LoweredKernel",
    out_shapes: Sequence[jax.ShapeDtypeStruct],
    operands: Sequence[Array],
    max_threads: int,
) -> list[jax.Array]:
    """Emits the FFI call of `program` on at most `max_threads` threads, and returns its results."""
    worker_count = min(max_threads, program.step_count, MAX_THREADS)
    result_bytes = out_shapes[0].size * out_shapes[0].dtype.itemsize
    huge_page_bytes = (
        result_bytes if result_bytes >= _HUGE_PAGE_BYTES and sys.platform == "linux" else 0
    )
    # In the field order of runtime.ll's %Kernel.
    launch_parameters = (program.step_count, worker_count, program.scratch_size, huge_page_bytes)
    identity = repr((program.source, program.target.name, launch_parameters))
    key = int.from_bytes(hashlib.blake2b(identity.encode(), digest_size=8).digest()) >> 1
    compile_object = functools.partial(compiler.compile_to_object, program.source, program.target)
    load_library()
    if collect := _collector.get():
        collect(key, launch_parameters, compile_object)
    elif (
        code := _LOADED_KERNELS.get(key) or _load_kernel(key, launch_parameters, compile_object())
    ) not in _PERMANENT_KERNELS:
        _PERMANENT_KERNELS.append(code)
    scratch = jax.ShapeDtypeStruct((worker_count * program.scratch_size,), np.uint8)
    run = jax.ffi.ffi_call(FFI_TARGET, [*out_shapes, scratch])
    *results, _ = run(*operands, kernel=np.int64(key))
    return results


def run_kernel(key: int, buffers: Sequence[np.ndarray]) -> None:
    """Runs a loaded kernel without XLA. `buffers` are the operands and results of its FFI call."""
    *arrays, scratch = get_addresses(buffers)
    addresses = struct.pack(f"{len(buffers)}P", scratch, *arrays)
    _library.functions["run_kernel"](_KERNEL_TABLE[key], addresses)


@contextlib.contextmanager
def collect_kernels() -> Iterator[list[LoadedKernel]]:
    """Yields a list that, on exit, owns the kernels that were lowered in the block.

    LLVM compiles each kernel in a background thread while later kernels are traced.
    """
    kernels: list[LoadedKernel] = []
    pending: dict[int, tuple[Sequence[int], concurrent.futures.Future]] = {}
    with concurrent.futures.ThreadPoolExecutor(1, "jaxort-llvm") as pool:

        def collect_kernel(
            key: int, launch_parameters: Sequence[int], compile_object: Callable[[], bytes]
        ) -> None:
            if code := _LOADED_KERNELS.get(key):
                kernels.append(code)
            elif key not in pending:
                pending[key] = launch_parameters, pool.submit(compile_object)

        token = _collector.set(collect_kernel)
        try:
            yield kernels
        finally:
            _collector.reset(token)
        # Linking makes many short calls, each of which would wait for the GIL in the pool's thread.
        kernels += [
            _load_kernel(key, launch_parameters, future.result())
            for key, (launch_parameters, future) in pending.items()
        ]


def _read_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)))


def _load_kernel(key: int, launch_parameters: Sequence[int], object_code: bytes) -> LoadedKernel:
    with _LOCK:
        if (code := _LOADED_KERNELS.get(key)) is None:
            code = _LOADED_KERNELS[key] = LoadedKernel(key, launch_parameters, object_code)
        return code


def _unload_kernel(key: int, step: int, library: ResourceTracker) -> None:
    with _LOCK:
        load_library()["clear_step_function"](_KERNEL_TABLE[key], step)
        library.close()


def _reset_after_fork() -> None:
    _library.functions["reset_after_fork"](None, None)
    for entry in _KERNEL_TABLE.values():
        entry[-1] = 0  # The number of active calls.


def load_library(object_code: bytes = b"") -> dict[str, CFuncPtr]:
    """Registers runtime.ll's handlers, and returns its other functions by name.

    `object_code` is another process's `get_library_code`, which saves compiling runtime.ll.
    """
    with _LOCK:
        if not _library.functions:
            _library.object_code = object_code or _compile_library()
            _library.functions = _link_library(_library.object_code)
        return _library.functions


def get_library_code() -> bytes:
    """Returns the object code of runtime.ll, which runs on all targets of this architecture."""
    load_library()
    return _library.object_code


def _compile_library() -> bytes:
    source = importlib.resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")
    target = targets.detect_host_targets()[-1]
    spin_hint = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.isb(i32 15)"}[
        target.architecture
    ]
    return compiler.compile_to_object(source.replace("@SPIN_HINT()", spin_hint), target)


def _link_library(object_code: bytes) -> dict[str, CFuncPtr]:
    names = (
        "insert_kernel",
        "set_step_function",
        "clear_step_function",
        "save_environment",
        "run_kernel",
        "reset_after_fork",
        "restore_thread_environment",
    )
    handlers = {FFI_TARGET: "handle_kernel_call", ENVIRONMENT_TARGET: "handle_restore_environment"}
    library = _load_object(object_code, *handlers.values(), *names)
    for target, symbol in handlers.items():
        handler = jax.ffi.pycapsule(ctypes.c_void_p(library[symbol]))
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
    functions: dict[str, CFuncPtr] = {name: signature(library[name]) for name in names}
    functions["save_environment"](None, None)
    forking.call_in_child(_reset_after_fork)
    library.detach()
    return functions


def _load_object(object_code: bytes, *symbols: str) -> ResourceTracker:
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_get_linker(), str(next(_library_counter)))


@functools.cache
def _get_linker() -> llvm.LLJIT:
    compiler.initialize_native_target()
    # RuntimeDyld, the older linker, maps code and constants separately, and aborts if they are more
    # than 2 GB apart.
    return make_immortal(llvm.create_lljit_compiler(use_jit_link=True))


def make_immortal[T](value: T) -> T:
    """Leaks a reference to `value`, which XLA's threads may still use during finalization."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
