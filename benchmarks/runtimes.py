"""A loader for each runtime, which maps a model path and a thread count to a function of feeds.

Each runtime is imported outside its loader, so that the cold-start time excludes the import.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks.inputs import Feeds

Run = Callable[[Feeds], Sequence[np.ndarray]]
Loader = Callable[[Path, int], Run]


def _create_session_loader(
    runtime: ModuleType, options: Mapping[str, str] = {}, **config_entries: str
) -> Loader:
    def load(path: Path, thread_count: int) -> Run:
        session_options = runtime.SessionOptions()
        session_options.intra_op_num_threads, session_options.log_severity_level = thread_count, 3
        for key, value in config_entries.items():
            session_options.add_session_config_entry(f"session.{key}", value)
        session = runtime.InferenceSession(
            path, session_options, ["CPUExecutionProvider"], **options
        )
        return lambda feeds: session.run(None, feeds)

    return load


def create_jaxort_session_loader(**options: str) -> Loader:
    import jaxort

    return _create_session_loader(jaxort, options)


def create_jaxort_function_loader(**options: str) -> Loader:
    import jax

    import jaxort

    def load(path: Path, thread_count: int) -> Run:
        model, call = jaxort.load(path, **options), jax.jit(lambda model, feeds: model(**feeds))
        return lambda feeds: list(map(np.asarray, jax.tree.leaves(call(model, feeds))))

    return load


def create_onnxruntime_loader() -> Loader:
    import onnxruntime

    return _create_session_loader(onnxruntime)


def create_reference_loader() -> Loader:
    """Disables the saturating integer sums that onnxruntime uses on x86 without VNNI."""
    import onnxruntime

    return _create_session_loader(onnxruntime, x64quantprecision="1")


def create_openvino_loader(precision: str) -> Loader:
    import openvino

    def load(path: Path, thread_count: int) -> Run:
        config = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": thread_count}
        request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
        return lambda feeds: request.infer(feeds).to_tuple()

    return load


LOADER_FACTORIES = {
    "jaxort": create_jaxort_session_loader,
    "jaxort.load": create_jaxort_function_loader,
    "onnxruntime": create_onnxruntime_loader,
    "openvino": partial(create_openvino_loader, "f32"),
}
BFLOAT16_LOADER_FACTORIES = LOADER_FACTORIES | {
    "jaxort": partial(create_jaxort_session_loader, precision="bfloat16"),
    "jaxort.load": partial(create_jaxort_function_loader, precision="bfloat16"),
    "openvino": partial(create_openvino_loader, "bf16"),
}
