"""Lowers a placed graph to JAX functions."""
