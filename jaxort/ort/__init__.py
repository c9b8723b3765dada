"""onnxruntime's Python API, as a thin layer over the pipeline."""
