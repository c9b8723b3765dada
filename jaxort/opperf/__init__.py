"""Times single operators, and compares them with onnxruntime. See docs/opperf.md."""

from jaxort.opperf.catalog import categories
from jaxort.opperf.comparison import Comparison, compare
from jaxort.opperf.results import Results, Row, load
from jaxort.opperf.runner import run_performance_test

__all__ = ["Comparison", "Results", "Row", "categories", "compare", "load", "run_performance_test"]
