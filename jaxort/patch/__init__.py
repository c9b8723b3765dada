"""Makes `import onnxruntime` return jaxort's API."""

import functools
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import logging
import os
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path

logger = logging.getLogger(__name__)

_PACKAGE_NAME = "onnxruntime"
_EXTENSION_NAME = f"{_PACKAGE_NAME}.capi.onnxruntime_pybind11_state"


def patch_onnxruntime() -> None:
    """Replaces `onnxruntime` with jaxort, whether or not the real package is installed.

    If it is, its tools, such as `onnxruntime.quantization`, still import, and run on jaxort. Call
    this before importing any user of onnxruntime: a module keeps the names that it has imported.
    """
    if is_patched():
        return
    jaxort = importlib.import_module("jaxort")
    installed_spec = importlib.util.find_spec(_PACKAGE_NAME)
    directories = list(installed_spec.submodule_search_locations or ()) if installed_spec else []
    previous_modules = {
        name: sys.modules.pop(name)
        for name in list(sys.modules)
        if name.split(".")[0] == _PACKAGE_NAME
    }
    if previous_modules:
        logger.warning("onnxruntime was imported before the patch, and its importers still use it.")
    capi_directories = [str(Path(directory, "capi")) for directory in directories]
    public_members = {name: getattr(jaxort, name) for name in [*jaxort.__all__, "__version__"]}
    state_members = public_members | {
        name: member
        for name, member in vars(jaxort.capi.onnxruntime_pybind11_state).items()
        if name[0] != "_"
    }
    get_tool_attribute = functools.partial(
        _get_tool_attribute, previous_modules.get(_EXTENSION_NAME), tuple(capi_directories)
    )

    _install_module(
        _PACKAGE_NAME,
        public_members | {"__file__": jaxort.__file__, "is_jaxort": True},
        directories,
    )
    _install_module(f"{_PACKAGE_NAME}.capi", {}, capi_directories)
    _install_module(_EXTENSION_NAME, state_members)
    _install_module(
        f"{_PACKAGE_NAME}.capi._pybind_state", state_members | {"__getattr__": get_tool_attribute}
    )
    _install_module(f"{_PACKAGE_NAME}.capi.onnxruntime_inference_collection", public_members)
    sys.modules[f"{_PACKAGE_NAME}.backend"] = jaxort.backend
    sys.meta_path.append(_Distribution(jaxort.__version__))


def is_patched() -> bool:
    return getattr(sys.modules.get(_PACKAGE_NAME), "is_jaxort", False)


def _install_module(
    name: str, members: Mapping[str, object], directories: list[str] | None = None
) -> None:
    spec = importlib.machinery.ModuleSpec(name, None, origin="jaxort")
    spec.submodule_search_locations = directories
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def _get_tool_attribute(
    extension: types.ModuleType | None, directories: tuple[str, ...], name: str
) -> object:
    """Returns the attribute `name` of onnxruntime's native module, which its quantizers call."""
    if name.startswith("__") or not directories:
        raise AttributeError(f"jaxort has no {name}, which is part of onnxruntime's tools.")
    return getattr(extension or _load_extension(directories), name)


@functools.cache
def _load_extension(directories: tuple[str, ...]) -> types.ModuleType:
    spec = importlib.machinery.PathFinder.find_spec(
        f"_tools_of_{_EXTENSION_NAME}", list(directories)
    )
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


class _Distribution(importlib.metadata.Distribution):
    """Reports onnxruntime as installed to `importlib.metadata`. It is also its own finder."""

    def __init__(self, version: str) -> None:
        self._metadata = f"Name: {_PACKAGE_NAME}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(path)

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator["_Distribution"]:
        yield from [self] * (getattr(context, "name", None) == _PACKAGE_NAME)
