"""The constants of placement that running a plan needs too, without importing onnx-ir."""

MAX_SMALL_TENSOR_SIZE = 100  # The largest element count that is expected in shape arithmetic.
SHAPE_QUERY_OP_TYPES = ("Shape", "Size")
