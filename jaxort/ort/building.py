"""Reads, builds and saves a session's model according to its `SessionOptions`."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir

from jaxort import errors, forking, garbage_collection, jax_internals, pipeline
from jaxort.graph import loader, nodes, serialization
from jaxort.graph.interface import ModelSource, Placement
from jaxort.ops import registry
from jaxort.options import Options
from jaxort.ort import basic_optimization
from jaxort.ort.loaded_model import (
    Interface,
    LoadedModel,
    ModelMetadata,
    OverrideLoader,
    make_context,
)
from jaxort.ort.providers import ProviderSelection
from jaxort.ort.settings import SessionOptions
from jaxort.passes import inlining
from jaxort.runtime import weights
from jaxort.runtime.model_cache import ModelCache, PreparedModel
from jaxort.runtime.profiling import Profile

_DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"


def build_model(
    model: ir.Model,
    session_options: SessionOptions,
    options: Options,
    selection: ProviderSelection,
    profile: Profile,
    cache: ModelCache | None,
) -> tuple[LoadedModel, OverrideLoader | None]:
    """Builds `model`, and stores it in `cache`. `loading.load_model` describes the results."""
    settings = session_options, options, selection
    jax_internals.trim_trace_caches()  # Of earlier sessions, which may have been dropped.
    is_overridable = model.ir_version >= 4 and any(
        value.is_initializer() for value in model.graph.inputs
    )
    is_cacheable = cache and not is_overridable and not _has_custom_operators(model)
    if is_overridable:
        loader.load_external_data(model)
    needs_copy = is_overridable or session_options.optimized_model_filepath
    original: Any = pipeline.copy_model(model) if needs_copy else None
    with profile.record_span("session_initialization"):
        prepared = _prepare_model(model, *settings)
        loaded = LoadedModel(prepared, *settings)
    if session_options.optimized_model_filepath:
        _save_optimized_model(original.clone(), loaded.placement, session_options)
    if cache and is_cacheable:
        cache.store_model(prepared)
    if not is_overridable:
        return loaded, None

    @functools.lru_cache(2)
    def load_with_overrides(names: frozenset[str]) -> LoadedModel:
        # A fork replaces the devices.
        current = (
            session_options,
            options,
            dataclasses.replace(selection, devices=loaded.executor.devices),
        )
        with forking.delay_fork(), garbage_collection.free_new_cycles():
            return LoadedModel(_prepare_model(original.clone(), *current, names), *current)

    weakref.finalize(load_with_overrides, loader.drop_initializers, original).atexit = False
    return loaded, load_with_overrides


def _has_custom_operators(model: ir.Model) -> bool:
    """A custom operator may be folded into a weight, so the plan would not reveal it."""
    custom = set(registry.list_custom_operators())
    return bool(custom) and any(
        (node.domain, node.op_type) in custom
        for graph in (model.graph, *(function.graph for function in model.functions.values()))
        for node in graph.all_nodes()
    )


def read_model(
    source: ModelSource,
    session_options: SessionOptions,
    on_data_file: Callable[[str], object],
) -> ir.Model:
    overrides = {
        name: nodes.to_tensor(value._copy_to_host())
        for name, value in session_options._initializers.items()
    }
    model = loader.load_model(
        source,
        directory=session_options._entries.get(_DATA_DIRECTORY_KEY),
        files=session_options._files,
        tensors=overrides,
        optional_names=session_options._shared_names,
        on_data_file=on_data_file,
    )
    for value in model.graph.inputs:
        if value.shape is not None:
            by_name = session_options._free_dimensions
            by_denotation = session_options._denoted_dimensions
            denotations = map(value.shape.get_denotation, range(len(value.shape)))
            sizes = [
                by_denotation.get(denotation, by_name.get(str(size), size))
                for size, denotation in zip(value.shape, denotations, strict=True)
            ]
            value.shape = ir.Shape(sizes)
    return model


def _save_optimized_model(
    model: ir.Model, placement: Mapping[str, Placement], session_options: SessionOptions
) -> None:
    path = session_options.optimized_model_filepath
    if os.fspath(path).endswith(".ort"):
        raise errors.NotImplemented(f"jaxort writes ONNX, and not the .ort format of {path}.")
    inlining.inline_functions(model)
    if session_options._should_optimize:
        basic_optimization.apply_basic_optimizations(model)
    for node in model.graph.all_nodes():
        if node_placement := placement.get(node.name or ""):
            node.metadata_props.update(
                {"jaxort.placement": node_placement.where, "jaxort.reason": node_placement.reason}
            )
    serialization.save_model(model, path)


def _extract_metadata(model: ir.Model) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name or "",
        graph_name=model.graph.name or "",
        domain=model.domain or "",
        description=model.doc_string or "",
        graph_description=model.graph.doc_string or "",
        version=model.model_version or 0,
        custom_metadata_map=dict(model.metadata_props),
    )


def _prepare_model(
    model: ir.Model,
    session_options: SessionOptions,
    options: Options,
    selection: ProviderSelection,
    overridden: frozenset[str] = frozenset(),
) -> PreparedModel[Interface]:
    """Lowers `model` and packs its weights. `loading.py` lists the settings that matter."""
    metadata, optimize = _extract_metadata(model), session_options._should_optimize
    with jax_internals.use_default_config():
        built = pipeline.lower_model(
            model,
            options,
            selection.platform,
            optimize=optimize,
            use_external_caches=not selection.devices.is_multi_device,
            overridden=overridden,
        )
    context = make_context(session_options, options, selection)
    interface = Interface(
        built.inputs,
        built.outputs,
        built.overridable_initializers,
        built.placement,
        built.is_quantized,
        metadata,
    )
    device_weights = weights.upload_weights(built.weight_transforms, context, selection.devices)
    return PreparedModel(interface, built.plan, device_weights)
