"""Runs a Pallas kernel for any target: natively, under an emulator, or in Pallas's interpreter.

ARM64 runs under qemu-user. QEMU has no AVX-512, so that runs on Bochs's Ice Lake, with no
operating system. An emulated kernel's buffers lie between canaries.
"""

import functools
import os
import pathlib
import shutil
import subprocess
import tempfile
import unittest

import jax
import numpy as np
from jax.experimental import pallas as pl

from jaxort import pallas_cpu
from jaxort.pallas_cpu.codegen import compiler, targets
from jaxort.pallas_cpu.lowering import program

# The bfloat16 target differs only in that instruction, which has its own tests.
TARGETS = [(t.name.replace("-", "_"), t) for t in targets.TARGETS if not t.bfloat16_dot]

_CANARY = 0xFF  # As a float it is a NaN, which exposes reads of uninitialized memory.
_CANARY_BYTES = 256
_BUFFERS_ADDRESS = 0x200000  # The physical address of the buffers in Bochs.

# Reads the buffers from standard input, calls `run`, writes them to standard output, and exits.
_LINUX_ARM64_START = """
.macro system number, first
    mov x8, \\number
    mov x0, \\first
    ldr x1, =memory
    ldr x2, ={size}
    svc 0
.endm
.globl _start
_start:
    system 63, 0
    ldr x0, =memory
    bl run
    system 64, 1
    system 93, 0
.comm memory, {size}, 64
"""

# The firmware: it enters 64-bit mode, enables AVX-512, calls `run`, and hits a breakpoint.
_FIRMWARE = f"""
.code16
start:
    movl $0x2003, 0x1000
    movl $0x3003, 0x2000
    mov $0x3000, %di
    mov $0x83, %eax
1:  mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    cmp $0x3200, %di
    jne 1b
    mov $0x1000, %eax
    mov %eax, %cr3
    mov $0x40620, %eax
    mov %eax, %cr4
    mov $0xC0000080, %ecx
    mov $0x100, %eax
    xor %edx, %edx
    wrmsr
    lgdtl %cs:(descriptors - start)
    mov $0x80000013, %eax
    mov %eax, %cr0
    ljmpl $8, $(0xF0000 + wide - start)
.code64
wide:
    xor %ecx, %ecx
    mov $0xE7, %eax
    xsetbv
    mov $0x100000, %eax  # Bochs loads an image whole only if its blocks are first used in order.
2:  mov (%rax), %ecx
    add $0x20000, %eax
    cmp $0x1000000, %eax
    jne 2b
    mov ${_BUFFERS_ADDRESS}, %edi
    mov %rdi, %rsp
    mov $0x100000, %eax
    call *%rax
    xchg %bx, %bx
descriptors:
    .word 15
    .long 0xF0000 + descriptors - start
    .word 0
    .quad 0x00209B0000000000
.code16
.org 0xFFF0
    ljmp $0xF000, $0
.org 0x10000
"""


def make_interpreted_call(
    kernel, out_shape, *, target=None, threads=None, shares_blocks=False, **options
):
    return pl.pallas_call(kernel, out_shape, interpret=True, **options)


def get_pallas_call(target):
    """Returns a native or emulated `pallas_call` for `target`, or skips the test."""
    if target in targets.detect_host_targets():
        return functools.partial(pallas_cpu.pallas_call, target=target)
    emulate, tools = {
        "aarch64": (_run_on_qemu, ["qemu-aarch64", "aarch64-linux-gnu-ld"]),
        "x86_64": (_run_on_bochs, ["bochs", "x86_64-linux-gnu-as", "x86_64-linux-gnu-ld"]),
    }[target.architecture]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        error_type = AssertionError if os.environ.get("CI") else unittest.SkipTest
        raise error_type(f"Emulating {target.name} requires {missing}.")
    return functools.partial(_make_emulated_call, emulate, target=target)


