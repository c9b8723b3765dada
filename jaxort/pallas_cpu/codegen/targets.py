"""The instruction sets that kernels compile for."""

import dataclasses
import functools
import os

import llvmlite.binding as llvm
import numpy as np

TARGET_VARIABLE = "JAXORT_CPU_TARGET"

# For each architecture, a generic CPU of LLVM's and the features that it adds to every target's.
_BASELINE_CPUS = {
    "x86_64": (
        "x86-64-v3",
        ("avx", "bmi", "cx16", "lzcnt", "movbe", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3"),
    ),
    "aarch64": ("generic", ()),
}


@dataclasses.dataclass(frozen=True)
class IntegerDot:
    """The instruction that sums `group` adjacent products into each int32 lane."""

    intrinsic: str
    lhs: np.dtype
    rhs: np.dtype
    accumulates: bool  # If false, a separate add follows, which needs a register.
    widening: str | None = None  # The intrinsic that sums its int16 pairs, if it returns int16.
    int16_depth: int = 1  # How many of those int16 results may be added before widening.

    @property
    def group(self) -> int:
        return 4 // self.lhs.itemsize


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]
    lanes: int  # The number of 32-bit elements in a vector register.
    registers: int
    integer_dot: IntegerDot
    seven_bit_dot: IntegerDot | None = None
    bfloat16_dot: str | None = None  # The intrinsic that adds two products to each float32 lane.

    @property
    def baseline_cpu(self) -> str:
        """The name of the CPU that XLA's portable code for this target is tuned for."""
        return _BASELINE_CPUS[self.architecture][0]

    @property
    def portable_features(self) -> tuple[str, ...]:
        """The features that XLA's portable code for this target may use."""
        return *self.features, *_BASELINE_CPUS[self.architecture][1]

    def with_seven_bit_dot(self) -> "Target":
        """Returns this target with `seven_bit_dot`, if any, which is exact for rhs in [-64, 64]."""
        return dataclasses.replace(self, integer_dot=self.seven_bit_dot or self.integer_dot)

    def with_four_bit_dot(self) -> "Target":
        """Returns this target with a dot of an int8 lhs that is exact for rhs in [0, 15]."""
        dot = self.with_seven_bit_dot().integer_dot
        # The rhs is the unsigned operand. Eight sums of two products are at most 30,720.
        swapped = dataclasses.replace(dot, lhs=dot.rhs, rhs=dot.lhs, int16_depth=8)
        return dataclasses.replace(self, integer_dot=swapped)


_U8, _I8, _I16 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int16)
_MADD_256, _MADD_512 = "llvm.x86.avx2.pmadd.wd", "llvm.x86.avx512.pmaddw.d.512"
_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

AVX512_VNNI = Target(
    name="avx512-vnni",
    architecture="x86_64",
    features=(*_AVX512, "avx512vnni"),
    lanes=16,
    registers=32,
    integer_dot=IntegerDot("llvm.x86.avx512.vpdpbusd.512", _U8, _I8, accumulates=True),
)
AVX512_BF16 = dataclasses.replace(
    AVX512_VNNI,
    name="avx512-bf16",
    features=(*AVX512_VNNI.features, "avx512bf16"),
    bfloat16_dot="llvm.x86.avx512bf16.dpbf16ps.512",
)
# Without VNNI, bytes are widened first, because vpmaddubsw saturates its sums to int16.
AVX512 = Target(
    name="avx512",
    architecture="x86_64",
    features=_AVX512,
    lanes=16,
    registers=32,
    integer_dot=IntegerDot(_MADD_512, _I16, _I16, accumulates=False),
    seven_bit_dot=IntegerDot("llvm.x86.avx512.pmaddubs.w.512", _U8, _I8, False, _MADD_512),
)
AVX2 = Target(
    name="avx2",
    architecture="x86_64",
    features=_AVX2,
    lanes=8,
    registers=16,
    integer_dot=IntegerDot(_MADD_256, _I16, _I16, accumulates=False),
    seven_bit_dot=IntegerDot("llvm.x86.avx2.pmadd.ub.sw", _U8, _I8, False, _MADD_256),
)
NEON_DOT = Target(
    name="neon-dot",
    architecture="aarch64",
    features=("neon", "dotprod"),
    lanes=4,
    registers=32,
    integer_dot=IntegerDot("llvm.aarch64.neon.sdot.v4i32.v16i8", _I8, _I8, accumulates=True),
)

TARGETS = (AVX512_BF16, AVX512_VNNI, AVX512, AVX2, NEON_DOT)  # Best first.


@functools.cache
def detect_host_features() -> frozenset[str]:
    """Returns the host CPU's features. If LLVM cannot detect them, its name stands for them."""
    # LLVM cannot detect features on Apple silicon, all of which has these.
    if llvm.get_process_triple().startswith("arm64-apple"):
        return frozenset({*NEON_DOT.features, llvm.get_host_cpu_name()})
    try:
        return frozenset(name for name, is_set in llvm.get_host_cpu_features().items() if is_set)
    except RuntimeError:
        return frozenset({llvm.get_host_cpu_name()})


@functools.cache
def detect_host_targets() -> tuple[Target, ...]:
    """Returns the targets that the host CPU supports, best first."""
    if os.name != "posix":
        return ()
    return tuple(target for target in TARGETS if detect_host_features() >= set(target.features))


def get_requested_target() -> Target | None:
    """Returns the target that `JAXORT_CPU_TARGET` restricts all code to, or None if it is unset."""
    if not (name := os.environ.get(TARGET_VARIABLE)):
        return None
    if name not in (known_names := [target.name for target in TARGETS]):
        raise ValueError(f"The CPU target must be one of {known_names}, but is {name!r}.")
    supported = {target.name: target for target in detect_host_targets()}
    if name not in supported:
        raise ValueError(
            f"This CPU supports the targets {list(supported)}, and not {name!r}. Compiling runs "
            "the model, so it needs a CPU that supports the target."
        )
    return supported[name]
