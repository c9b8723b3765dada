"""Has a worker process do XLA's compilations for the sessions of a forked child.

XLA compiles on a process-wide thread pool, which does not survive a fork and cannot be replaced.
Tracing, lowering and loading an executable need no such pool, and stay in the child.
"""

import functools
import sys

from jaxort import forking, jax_internals, pallas_cpu
from jaxort.pallas_cpu.ffi import subnormals
from jaxort.runtime import executables, worker

is_enabled = False


def _compile_module(bytecode: bytes, options: bytes) -> bytes:
    """Runs in the worker, which must know the FFI targets that the module calls."""
    device = jax_internals.get_synchronous_cpu_device()
    if pallas_cpu.get_host_target():
        subnormals.prepare_thread_pool(device)
    executables.register_ffi_targets(bytecode, device)
    return jax_internals.compile_bytecode(bytecode, options, device)


def _compile_in_worker(bytecode: bytes, options: bytes) -> bytes:
    return worker.run_job(functools.partial(_compile_module, bytecode, options))


def _reset_after_fork() -> None:
    global is_enabled
    # In a frozen application, `sys.executable` is not a Python that could run the worker.
    if jax_internals.abandon_thread_pools() and not (is_enabled or hasattr(sys, "frozen")):
        jax_internals.redirect_compilation(_compile_in_worker)
        is_enabled = True


forking.call_in_child(_reset_after_fork)
