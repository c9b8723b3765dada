"""The ai.onnx.ml operators. Most are composites, whose large attributes become weights."""

from jaxort.ops.ml import features, linear, maps, trees  # noqa: F401
