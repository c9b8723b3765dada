"""Checks and times jaxort on a GPU or a TPU. docs/accelerators.md gives the method."""

import os

# Several processes, and PyTorch, share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
