"""Loads a session's model from the model cache, or else has it built."""

import os
from pathlib import Path

from jaxort.graph.interface import ModelSource
from jaxort.ops import registry
from jaxort.options import Options
from jaxort.ort.loaded_model import LoadedModel, OverrideLoader
from jaxort.ort.providers import ProviderSelection
from jaxort.ort.settings import SessionOptions
from jaxort.runtime.model_cache import ModelCache
from jaxort.runtime.profiling import Profile


def load_model(
    source: ModelSource,
    session_options: SessionOptions,
    options: Options,
    selection: ProviderSelection,
    profile: Profile,
) -> tuple[LoadedModel, OverrideLoader | None]:
    """Loads `source` from the model cache, or else builds it.

    Weights are folded and packed, so overriding one requires rebuilding the model with that
    initializer as an input. The second result does that, if the model has such initializers.
    """
    settings = session_options, options, selection
    with profile.record_span("model_loading_uri"):
        cache = _open_model_cache(source, *settings)
        prepared = cache and cache.load_model(selection.devices.local_device)
        if not prepared:
            from jaxort.ort import building  # It imports onnx, the passes and all operators.

            model = building.read_model(source, session_options, cache.track_file if cache else str)
    if not prepared:
        return building.build_model(model, *settings, profile, cache)
    with profile.record_span("session_initialization"):
        return LoadedModel(prepared, *settings), None


def _open_model_cache(
    source: ModelSource,
    session_options: SessionOptions,
    options: Options,
    selection: ProviderSelection,
) -> ModelCache | None:
    """Returns None unless a CPU runs the model, and files alone hold its content."""
    devices = selection.devices
    if (
        not (isinstance(source, str | os.PathLike) and options.cache.max_bytes)
        or not devices.is_cpu
        or devices.is_multi_device
        or session_options._initializers
        or session_options._files
        or session_options.optimized_model_filepath
    ):
        return None
    settings = (
        (options.precision, options.kernels, sorted((options.placement or {}).items(), key=str)),
        session_options._should_optimize,
        sorted(session_options._free_dimensions.items(), key=str),
        sorted(session_options._denoted_dimensions.items(), key=str),
        devices.keeps_subnormals,
        registry.list_custom_operators(),
    )
    return ModelCache(Path(source), settings, options.cache)
