"""Kernels, one per directory, each with a lax reference implementation and Pallas ones."""
