"""Compiles LLVM IR to object code."""

import functools
import threading

import llvmlite.binding as llvm

from jaxort.pallas_cpu.codegen import targets

_PROCESS_TRIPLE = llvm.get_process_triple()
_LOCK = threading.Lock()  # An LLVM target machine is not thread-safe.


def compile_to_object(source: str, target: targets.Target, triple: str | None = None) -> bytes:
    """Compiles `source` for `target`. `triple` defaults to this process's target triple."""
    with _LOCK:
        triple = triple or _PROCESS_TRIPLE
        # The IR is emitted in its final form, so no optimization pass runs on it.
        module = llvm.parse_assembly(f'target triple = "{triple}"\n{source}')
        module.verify()
        return _get_target_machine(target, triple).emit_object(module)


@functools.cache
def initialize_native_target() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@functools.cache
def _get_target_machine(target: targets.Target, triple: str) -> llvm.TargetMachine:
    initialize_native_target()
    if triple != _PROCESS_TRIPLE:  # This makes the code of all LLVM's back ends resident.
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        features=",".join(f"+{feature}" for feature in target.features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )
