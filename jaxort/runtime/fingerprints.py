"""Hashes everything that a compiled program depends on."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.resources
import io
import os
import pickle
import sys
import weakref
from collections.abc import Iterator
from importlib.resources.abc import Traversable

import jax
import jaxlib
import llvmlite
import llvmlite.binding as llvm
import numpy as np

from jaxort import jax_internals, pallas_cpu
from jaxort.graph.frozen_array import FrozenArray
from jaxort.lowering.plan import Plan, Stage, Subgraph
from jaxort.runtime.compiler import Compiler
from jaxort.runtime.provenance import Provenance, Requirements

# The settings that change a program. The set of all settings depends on the imported modules.
_JAX_SETTINGS = (
    "disable_most_optimizations",
    "exec_time_optimization_effort",
    "memory_fitting_effort",
    "memory_fitting_level",
    "optimization_level",
)

# The digests that the model cache has restored with their stages, so that no start recomputes them.
STAGE_DIGESTS: weakref.WeakKeyDictionary[Stage, bytes] = weakref.WeakKeyDictionary()


def hash_value(value: object) -> bytes:
    """Hashes the content of `value`. The hash does not depend on which objects are shared."""
    return _hash_with_subgraphs(value, {})


def _hash_with_subgraphs(value: object, digests: dict[Subgraph, bytes]) -> bytes:
    """A stage and its fallbacks share subgraphs, each of which is hashed once into `digests`."""

    def reduce_subgraph(subgraph: Subgraph) -> tuple[type, tuple[bytes]]:
        if subgraph not in digests:
            digests[subgraph] = _hash_with_subgraphs(vars(subgraph), digests)
        return bytes, (digests[subgraph],)

    pickler = pickle.Pickler(content := io.BytesIO())
    pickler.fast, pickler.dispatch_table = True, {Subgraph: reduce_subgraph}
    pickler.dump(value)
    return hashlib.sha256(content.getvalue()).digest()


def hash_stages(plan: Plan) -> dict[Stage, bytes]:
    """Hashes the stages of `plan`, including fallbacks and the stages of subgraphs."""
    digests, pending = {}, list(plan.stages)
    subgraph_digests: dict[Subgraph, bytes] = {}
    while pending:
        if (stage := pending.pop()) not in digests:
            digests[stage] = _hash_with_subgraphs(stage, subgraph_digests)
            subgraphs = [each for step in stage.steps for each in step.subgraphs.values()]
            pending += [*stage.fallback, *(s for each in subgraphs for s in each.plan.stages)]
    return digests


def hash_model_builder() -> bytes:
    """Hashes the code and the target that turn a model into a plan and weights for the CPU."""
    return hash_value(
        [_hash_installation(), _read_version("onnx_ir"), pallas_cpu.get_host_target()]
    )


def hash_compiler(compiler: Compiler) -> bytes:
    """Large weights are a program's arguments, so only their shapes and dtypes are hashed.

    The thread count and the CPU's features need not be equal, and are left to `Requirements`.
    """
    large = [(x.shape, x.dtype) for x in compiler.large_weights]
    weights = compiler.replace_weights(large, FrozenArray.from_array)
    device, config = compiler.devices.local_device, compiler.context.config
    context = dataclasses.replace(
        compiler.context, config=dataclasses.replace(config, threads=None)
    )
    stage_digest = STAGE_DIGESTS.get(compiler.stage) or hash_value(compiler.stage)
    return hash_value(
        [
            _hash_installation(),
            (stage_digest, weights, context, compiler.options),
            (
                device.id,
                device.device_kind,
                device.client.platform_version,
                device.client.device_count(),
                (compiler.devices.context is None, compiler.devices.keeps_subnormals),
            ),
            _describe_options(compiler),
        ]
    )


def get_requirements(
    compiler: Compiler, *, is_export: bool, is_deterministic: bool
) -> Requirements:
    """Returns the conditions on a cached program that `hash_compiler` does not cover."""
    host_features, host_threads = (
        pallas_cpu.detect_host_features(),
        pallas_cpu.get_host_thread_count(),
    )
    features, thread_count = set[str](), 0
    if compiler.devices.is_cpu:
        target = compiler.portable_target
        features.update(target.portable_features if target else host_features)
        thread_count = compiler.context.config.get_thread_count()
    settings = _describe_installation() | _describe_options(compiler)
    return Requirements(
        Provenance(settings, tuple(sorted(features)), thread_count, is_export),
        host_features,
        limits_threads=thread_count < host_threads,
        is_exact=is_export or is_deterministic,
    )


def _describe_options(compiler: Compiler) -> dict[str, str]:
    context, devices = compiler.context, compiler.devices
    options = {
        "the device": devices.local_device.device_kind,
        "kernels": context.config.kernels,
        "the matmul precision": context.config.precision.name,
        "rounding to bfloat16": context.packing.rounds_to_bfloat16,
        "keeping subnormals": devices.keeps_subnormals,
        "XLA_FLAGS": os.environ.get("XLA_FLAGS") or None,
        **{f"jax_{name}": jax.config.values.get(f"jax_{name}") for name in _JAX_SETTINGS},
    }
    return {name: str(value) for name, value in options.items()}


def hash_autotuner(device: jax.Device) -> bytes:
    """XLA does not notice when the results in its autotuning cache are from other libraries."""
    libraries = jax_internals.get_cuda_library_versions()
    return hash_value(
        [jaxlib.__version__, device.device_kind, device.client.platform_version, libraries]
    )


def _read_code(directory: Traversable) -> Iterator[bytes]:
    """An installation may have bytecode in place of sources, and may be in an archive."""
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _read_code(entry)
        elif entry.name.endswith((".py", ".pyc", ".ll")):
            yield entry.read_bytes()


@functools.cache
def _hash_code() -> bytes:
    sources = list(_read_code(importlib.resources.files("jaxort")))
    if len(sources) < 2:  # runtime.ll is there even if no module is.
        raise FileNotFoundError("jaxort's own code cannot be read")
    return hash_value(sources)


@functools.cache
def _read_version(package: str) -> str:
    """Imports `package` only if no distribution has its name, as in a frozen application."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return importlib.import_module(package).__version__


def _describe_installation() -> dict[str, str]:
    target = pallas_cpu.get_host_target()
    return {
        "the hash of jaxort's code": _hash_code().hex()[:32],
        **{module.__name__: module.__version__ for module in (jax, jaxlib, llvmlite, np)},
        "onnx": _read_version("onnx"),
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "the platform": llvm.get_process_triple(),
        "the CPU target": target.name if target else "none",
    }


def _hash_installation() -> bytes:
    return hash_value(_describe_installation())
