"""The errors that jaxort raises, under onnxruntime's names."""

import contextlib
from collections.abc import Iterator


class Error(RuntimeError):
    """The base class. onnxruntime raises `RuntimeError` from IOBinding and OrtValue."""


class Fail(Error):
    """A node cannot compute its result from its inputs."""


class InvalidArgument(Error, ValueError):
    """A feed, an option, or a value inside the model is invalid."""


class BadValue(InvalidArgument, Fail):
    """A value, such as an index, is invalid. onnxruntime raises either base, by operator."""


class NoSuchFile(Error):
    """The model's file, or its external data, is missing."""


class InvalidProtobuf(Error):
    """The file is not an ONNX model."""


class InvalidGraph(Error):
    """The model violates the ONNX specification."""


class NotImplemented(Error):  # noqa: A001
    """The model is valid, but uses a feature that jaxort does not support."""


class RuntimeException(Error):
    """XLA could not compile or run the program."""


@contextlib.contextmanager
def wrap_errors(error_type: type[Error], message: str) -> Iterator[None]:
    """Re-raises any exception other than an `Error` as `error_type`, prefixed by `message`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise error_type(f"{message}: {type(error).__name__}: {error}") from error
