"""Execution providers: which JAX device a session runs on, and with which compiler options."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxort import errors, jax_internals, pallas_cpu
from jaxort.cuda import driver
from jaxort.kernels import backends
from jaxort.options import check_choice
from jaxort.runtime.compiler_options import CompilerOptions
from jaxort.runtime.devices import Devices

CPU, CUDA, TPU = "CPUExecutionProvider", "CUDAExecutionProvider", "TPUExecutionProvider"
PLATFORMS = {CUDA: "cuda", TPU: "tpu", CPU: "cpu"}  # In order of preference.
PROVIDERS_BY_PLATFORM = {platform: name for name, platform in PLATFORMS.items()}

# Without autotuning, XLA uses one fixed Triton tiling for a matmul, whereas cuBLAS has heuristics.
NO_AUTOTUNING_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
# XLA's autotune levels 1 to 3 still time the candidates. Only the determinism flag selects cuDNN's
# first heuristic result without timing it.
_DETERMINISTIC_OPTIONS = NO_AUTOTUNING_OPTIONS | {"xla_gpu_exclude_nondeterministic_ops": True}
_CONVOLUTION_SEARCH = {
    "EXHAUSTIVE": CompilerOptions(_DETERMINISTIC_OPTIONS, tuned={"xla_gpu_autotune_level": 4}),
    "HEURISTIC": CompilerOptions(_DETERMINISTIC_OPTIONS),
    "DEFAULT": CompilerOptions(NO_AUTOTUNING_OPTIONS | {"xla_gpu_autotune_level": 0}),
}
_CUDA_DEFAULTS = {"device_id": "0", "cudnn_conv_algo_search": "EXHAUSTIVE", "use_tf32": "1"}
_CUDA_INTEGER_OPTIONS = ("gpu_mem_limit", "user_compute_stream")
# onnxruntime's other options, which tune its own allocator and kernels.
_IGNORED_CUDA_OPTIONS = frozenset(
    """arena_extend_strategy cudnn_conv1d_pad_to_nc1d cudnn_conv_use_max_workspace
    do_copy_in_default_stream enable_cuda_graph enable_skip_layer_norm_strict_mode fuse_conv_bias
    has_user_compute_stream prefer_nhwc sdpa_kernel tunable_op_enable
    tunable_op_max_tuning_duration_ms tunable_op_tuning_enable use_ep_level_unified_stream
    """.split()  # noqa: SIM905
)
_BOOLEANS = {"0": False, "1": True, "False": False, "True": True, "false": False, "true": True}

ProviderSpec = str | tuple[str, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class ProviderSelection:
    options: Mapping[str, Mapping[str, str]]  # By enabled provider. The first one runs the model.
    platform: str
    device_index: int  # The index among this process's devices of `platform`.
    devices: Devices
    compiler_options: CompilerOptions = dataclasses.field(default_factory=CompilerOptions)
    allows_tensorfloat32: bool = True
    user_stream: int | None = None  # A run starts after the work on this CUDA stream.


def get_all_providers() -> list[str]:
    return list(PLATFORMS)


def get_available_providers() -> list[str]:
    return [name for name, platform in PLATFORMS.items() if _list_devices(platform)]


def get_device() -> str:
    return {CUDA: "GPU", TPU: "TPU", CPU: "CPU"}[get_available_providers()[0]]


def get_jax_device(platform: str, index: int) -> jax.Device:
    devices = _list_devices(platform)
    if index not in range(len(devices)):
        raise errors.InvalidArgument(f"There is no device {platform}:{index} here.")
    return devices[index]


def select_provider(
    providers: Sequence[ProviderSpec] | None,
    provider_options: Sequence[Mapping[str, object]] | None,
    *,
    deterministic: bool,
    flushes_subnormals: bool = False,
    thread_count: int = 0,
    devices: Sequence[jax.Device] | None = None,
) -> ProviderSelection:
    """Selects the first available provider, or else the CPU, and warns for each unavailable one.

    If `devices` is given, it overrides that choice. `thread_count` limits the CPU's pool.
    """
    requested = _normalize_providers(providers or get_available_providers(), provider_options)
    if CUDA in requested:
        requested[CUDA] = _CUDA_DEFAULTS | requested[CUDA]
        _check_cuda_options(requested[CUDA])
    available = {
        name: options
        for name, options in (requested | {CPU: requested.get(CPU, {})}).items()
        if _list_devices(PLATFORMS.get(name, ""))
    }
    for name in requested:
        if name not in available:
            warnings.warn(
                f"The provider {name!r} is not available. These are: {get_available_providers()}.",
                stacklevel=5,
            )
    name, options = next(iter(available.items()))
    if devices:
        device_set = Devices(tuple(devices))
        name = next(
            provider
            for provider in PLATFORMS
            if device_set.local_device in _get_local_devices(PLATFORMS[provider])
        )
        options = available.get(name, _CUDA_DEFAULTS if name == CUDA else {})
        device_index = _get_local_devices(PLATFORMS[name]).index(device_set.local_device)
        available = {name: options, CPU: available[CPU]}
    else:
        local_devices = _list_devices(PLATFORMS[name])
        device_id = "0" if name == CPU else options.get("device_id", "0")
        check_choice("device_id", device_id, list(map(str, range(len(local_devices)))))
        device_index = int(device_id)
        keeps_subnormals = name == CPU and not flushes_subnormals and pallas_cpu.get_host_target()
        device_set = (
            Devices.from_cpu(max(thread_count, 0), bool(keeps_subnormals))
            if name == CPU
            else Devices((local_devices[device_index],))
        )
    selection = ProviderSelection(available, PLATFORMS[name], device_index, device_set)
    return _apply_cuda_options(selection, deterministic) if name == CUDA else selection


def _check_cuda_options(options: Mapping[str, str]) -> None:
    check_choice("cudnn_conv_algo_search", options["cudnn_conv_algo_search"], _CONVOLUTION_SEARCH)
    check_choice("use_tf32", options["use_tf32"], _BOOLEANS)
    for name in _CUDA_INTEGER_OPTIONS:
        if not options.get(name, "0").isdecimal():
            raise errors.InvalidArgument(
                f"{name} must be a non-negative integer, but is {options[name]!r}."
            )
    supported = [*_CUDA_DEFAULTS, *_CUDA_INTEGER_OPTIONS]
    if unknown := sorted(options.keys() - supported - _IGNORED_CUDA_OPTIONS):
        warnings.warn(
            f"Ignoring the CUDA options {unknown}: jaxort's are {supported}.", stacklevel=6
        )


def _apply_cuda_options(selection: ProviderSelection, deterministic: bool) -> ProviderSelection:
    options, devices = selection.options[CUDA], selection.devices
    memory_limit, user_stream = (
        int(options.get(name, 0)) or None for name in _CUDA_INTEGER_OPTIONS
    )
    search = _CONVOLUTION_SEARCH[options["cudnn_conv_algo_search"]]
    if deterministic:
        search = CompilerOptions({**search.initial, **_DETERMINISTIC_OPTIONS})
    if not devices.is_multi_device:
        devices = dataclasses.replace(devices, context=driver.find_context(devices.local_device))
    elif user_stream:
        raise errors.NotImplemented("user_compute_stream requires a session on a single GPU.")
    else:  # Autotune eagerly, since all processes must switch programs at the same call.
        search = CompilerOptions(search.tuned or search.initial)
    return dataclasses.replace(
        selection,
        devices=dataclasses.replace(devices, memory_limit=memory_limit),
        compiler_options=search,
        allows_tensorfloat32=_BOOLEANS[options["use_tf32"]],
        user_stream=user_stream,
    )


def _normalize_providers(
    providers: Sequence[ProviderSpec], provider_options: Sequence[Mapping[str, object]] | None
) -> dict[str, dict[str, str]]:
    providers = [providers] if isinstance(providers, str) else providers
    if provider_options and len(provider_options) != len(providers):
        raise errors.InvalidArgument(
            f"There are {len(providers)} providers, but {len(provider_options)} provider_options."
        )
    options_by_name: dict[str, dict[str, str]] = {}
    for provider, separate_options in zip(
        providers, provider_options or [{}] * len(providers), strict=True
    ):
        match provider:
            case str(name):
                options = separate_options
            case (str(name), Mapping() as options):
                options = {**separate_options, **options}
            case _:
                raise errors.InvalidArgument(
                    f"A provider is a name or a (name, options) pair, not {provider!r}."
                )
        options_by_name.setdefault(name, {str(key): str(value) for key, value in options.items()})
    return options_by_name


def _list_devices(platform: str) -> list[jax.Device]:
    """Returns the devices of `platform`. The CPU's private client initializes no JAX backend."""
    if platform == "cpu":
        return [jax_internals.get_synchronous_cpu_device()]
    return _get_local_devices(platform) if platform in PROVIDERS_BY_PLATFORM else []


_get_local_devices = functools.cache(backends.get_local_devices)
