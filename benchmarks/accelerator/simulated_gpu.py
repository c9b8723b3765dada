"""A CUDA driver over host memory, so that a GPU session's calls can be counted and tested on a CPU.

Programs run on XLA's CPU client. A graph launch reruns its executable on the captured addresses.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import jax
import numpy as np

from jaxort import jax_internals
from jaxort.addresses import view_host_memory
from jaxort.cuda import dlpack, driver, graphs, staging
from jaxort.cuda.arrays import CudaArray
from jaxort.ort import providers

_UNKNOWN_ERROR = 999
_BYTE = np.dtype(np.uint8)


class SimulatedDriver:
    """Implements the driver's functions as methods. All other functions are successful no-ops."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # The size of each live allocation, by address.
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._memory: list[np.ndarray] = []
        self._graphs: dict[int, Callable[[], object]] = {}
        self._handles = itertools.count(1)
        self._capture_handle = 0

    @property
    def allocated_bytes(self) -> int:
        return sum(self._sizes.values())

    def cuMemAllocFromPoolAsync(self, result: int, size: int, *_: int | None) -> None:
        if not self._free[size]:
            self._memory.append(memory := np.empty(size + staging.ALIGNMENT, _BYTE))
            self._free[size].append(memory.ctypes.data + -memory.ctypes.data % staging.ALIGNMENT)
        _write_word(result, address := self._free[size].pop())
        self._sizes[address] = size
        ctypes.memset(address, 0xFF, size)  # NaN, in every float type.

    cuMemAllocHost_v2 = cuMemAllocFromPoolAsync

    def cuMemFreeAsync(self, address: int, *_: int | None) -> None:
        self._free[self._sizes.pop(address)].append(address)

    cuMemFreeHost = cuMemFreeAsync

    def cuMemcpyAsync(self, destination: int, source: int, byte_count: int, _: int) -> None:
        ctypes.memmove(destination, source, byte_count)

    def cuMemcpy2DUnaligned_v2(self, parameters: int) -> None:
        words = (ctypes.c_uint64 * 16).from_address(parameters)
        source, source_pitch, destination, destination_pitch = (words[i] for i in (4, 6, 11, 13))
        for row in range(words[15]):
            ctypes.memmove(
                destination + row * destination_pitch, source + row * source_pitch, words[14]
            )

    def cuStreamBeginCapture_v2(self, *_: int | None) -> None:
        self._capture_handle = next(self._handles)

    def cuStreamEndCapture(self, _: int, result: int) -> None:
        _write_word(result, self._capture_handle)
        self._capture_handle = 0

    def cuGraphInstantiateWithFlags(self, result: int, graph: int, _: int) -> None:
        _write_word(result, graph)

    def cuGraphExecDestroy(self, graph: int) -> None:
        del self._graphs[graph]

    def cuGraphLaunch(self, graph: int, _: int) -> None:
        with jax.enable_x64(True):
            self._graphs[graph]()

    def bind_buffers(
        self,
        executable: jax.stages.Compiled,
        arguments: Sequence[CudaArray | None],
        weights: Sequence[jax.Array],
        outputs: Sequence[CudaArray],
    ) -> Callable[[], object]:
        """Copies the results, since the CPU client does not write to external donated memory."""

        def compute_outputs() -> list[jax.Array]:
            device = graphs.get_private_device(outputs[0].context)
            views = [
                [x and dlpack.view_in_jax(x, device) for x in xs] for xs in (arguments, outputs)
            ]
            return executable(views[0], weights, views[1])

        def compute_and_write() -> None:
            for y, output in zip(jax.device_get(compute_outputs()), outputs, strict=True):
                view_host_memory(output.address, output.extents, output.dtype)[...] = y

        def run() -> list[jax.Array] | None:
            if not graphs._captures:
                return compute_and_write()
            graphs._captures[0].start_capture(0)  # The CPU client does not initialize custom calls.
            self._graphs[self._capture_handle] = compute_and_write
            return compute_outputs()

        return run


def _write_word(address: int, value: int) -> None:
    ctypes.c_uint64.from_address(address).value = value


def _call_simulator(simulator: SimulatedDriver, name: str, *arguments: int | None) -> int:
    """Returns a CUresult. The call has passed through ctypes, as it would to the real driver."""
    try:
        getattr(simulator, name, lambda *_: None)(*arguments)
    except Exception:
        traceback.print_exc()
        return _UNKNOWN_ERROR
    return 0


@contextlib.contextmanager
def simulate_gpu() -> Iterator[SimulatedDriver]:
    """Makes the CUDA provider available. Sessions and values must not outlive the context."""
    simulator, cpu = SimulatedDriver(), jax.devices("cpu")[0]
    functions = {
        name: prototype(functools.partial(_call_simulator, simulator, name))
        for name, prototype in driver.PROTOTYPES.items()
    }
    replacements = [
        (driver, "load_functions", lambda: functions),
        (driver, "find_context", lambda _: driver.get_context(0)),
        (driver, "_CONTEXTS", {}),
        (graphs, "bind_buffers", simulator.bind_buffers),
        (graphs, "is_capturable", lambda hlo: " conditional(" not in hlo),
        (
            jax_internals,
            "get_private_cuda_client",
            lambda: jax_internals.get_synchronous_cpu_device().client,
        ),
        (providers, "_get_local_devices", lambda platform: [cpu] * (platform != "tpu")),
    ]
    with contextlib.ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield simulator
