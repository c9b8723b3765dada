"""Calls on GPU memory. `runtime` is the module jaxort or onnxruntime, whose classes match."""

from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from benchmarks.inputs import Feeds
from jaxort import InferenceSession, OrtValue

CUDA = "CUDAExecutionProvider"


def upload_feeds(runtime: ModuleType, feeds: Feeds) -> dict[str, OrtValue]:
    return {name: runtime.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in feeds.items()}


def bind_pointers(
    runtime: ModuleType, session: InferenceSession, feeds: Feeds, results: Sequence[np.ndarray] = ()
) -> Callable[[], object]:
    """Returns a call on raw pointers. `results` give the outputs' types, by default from a run."""
    names = [y.name for y in session.get_outputs()]
    outputs = dict(zip(names, results or session.run(None, feeds), strict=True))
    binding, values = session.io_binding(), upload_feeds(runtime, feeds | outputs)
    for name, x in (feeds | outputs).items():
        bind = binding.bind_input if name in feeds else binding.bind_output
        bind(name, "cuda", 0, x.dtype.type, x.shape, values[name].data_ptr())

    def run() -> dict[str, OrtValue]:
        session.run_with_iobinding(binding)
        return values  # They own the memory.

    return run


def run_step(
    session: InferenceSession, feeds: Feeds, cache: dict[str, OrtValue]
) -> tuple[np.ndarray, dict[str, OrtValue]]:
    """Returns a decoder's first output on the host, and its new cache on the GPU."""
    binding, (first, *others) = session.io_binding(), session.get_outputs()
    for name, x in feeds.items():
        binding.bind_cpu_input(name, x)
    for name, value in cache.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(first.name)
    for output in others:
        binding.bind_output(output.name, "cuda")
    session.run_with_iobinding(binding)
    result, *present = binding.get_outputs()
    return result.numpy(), dict(zip(cache, present, strict=True))
