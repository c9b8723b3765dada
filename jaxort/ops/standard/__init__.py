"""The operators of ONNX's own domains, by family. `ops/catalog.py` imports each family."""
