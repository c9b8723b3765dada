"""Defers the imports that a session does without if its model and its programs are cached."""

import pkgutil
from collections.abc import Callable


def create_attribute_getter(module_name: str, **targets: str) -> Callable[[str], object]:
    """Returns a `__getattr__` for `module_name`, which imports each of `targets` on access.

    A target has the form `module` or `module:attribute`.
    """

    def get_attribute(name: str) -> object:
        if name not in targets:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return pkgutil.resolve_name(targets[name])

    return get_attribute
