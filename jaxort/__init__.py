"""Runs ONNX models on JAX: in place of onnxruntime, or as JAX functions."""

from typing import TYPE_CHECKING

from jaxort import capi, errors, lazy_imports
from jaxort.config import CacheConfig
from jaxort.graph.interface import Placement
from jaxort.ops.registry import register_op
from jaxort.ort.binding import IOBinding
from jaxort.ort.environment import (
    API_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from jaxort.ort.loaded_model import ModelMetadata
from jaxort.ort.providers import get_all_providers, get_available_providers, get_device
from jaxort.ort.session import InferenceSession, NodeArg
from jaxort.ort.settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from jaxort.ort.values import OrtDevice, OrtValue
from jaxort.patch import patch_onnxruntime

if TYPE_CHECKING:
    from jaxort import backend
    from jaxort.model import Model, load
else:  # These import onnx, which a session with a cached model does not need.
    __getattr__ = lazy_imports.create_attribute_getter(
        __name__,
        Model="jaxort.model:Model",
        backend="jaxort.backend",
        load="jaxort.model:load",
        opperf="jaxort.opperf",
        tooling="jaxort.tooling",
    )

__version__ = API_VERSION

__all__ = [
    "CacheConfig",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "OrtDevice",
    "OrtValue",
    "Placement",
    "RunOptions",
    "SessionOptions",
    "backend",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "errors",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "load",
    "patch_onnxruntime",
    "preload_dlls",
    "register_op",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
