"""Benchmarks jaxort against onnxruntime and OpenVINO. docs/performance.md gives the method."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("JAXORT_CACHE_MB", "0")  # Disables the disk cache, to time cold starts.
os.environ.setdefault("JAXORT_COMPILATION", "blocking")  # Warm calls then time compiled programs.
