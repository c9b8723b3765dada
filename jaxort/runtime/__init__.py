"""Compiles a plan's stages, caches the programs, and runs them on a device."""