def _make_emulated_call(
    emulate, kernel, out_shape, *, target, threads=None, shares_blocks=False, **options
):
    out_shapes, out_tree = jax.tree.flatten(out_shape)

    def call_kernel(*operands):
        call = pl.pallas_call(kernel, out_shape, **options)
        lowered = program.lower_pallas_call(call, operands, target, shares_blocks=shares_blocks)
        sizes = [x.size * x.dtype.itemsize for x in (*operands, *out_shapes)]
        sizes.append(lowered.scratch_size)
        starts = np.cumsum(
            [_CANARY_BYTES] + [size + _CANARY_BYTES + -size % 64 for size in sizes]
        ).tolist()
        before = np.full(starts.pop(), _CANARY, np.uint8)
        spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        for span, x in zip(spans, operands, strict=False):
            before[span] = np.frombuffer(np.asarray(x).tobytes(), np.uint8)
        with tempfile.TemporaryDirectory() as name:
            directory = pathlib.Path(name)
            before.tofile(directory / "before")
            emulate(
                directory,
                _generate_driver(starts, lowered.step_count) + lowered.source,
                target,
                before.size,
            )
            after = np.fromfile(directory / "after", np.uint8)
        written = spans[len(operands) :]
        for span in written:
            before[span] = after[span]
        np.testing.assert_array_equal(after, before, "The kernel wrote outside its results.")
        pairs = zip(written, out_shapes, strict=False)
        return out_tree.unflatten(after[span].view(x.dtype).reshape(x.shape) for span, x in pairs)

    return call_kernel


def _generate_driver(starts, steps):
    table = "".join(
        f"%b{i} = getelementptr i8, ptr %memory, i64 {start}\n"
        f"%s{i} = getelementptr ptr, ptr %buffers, i64 {i}\nstore ptr %b{i}, ptr %s{i}\n"
        for i, start in enumerate(starts)
    )
    return f"""
        define void @run(ptr %memory) nounwind {{
        entry:
          %buffers = alloca [{len(starts)} x ptr]
          {table}
          br label %next
        next:
          %left = phi i32 [{steps}, %entry], [%step, %next]
          %step = sub i32 %left, 1
          call void @step(i32 %step, ptr %buffers, ptr %b{len(starts) - 1})
          %more = icmp ne i32 %step, 0
          br i1 %more, label %next, label %done
        done:
          ret void
        }}
    """


def _run_shell(directory, command):
    environment = {**os.environ, "TERM": "dumb"}
    options = {"cwd": directory, "env": environment, "stdin": subprocess.DEVNULL, "timeout": 120}
    result = subprocess.run(command, shell=True, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-2000:]}{result.stderr[-2000:]}"


def _run_on_qemu(directory, source, target, size):
    (directory / "start.s").write_text(_LINUX_ARM64_START.format(size=size))
    (directory / "kernel.o").write_bytes(
        compiler.compile_to_object(source, target, "aarch64-linux-gnu")
    )
    _run_shell(
        directory,
        "aarch64-linux-gnu-as start.s -o start.o && aarch64-linux-gnu-ld start.o kernel.o"
        " && qemu-aarch64 -cpu neoverse-n1 a.out <before >after",
    )


def _run_on_bochs(directory, source, target, size):
    (directory / "kernel.o").write_bytes(
        compiler.compile_to_object(source, target, "x86_64-linux-gnu")
    )
    (directory / "firmware.s").write_text(_FIRMWARE)
    (directory / "commands").write_text(
        f'continue\nwritemem "after" {_BUFFERS_ADDRESS} {size}\nquit\n'
    )
    cpu = "corei7_icelake_u" if "avx512vnni" in target.features else "corei7_skylake_x"
    (directory / "settings").write_text(
        f"cpu: model={cpu}, reset_on_triple_fault=0\nmegs: 64\ndisplay_library: term\n"
        "romimage: file=firmware\nmagic_break: enabled=1\nsound: driver=dummy\n"
        "optramimage1: file=tables, address=0x1000\noptramimage2: file=kernel, address=0x100000\n"
    )
    _run_shell(
        directory,
        "x86_64-linux-gnu-as firmware.s -o firmware.o"
        " && x86_64-linux-gnu-ld --oformat binary -e 0 firmware.o -o firmware"
        " && x86_64-linux-gnu-ld --oformat binary -N -e run -Ttext 0x100000 kernel.o -o kernel"
        f" && truncate -s {_BUFFERS_ADDRESS - 0x100000} kernel && cat before >>kernel"
        " && truncate -s 12K tables && bochs -q -f settings -rc commands",
    )
