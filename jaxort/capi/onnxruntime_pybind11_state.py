"""The classes of `jaxort.errors`, under onnxruntime's path."""

from jaxort.errors import (  # noqa: F401
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,  # noqa: A004
    RuntimeException,
)


class EPFail(Exception):
    """jaxort never raises this exception or its aliases below, but programs catch them."""


EngineError = ModelLoaded = NoModel = NotFound = EPFail
