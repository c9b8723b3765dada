"""Builds LLVM IR for vectors, and compiles it to object code for a target."""
