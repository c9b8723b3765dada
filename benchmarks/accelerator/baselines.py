"""The baseline runtimes, each as a call on NumPy arrays and a call on device arrays."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch  # Before onnxruntime: it loads the CUDA libraries that onnxruntime needs.

from benchmarks import networks
from benchmarks.accelerator import interfaces
from benchmarks.accelerator.cases import Case

# Maps the arrays' location, "host" or "device", and the runtime's name to a call.
Runs = dict[tuple[str, str], Callable[[], object]]


def import_onnxruntime() -> ModuleType | None:
    """Returns the module onnxruntime, or None if it has no CUDA provider."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    return onnxruntime if interfaces.CUDA in onnxruntime.get_available_providers() else None


def prepare_onnxruntime(case: Case) -> Runs:
    if case.options or not (onnxruntime := import_onnxruntime()):
        return {}
    feeds, session_options = case.create_feeds(), onnxruntime.SessionOptions()
    # A CUDA graph allows no node on the CPU, so the shape arithmetic must be folded.
    session_options.add_free_dimension_override_by_name("size_0", case.batch_size)
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(case.path, session_options, [interfaces.CUDA])
    runs: Runs = {
        ("host", "onnxruntime"): lambda: session.run(None, feeds)[0],
        ("device", "onnxruntime"): interfaces.bind_pointers(onnxruntime, session, feeds),
    }
    try:
        providers = [(interfaces.CUDA, {"enable_cuda_graph": 1})]
        graph_session = onnxruntime.InferenceSession(
            case.path, session_options, providers, enable_fallback=0
        )
    except onnxruntime.capi.onnxruntime_pybind11_state.Fail as error:
        print(f"{case}: onnxruntime cannot use a CUDA graph: {error}", file=sys.stderr)
        return runs
    run = interfaces.bind_pointers(onnxruntime, graph_session, feeds, session.run(None, feeds))
    return runs | {("device", "onnxruntime's graph"): run}


def prepare_pytorch(case: Case, device: str = "cuda") -> Runs:
    if not torch.cuda.is_available() or case.precision == "int8":
        return {}
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    dtype = torch.float16 if case.precision == "float16" else torch.float32
    eager = networks.create_seeded_network(case.network).to(
        device, dtype, memory_format=torch.channels_last
    )
    feeds = case.create_feeds().values()

    def upload_feeds() -> list[torch.Tensor]:
        return [torch.from_numpy(x).to(device) for x in feeds]

    def run_network(
        network: Callable[..., torch.Tensor], arguments: list[torch.Tensor]
    ) -> torch.Tensor:
        autocast = (
            torch.autocast(device, torch.bfloat16) if case.options else contextlib.nullcontext()
        )
        with torch.no_grad(), autocast:
            return network(*arguments)

    def run_from_host(network: Callable[..., torch.Tensor]) -> np.ndarray:
        return run_network(network, upload_feeds()).to("cpu", dtype).numpy()

    def run_on_device(network: Callable[..., torch.Tensor], arguments: list[torch.Tensor]) -> None:
        run_network(network, arguments)
        torch.get_device_module(device).synchronize()

    compiled = torch.compile(eager, mode="reduce-overhead")  # With CUDA graphs.
    run_from_host(compiled)
    return {
        ("host", "torch.compile"): functools.partial(run_from_host, compiled),
        ("device", "torch.compile"): functools.partial(run_on_device, compiled, upload_feeds()),
    }
