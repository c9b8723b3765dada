"""onnxruntime as a baseline. No other module imports it, and no result of jaxort comes from it."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType

import numpy as np

from jaxort import errors

CPU_PROVIDER = "CPUExecutionProvider"

Runner = Callable[[Mapping[str, np.ndarray]], list[object]]
Provider = tuple[str, Mapping[str, str]]


def is_installed() -> bool:
    return not _is_patched() and importlib.util.find_spec("onnxruntime") is not None


def get_version() -> str:
    return _import_onnxruntime().__version__


def resolve_provider(provider: Provider) -> Provider:
    """Returns `provider` if onnxruntime has it, and otherwise the CPU provider."""
    return (
        provider
        if provider[0] in _import_onnxruntime().get_available_providers()
        else (CPU_PROVIDER, {})
    )


def create_runner(
    model: str | bytes,
    provider: Provider,
    threads: int,
    *,
    avoid_saturation: bool = False,
    allow_spinning: bool = False,
) -> Runner:
    """Returns a function that runs `model` in an onnxruntime session.

    With `avoid_saturation`, integer matmuls are exact. With `allow_spinning`, the session's threads
    busy-wait for a while after each call, which is onnxruntime's default.
    """
    ort = _import_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not allow_spinning:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if avoid_saturation:
        options.add_session_config_entry("session.x64quantprecision", "1")
    with errors.wrap_errors(errors.Fail, "onnxruntime cannot load the model"):
        session = ort.InferenceSession(model, options, [resolve_provider(provider)])

    def run(feeds: Mapping[str, np.ndarray]) -> list[object]:
        try:  # A context manager would add microseconds to the measured time.
            return session.run(None, feeds)
        except Exception as error:
            raise errors.Fail(f"onnxruntime cannot run the model: {error}") from error

    return run


def _is_patched() -> bool:
    """Returns whether `jaxort.patch_onnxruntime` has replaced the module."""
    return getattr(sys.modules.get("onnxruntime"), "is_jaxort", False)


def _import_onnxruntime() -> ModuleType:
    if _is_patched():
        raise errors.InvalidArgument("onnxruntime is patched, so it cannot be the baseline.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module("onnxruntime")
    except ModuleNotFoundError:
        raise errors.InvalidArgument("To compare, run `pip install onnxruntime`.") from None
