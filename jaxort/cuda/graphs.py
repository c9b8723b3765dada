"""Captures the execution of an XLA executable as a CUDA graph.

The capture must hold the program's kernels and none of the events that the PJRT client records
around them. So the program's last operation is `mark_end`, a custom call. XLA initializes it just
before the first kernel, which begins the capture, and executes it after the last, which ends it.

A graph keeps the addresses of XLA's temporary buffers after XLA has freed them. That is safe
because the executable belongs to a private client: its allocator holds nothing but temporary
buffers and never returns memory, and its executables run one at a time. No other work can enter
the capture either, since that client has its own streams.
"""

import ctypes
import functools
import re
import threading
from collections.abc import Callable, Sequence

import jax

from jaxort import errors, ffi, jax_internals
from jaxort.cuda import dlpack
from jaxort.cuda.arrays import CudaArray
from jaxort.cuda.driver import DEFAULT_STREAM, Context, call_driver, create_handle

# XLA's own graphs cannot be launched during a capture.
COMPILER_OPTIONS = {"xla_gpu_enable_command_buffer": ""}

_END_TARGET = "jaxort_end_capture"
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_MAX_TRIP_COUNT = 4096  # A graph has a copy of a loop's body for each iteration.

# The custom calls that only enqueue work on XLA's stream.
_CAPTURABLE_TARGETS = re.compile(
    rf"{_END_TARGET}|AllocateBuffer|mosaic_gpu.*|__cudnn\$.*|__cublas\$(gemm|lt\$matmul.*)"
    r"|__gpu\$TopK|__cub\$DeviceRadixSort|xla\.gpu\.ext\.cub_.*"
)

_EXECUTION_LOCK = threading.Lock()
# The capture, if any, of the execution that holds `_EXECUTION_LOCK`.
_captures: list["_Capture"] = []


class Graph:
    """An instantiated CUDA graph."""

    def __init__(self, context: Context, handle: int) -> None:
        self._context, self._handle = context, handle

    def launch(self) -> None:
        call_driver("cuGraphLaunch", self._handle, DEFAULT_STREAM)

    def __del__(self) -> None:
        self._context.release_later("cuGraphExecDestroy", self._handle)


@functools.cache
def get_private_device(context: Context) -> jax.Device:
    """Returns the context's GPU in the client that runs captured programs."""
    (device,) = (
        device
        for device in jax_internals.get_private_cuda_client().local_devices()
        if device.local_hardware_id == context.ordinal
    )
    register_end_handler(device)
    return device


def mark_end(results: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns `results` through a custom call that XLA must schedule after their producers."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    aliases = {index: index for index in range(len(results))}
    return list(jax.ffi.ffi_call(_END_TARGET, types, input_output_aliases=aliases)(*results))


def is_capturable(hlo: str) -> bool:
    """Returns whether a scheduled HLO module ends in `mark_end` and never waits for the GPU."""
    loops = re.findall(r' while\((?:.*"known_trip_count":\{"n":"(\d+)")?', hlo)
    if not all(loops) or sum(map(int, loops)) > _MAX_TRIP_COUNT:
        return False
    targets = set(re.findall(r'custom_call_target="(.*?)"', hlo))
    if not all(map(_CAPTURABLE_TARGETS.fullmatch, targets)) or re.search(
        r" (conditional|fft|triangular-solve)\(|dynamic_address_computation", hlo
    ):
        return False
    _, marker, remainder = hlo.partition(f'custom_call_target="{_END_TARGET}"')
    opcodes = re.findall(r"(?m)^ .*? = .*? ([a-z-]+)\(", remainder.partition("\n}")[0])
    return bool(marker) and set(opcodes) <= {"bitcast", "get-tuple-element", "tuple"}


def bind_buffers(
    executable: jax.stages.Compiled,
    arguments: Sequence[CudaArray | None],
    weights: Sequence[jax.Array],
    outputs: Sequence[CudaArray],
) -> Callable[[], list[jax.Array]]:
    """Returns a call of the executable that writes its results to `outputs`. It is valid once."""
    device = get_private_device(outputs[0].context)
    argument_views, output_views = jax.block_until_ready(
        [[x and dlpack.view_in_jax(x, device) for x in group] for group in (arguments, outputs)]
    )

    def run() -> list[jax.Array]:
        results = executable(argument_views, weights, output_views)
        if [y.unsafe_buffer_pointer() for y in results] != [y.address for y in outputs]:
            raise errors.RuntimeException("XLA did not write its results to the donated buffers.")
        return results

    return run


def run_without_capture(run: Callable[[], object]) -> None:
    """Runs what `bind_buffers` returned, and waits for it."""
    with _EXECUTION_LOCK:
        jax.block_until_ready(run())


def capture_graph(context: Context, run: Callable[[], object]) -> Graph:
    """Returns the work of `run` as a graph, without running that work.

    The executable must have run before, so that it has loaded its kernels.
    """
    state = _Capture()
    try:
        with _EXECUTION_LOCK:
            _captures.append(state)
            try:
                jax.block_until_ready(run())
            finally:
                _captures.clear()
                state.end_capture()
        if state.error or not state.graph.value:
            raise state.error or errors.RuntimeException("XLA did not initialize the custom call.")
        return Graph(context, create_handle("cuGraphInstantiateWithFlags", state.graph.value, 0))
    finally:
        if state.graph.value:
            call_driver("cuGraphDestroy", state.graph.value)


class _Capture:
    """A stream capture. Its methods store errors, since exceptions cannot propagate through XLA."""

    def __init__(self) -> None:
        self.graph = ctypes.c_uint64()
        self.error: errors.Error | None = None
        self._stream: int | None = None

    def start_capture(self, stream: int) -> None:
        try:
            call_driver("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            self._stream = stream
        except errors.Error as error:
            self.error = error

    def end_capture(self) -> None:
        stream, self._stream = self._stream, None
        try:
            if stream is not None:
                call_driver("cuStreamEndCapture", stream, ctypes.byref(self.graph))
        except errors.Error as error:
            self.error = error


@ffi.create_handler
def _handle_end(frame: ffi.CallFrame) -> None:
    for state in _captures:
        if frame.is_initializing:
            state.start_capture(frame.get_stream())
        else:
            state.end_capture()


@functools.cache
def register_end_handler(device: jax.Device) -> None:
    platform = "CUDA" if device.platform == "gpu" else device.platform
    stages = dict.fromkeys(("initialize", "execute"), jax.ffi.pycapsule(_handle_end))
    jax.ffi.register_ffi_target(_END_TARGET, stages, platform=platform)
