"""Sets environment variables temporarily, for the settings that XLA reads from nowhere else."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def override_variables(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            os.environ.pop(name, None)
        os.environ.update(previous)
