"""onnxruntime's process-wide functions."""

import logging

import jax

from jaxort.ops import rng

_LOG_LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL

API_VERSION = "1.32.0"  # Also jaxort's own, since programs test `__version__` for features.


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger `jaxort`, from 0 for everything to 4 for nothing."""
    if severity not in range(len(_LOG_LEVELS)):
        raise ValueError(f"The severity must be from 0 to 4, but is {severity!r}.")
    logging.getLogger("jaxort").setLevel(_LOG_LEVELS[severity])


def set_seed(seed: int) -> None:
    """Seeds the random operators that have no `seed` attribute."""
    rng.set_global_seed(seed)


def get_version_string() -> str:
    return API_VERSION


def get_build_info() -> str:
    return f"jaxort {API_VERSION}, on jax {jax.__version__}"


def _ignore_call(*args: object, **kwargs: object) -> None:
    """Does nothing: jaxort has no telemetry, preloaded DLLs, global thread pools or verbosity."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignore_call
set_default_logger_verbosity = set_global_thread_pool_sizes = _ignore_call
