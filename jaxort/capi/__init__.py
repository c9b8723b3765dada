"""Mirrors `onnxruntime.capi`, from which programs import onnxruntime's exceptions."""

from jaxort.capi import onnxruntime_pybind11_state  # noqa: F401
