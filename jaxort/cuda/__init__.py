"""Runs XLA executables as CUDA graphs, on memory given by address. It is independent of ONNX."""
