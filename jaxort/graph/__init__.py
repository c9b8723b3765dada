"""Loading, validation, shape inference and placement of a model's onnx-ir graph."""
