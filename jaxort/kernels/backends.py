"""The backends that a kernel's implementations are planned for and launched on."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr
from jax.interpreters import mlir

from jaxort import environ, jax_internals, pallas_cpu
from jaxort.pallas_cpu import spans
from jaxort.typing import PyTree

UnsupportedError = pallas_cpu.UnsupportedError

# The primitives that Mosaic GPU and Mosaic TPU both lower with XLA's semantics.
_MOSAIC_PRIMITIVES = frozenset(
    "abs add and convert_element_type div eq erf exp ge gt le log logistic lt max min mul ne neg "  # noqa: SIM905
    "not or round select_n sub tanh xor bitcast_convert_type".split()
)
_CONVERSION_PRIMITIVES = frozenset({"broadcast_in_dim", "convert_element_type"})
_COMPUTE_DTYPES = frozenset(map(np.dtype, ("float32", "int32", "bool")))
_STORAGE_DTYPES = frozenset(map(np.dtype, ("int8", "uint8", "bfloat16")))
_MEMORY_VARIABLES = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """The settings that a model's options impose on all its kernels."""

    precision: lax.Precision = lax.Precision.HIGHEST
    kernels: Literal["auto", "pallas", "xla"] = "auto"
    threads: int | None = None

    def get_thread_count(self) -> int:
        """Returns the number of threads that CPU kernels are planned for."""
        host_count = pallas_cpu.get_host_thread_count()
        return min(self.threads or host_count, host_count)


@dataclasses.dataclass(frozen=True)
class Cpu:
    target: pallas_cpu.Target
    threads: int
    is_forced: bool = True  # Use a kernel even where XLA was measured to be faster.
    pallas_call: Callable[..., Any] = dataclasses.field(
        default_factory=lambda: pallas_cpu.pallas_call
    )
    headroom: int = 1  # A dynamic axis has this many times the extent of its size's bucket.
    defers_calls: bool = False  # For `spans.call_with_spans`.

    @classmethod
    def from_lowering_context(
        cls, context: mlir.LoweringRuleContext, config: KernelConfig
    ) -> "Cpu":
        if jax_internals.is_exported(context):
            raise UnsupportedError("the code is for an unknown CPU")
        return cls.from_config(config)

    @classmethod
    def from_config(cls, config: KernelConfig) -> "Cpu":
        if (target := pallas_cpu.get_host_target()) is None:
            raise UnsupportedError("the code is for an unknown CPU")
        return cls(target, config.get_thread_count(), is_forced=config.kernels == "pallas")

    def can_lower(self, jaxpr: Jaxpr) -> bool:
        return pallas_cpu.can_lower(jaxpr, self.target)

    def launch_kernel(
        self, kernel: Callable[..., None], out_shape: PyTree, *operands: Array, **options: PyTree
    ) -> PyTree:
        def run_kernel(*operands: Array | spans.Span) -> PyTree:
            # Index arithmetic stays in int32 unless the data itself needs 64 bits.
            arrays = (*operands, *options.get("scratch_shapes", ()))
            with jax.enable_x64(any(x.dtype.itemsize == 8 for x in arrays)):
                call = self.pallas_call(
                    kernel, out_shape, target=self.target, threads=self.threads, **options
                )
                return call(*operands)

        if self.defers_calls:
            return spans.defer_call(run_kernel, out_shape, *operands)
        return run_kernel(*operands)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU. If none is present, an H100 is assumed."""

    capability: tuple[int, ...] = (9, 0)
    is_forced: bool = True  # Use a kernel even if no measurement shows it to be faster than XLA.
    is_present: bool = False
    precision: lax.Precision = lax.Precision.HIGHEST
    interpret: Any = None

    @classmethod
    def from_lowering_context(
        cls, context: mlir.LoweringRuleContext, config: KernelConfig
    ) -> "Gpu":
        devices = _get_target_devices(context, config, "cuda")
        capabilities = {device.compute_capability for device in devices} or {"9.0"}
        if len(capabilities) > 1:
            raise UnsupportedError("the GPUs are of several generations")
        capability = tuple(map(int, capabilities.pop().split(".")))
        return cls(capability, config.kernels == "pallas", bool(devices), config.precision)

    def require_mosaic(self) -> None:
        # Mosaic GPU aborts the process on an instruction that the GPU does not support.
        if self.capability != (9, 0):
            raise UnsupportedError(f"the compute capability is {self.capability}, not Hopper's")

    def can_lower(self, jaxpr: Jaxpr) -> bool:
        storage_dtypes = _STORAGE_DTYPES | {np.dtype(np.float16)}
        return _can_lower_with_mosaic(jaxpr, storage_dtypes)


@dataclasses.dataclass(frozen=True)
class Tpu:
    """A TPU. If none is present, a v5 is assumed."""

    generation: int = 5
    interpret: Any = False

    @classmethod
    def from_lowering_context(
        cls, context: mlir.LoweringRuleContext, config: KernelConfig
    ) -> "Tpu":
        if config.kernels != "pallas":
            raise UnsupportedError("no TPU kernel has been measured against XLA")
        device_kinds = [
            device.device_kind for device in _get_target_devices(context, config, "tpu")
        ]
        return cls(min(map(int, re.findall(r"TPU v?(\d+)", " ".join(device_kinds))), default=5))

    def can_lower(self, jaxpr: Jaxpr) -> bool:
        return _can_lower_with_mosaic(jaxpr, _STORAGE_DTYPES)


Backend = Cpu | Gpu | Tpu


def _get_target_devices(
    context: mlir.LoweringRuleContext, config: KernelConfig, platform: str
) -> list[jax.Device]:
    """Returns the devices that will run the code. Only `kernels="pallas"` allows none."""
    devices = [] if jax_internals.is_exported(context) else get_local_devices(platform)
    if not devices and config.kernels != "pallas":
        raise UnsupportedError("the code is for an unknown device")
    return devices


@functools.cache
def initialize_backends() -> None:
    """Starts JAX without preallocating GPU memory, unless it is started or configured."""
    is_configured = any(name in os.environ for name in _MEMORY_VARIABLES)
    with environ.override_variables({} if is_configured else {_MEMORY_VARIABLES[0]: "false"}):
        jax.local_devices()


def get_local_devices(platform: str) -> list[jax.Device]:
    try:
        initialize_backends()
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def _can_lower_with_mosaic(jaxpr: Jaxpr, storage_dtypes: frozenset[np.dtype]) -> bool:
    """Arithmetic must be 32-bit. `storage_dtypes` may only be loaded, converted and stored."""
    io_dtypes = {x.dtype for x in (*jaxpr.in_avals, *jaxpr.out_avals)}
    if not io_dtypes <= (_COMPUTE_DTYPES | storage_dtypes) - {np.dtype(bool)}:
        return False
    for eqn in jax_internals.iter_leaf_equations(jaxpr):
        dtypes = {v.aval.dtype for v in (*eqn.invars, *eqn.outvars) if not v.aval.weak_type}
        name = eqn.primitive.name
        is_arithmetic = name in _MOSAIC_PRIMITIVES and dtypes <= _COMPUTE_DTYPES
        if not is_arithmetic and not (
            name in _CONVERSION_PRIMITIVES and dtypes <= _COMPUTE_DTYPES | storage_dtypes
        ):
            return False
    return True
