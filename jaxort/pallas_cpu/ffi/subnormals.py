"""Preserves subnormal floats in CPU programs, where XLA would flush them to zero.

XLA turns flushing on for each of its pool's threads when that starts, and for the calling thread
during each execution. `prepare_thread_pool` undoes the first, and `restore_environment` the second.
"""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxort import ffi, jax_internals
from jaxort.pallas_cpu.ffi import runtime

_POOL_TARGET = "jaxort_restore_pool_environment"
_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 1e-4

_prepared_devices: set[jax.Device] = set()


def restore_environment(arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns `arguments`, after an FFI call that XLA must schedule before any use of them."""
    return _restore_p.bind(*arguments)


def _lower_restore_environment(
    context: mlir.LoweringRuleContext, *arguments: mlir.ir.Value
) -> Sequence[mlir.ir.Value]:
    """The call has a side effect for XLA alone: an effect in JAX would slow each dispatch."""
    call = jax.ffi.ffi_lowering(runtime.ENVIRONMENT_TARGET, has_side_effect=True)
    scalar = jax.core.ShapedArray((), np.dtype(np.int32))
    (token,) = call(context.replace(avals_in=[], avals_out=[scalar]))
    return stablehlo.OptimizationBarrierOp([*arguments, token]).results[:-1]


_restore_p = Primitive("restore_environment")
_restore_p.multiple_results = True
_restore_p.def_abstract_eval(lambda *arguments: arguments)
mlir.register_lowering(_restore_p, _lower_restore_environment)


def compile_pool_program(device: jax.Device) -> jax.stages.Compiled:
    """Returns the program that `prepare_thread_pool` runs. `device` may be compile-only."""
    _register_targets()
    call = jax.ffi.ffi_call(_POOL_TARGET, jax.ShapeDtypeStruct((), np.int32))
    sharding = jax.sharding.make_single_device_sharding(device)
    with jax_internals.use_default_config():
        return jax.jit(call, out_shardings=sharding).lower().compile()


def prepare_thread_pool(
    device: jax.Device,
    create_program: Callable[[jax.Device], jax.stages.Compiled] = compile_pool_program,
) -> None:
    """Disables flushing on all the pool threads of `device`, a synchronous CPU device."""
    if device not in _prepared_devices:
        _register_targets()
        with jax_internals.use_default_config():
            create_program(device)().block_until_ready()
        _prepared_devices.add(device)


@functools.cache
def _register_targets() -> None:
    runtime.load_library()
    jax.ffi.register_ffi_target(
        _POOL_TARGET, jax.ffi.pycapsule(_restore_pool_environment), platform="cpu"
    )


@ffi.create_handler
def _restore_pool_environment(frame: ffi.CallFrame) -> None:
    """Runs one task on each thread, and releases the tasks if some do not start in time."""
    thread_count = frame.count_threads()
    pending_count = runtime.make_immortal(ctypes.c_int64(thread_count))
    task = runtime.load_library()["restore_thread_environment"]
    for _ in range(thread_count):
        frame.schedule_task(task, ctypes.addressof(pending_count))
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while pending_count.value > 0:
        if time.monotonic() > deadline:
            pending_count.value = 0
            raise TimeoutError(f"XLA's threads did not start within {_TIMEOUT_SECONDS} s.")
        time.sleep(_POLL_SECONDS)
