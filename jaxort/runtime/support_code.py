"""The code that a CPU program needs besides its own, which is serialized with the program."""

import functools
from typing import NamedTuple

import jax

from jaxort.pallas_cpu.ffi import runtime, subnormals
from jaxort.runtime import executables


class SupportCode(NamedTuple):
    """Without this, a process that loads a program would have to start both LLVM and XLA.

    Attributes:
        library: The object code of runtime.ll.
        pool_program: The serialized result of `subnormals.compile_pool_program`.
    """

    library: bytes
    pool_program: bytes

    def install(self, device: jax.Device) -> None:
        """Registers the FFI targets, which must precede loading an executable that calls them."""
        runtime.load_library(self.library)
        load_program = functools.partial(executables.deserialize_compiled, self.pool_program)
        subnormals.prepare_thread_pool(device, load_program)


@functools.cache
def compile_support_code(device: jax.Device) -> SupportCode:
    """`device` is the one that the program is compiled for, so both need the same CPU features."""
    pool_program = executables.serialize_compiled(subnormals.compile_pool_program(device))
    return SupportCode(runtime.get_library_code(), pool_program)
