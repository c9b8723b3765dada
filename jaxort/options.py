"""The keyword options of `InferenceSession` and `load`."""

import dataclasses
import difflib
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import jax
from jax import lax

from jaxort import errors
from jaxort.config import CacheConfig
from jaxort.kernels.backends import KernelConfig
from jaxort.ops.context import LoweringContext, PackingConfig
from jaxort.runtime.devices import Devices
from jaxort.runtime.program_cache import CompileMode

_PRECISIONS = {
    "float32": lax.Precision.HIGHEST,
    "tensorfloat32": lax.Precision.HIGH,
    "bfloat16": lax.Precision.DEFAULT,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The validated options.

    Attributes:
        precision: The minimum precision of the multiplications in float32 matmuls and
            convolutions. The default is tensorfloat32, which is float32 on a CPU.
        kernels: Where to use jaxort's Pallas kernels: where they were measured to be faster than
            XLA, wherever they are supported, or nowhere.
        placement: Assigns nodes, by name, to the host or the device.
        devices: JAX devices of one platform, to shard the batch over.
        cache: Where compiled programs are cached between processes.
        compilation: Whether a call on a CPU is interpreted while its program is missing, or waits
            for it. On a GPU, whether a padded program serves while a repeated shape compiles.
            By default `JAXORT_COMPILATION`, or else "background".
    """

    precision: Literal["float32", "tensorfloat32", "bfloat16"] | None = None
    kernels: Literal["auto", "pallas", "xla"] = "auto"
    placement: Mapping[str, Literal["host", "device"]] | None = None
    devices: Sequence[jax.Device] | None = None
    cache: CacheConfig = dataclasses.field(default_factory=CacheConfig)
    compilation: str = dataclasses.field(
        default_factory=lambda: os.environ.get("JAXORT_COMPILATION") or "background"
    )

    def __post_init__(self) -> None:
        if not isinstance(self.cache, CacheConfig):
            raise errors.InvalidArgument(f"cache must be a CacheConfig, but is {self.cache!r}.")
        if self.precision is not None:
            check_choice("precision", self.precision, _PRECISIONS)
        check_choice("compilation", self.compilation, ("background", "blocking"))
        check_choice("kernels", self.kernels, ("auto", "pallas", "xla"))
        for node, location in (self.placement or {}).items():
            check_choice(f"placement[{node!r}]", location, ("host", "device"))
        if self.devices is not None:
            _check_devices(self.devices)

    def choose_compile_mode(self, devices: Devices) -> CompileMode:
        # In a frozen application, `sys.executable` is not a Python that could run the worker.
        has_worker = os.name == "posix" and not getattr(sys, "frozen", False)
        is_supported = (devices.is_cpu or devices.context) and not devices.is_multi_device
        is_background = has_worker and is_supported and self.compilation == "background"
        return CompileMode.BACKGROUND if is_background else CompileMode.BLOCKING

    def make_context(
        self, platform: str, *, thread_count: int | None = None, may_compress: bool = False
    ) -> LoweringContext:
        # On a CPU only the kernels gain from bfloat16, and they get it through their weights.
        precision = "float32" if platform == "cpu" else self.precision or "tensorfloat32"
        rounds = platform == "cpu" and self.precision == "bfloat16"
        return LoweringContext(
            KernelConfig(_PRECISIONS[precision], self.kernels, thread_count),
            PackingConfig(may_compress=may_compress, rounds_to_bfloat16=rounds),
        )


def _check_devices(devices: Sequence[jax.Device]) -> None:
    is_list = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
    if not (
        is_list
        and len(set(devices)) == len(devices)
        and len({device.platform for device in devices}) == 1
        and any(device.process_index == jax.process_index() for device in devices)
    ):
        raise errors.InvalidArgument(
            "devices must be a list of distinct JAX devices of one kind, with one of this process "
            f"among them, such as jax.devices(). It is {devices!r}."
        )


def check_names(
    option: str, kind: str, requested_names: Iterable[str], names: Collection[str]
) -> None:
    for name in requested_names:
        if name not in names:
            suggestions = difflib.get_close_matches(str(name), names)
            hint = f" Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
            raise errors.InvalidArgument(
                f"{option} names the {kind} {name!r}, which the model lacks.{hint}"
            )


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise errors.InvalidArgument(f"{name} must be one of {listed}, but is {value!r}.")
