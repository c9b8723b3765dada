"""Loads compiled kernels, and runs them on XLA's threads through its FFI."""
