"""Shared by the commands and `opperf`: the onnxruntime baseline, error metrics, timing, tables."""
