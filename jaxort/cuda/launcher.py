"""Calls an executable as one CUDA graph.

A graph is valid for one set of buffer addresses. So a call copies its arguments into a staging
area, and its results out of it. GPU buffers that are passed several times at the same addresses get
a dedicated graph, which reads and writes them in place.
"""

import collections
import itertools
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxort import errors
from jaxort.cuda import dlpack, graphs, staging
from jaxort.cuda.arrays import Allocation, CudaArray, Shape, copy_array
from jaxort.cuda.driver import DEFAULT_STREAM, Context, call_driver
from jaxort.cuda.staging import ALIGNMENT

logger = logging.getLogger(__name__)

_MAX_STAGED_BYTES = 4096  # Smaller buffers are always staged, so their addresses may vary.
_CALLS_BEFORE_CAPTURE = 4  # With the same buffers. A capture takes milliseconds.
_MAX_GRAPHS = 16
_MIN_IDLE_CALLS = 256  # Before a graph is evicted, so that a long cycle of buffers cannot thrash.
_MAX_CAPTURE_FAILURES = 3  # Another thread's device synchronization can invalidate a capture.

# The staging area's address, then each buffer's, or 0 if it is staged.
_Addresses = tuple[int, ...]
type _Argument = np.ndarray | CudaArray


class _ArrayType(Protocol):
    """The shape and dtype of a concrete or an abstract array."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class HostCopy(np.ndarray):
    """A result that was copied to the host, and that nothing else refers to."""


class _Buffer(NamedTuple):
    """An argument or a result of the executable."""

    extents: Shape
    dtype: np.dtype
    byte_count: int
    offset: int  # In the staging area.


def supports_program(traced: jax.stages.Traced) -> bool:
    """Returns whether DLPack can describe the function's arguments and results."""
    types = (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals)
    has_results = all(y.size for y in traced.jaxpr.out_avals) and bool(traced.jaxpr.out_avals)
    return has_results and all(x.dtype in dlpack.TYPE_CODES for x in types)


def lower_in_place(
    function: Callable[[list[jax.Array], list[jax.Array]], list[jax.Array]],
    types: tuple[Sequence[_ArrayType], Sequence[_ArrayType], Sequence[_ArrayType]],
    appends: Mapping[int, int],
    device: jax.Device,
) -> jax.stages.Lowered:
    """Lowers `function(arguments, weights)` so that it writes its results to donated buffers.

    Args:
        function: Returns a list of arrays.
        types: The shapes and dtypes of the arguments, the weights and the results.
        appends: Maps the index of a result to that of the argument whose buffer it updates.
        device: The result of `graphs.get_private_device`.
    """

    def run(
        arguments: list[jax.Array], weights: list[jax.Array], outputs: list[jax.Array]
    ) -> list[jax.Array]:
        for result_index, argument_index in appends.items():
            arguments[argument_index] = outputs[result_index]
        return graphs.mark_end(function(arguments, weights))

    arguments, weights, outputs = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in group] for group in types
    )
    sharding = jax.sharding.make_single_device_sharding(device)
    jitted = jax.jit(run, out_shardings=sharding, donate_argnums=2, keep_unused=True)
    return jitted.trace(_drop_appended_arguments(arguments, appends), weights, outputs).lower()


def _drop_appended_arguments[T](
    arguments: Sequence[T], appends: Mapping[int, int]
) -> list[T | None]:
    appended = set(appends.values())
    return [None if index in appended else x for index, x in enumerate(arguments)]


class Launcher:
    """Runs an executable from `lower_in_place`. It is thread-safe."""

    def __init__(
        self,
        context: Context,
        executable: jax.stages.Compiled,
        weights: Sequence[jax.Array],
        appends: Mapping[int, int],
    ) -> None:
        self._context, self.executable, self._appends = context, executable, appends
        device = graphs.get_private_device(context)
        self._weights = [dlpack.view_in_jax(dlpack.import_array(x), device) for x in weights]
        (argument_types, _, result_types), _ = executable.args_info
        self._argument_count = len(argument_types)
        self._result_extents = [y.shape for y in result_types]
        self._buffers, self._staging_bytes = _plan_staging(argument_types, result_types, appends)
        self._has_run = False
        self._graphs: dict[_Addresses, graphs.Graph] = {}
        self._last_uses: dict[_Addresses, int] = {}
        self._call_counts: collections.Counter[_Addresses] = collections.Counter()
        self._clock = self._capture_failures = 0

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def run(
        self,
        arguments: Sequence[_Argument],
        shapes: Sequence[Shape],
        fetched: Collection[int],
        destinations: Mapping[int, _ArrayType],
        *,
        use_graph: bool = True,
    ) -> list[Any]:
        """Returns the results once they are complete.

        Args:
            arguments: Arrays that are smaller than the executable's arguments are padded.
            shapes: The unpadded shapes of the first results. Any later results have no padding.
            fetched: The indices of the results to return as `HostCopy`s.
            destinations: The caller's output arrays, by result index. If all shapes and dtypes
                match, those on this GPU are written and returned. They may overlap `arguments`.
            use_graph: If false, XLA launches each kernel, which lets its profiler name them.
        """
        shapes = [*shapes, *self._result_extents[len(shapes) :]]
        outputs = self._select_destinations(destinations, shapes) if destinations else {}
        with self._context:
            area = staging.reserve_area(self._context, self._staging_bytes)
            results = [
                None
                if index in fetched
                else outputs.get(index) or self._allocate_result(index, shape, arguments)
                for index, shape in enumerate(shapes)
            ]
            arrays = [*arguments, *results]
            addresses = self._choose_addresses(area.address, arrays)
            staged = [index for index, address in enumerate(addresses[1:]) if not address]
            staged_arguments = [index for index in staged if index < self._argument_count]
            self._copy_in(area, staged_arguments, arguments)
            self._launch_program(addresses, use_graph)
            self._copy_out(area, staged[len(staged_arguments) :], arrays, shapes)
            return arrays[self._argument_count :]

    def _select_destinations(
        self, destinations: Mapping[int, _ArrayType], shapes: Sequence[Shape]
    ) -> dict[int, CudaArray]:
        selected = {}
        for index, y in destinations.items():
            if (
                y.shape != shapes[index]
                or y.dtype != self._buffers[self._argument_count + index].dtype
            ):
                return {}
            if type(y) is CudaArray and y.context is self._context:
                selected[index] = y
        return selected

    def _allocate_result(self, index: int, shape: Shape, arguments: Sequence[Any]) -> CudaArray:
        extents, dtype, _, _ = self._buffers[self._argument_count + index]
        if index not in self._appends:
            return CudaArray.allocate(self._context, dtype, shape, extents)
        past = arguments[self._appends[index]]
        memory = getattr(past, "owner", None)
        is_latest = type(memory) is Allocation and memory.appended_shape == past.shape
        if is_latest and past.extents == extents:
            result = CudaArray(self._context, past.address, dtype, shape, extents, memory)
        else:
            result = CudaArray.allocate(self._context, dtype, shape, extents)
        result.owner.appended_shape = shape
        return result

    def _choose_addresses(
        self, staging_address: int, arrays: Sequence[_Argument | None]
    ) -> _Addresses:
        buffer_addresses = [
            x.address
            if type(x) is CudaArray
            and buffer.byte_count > _MAX_STAGED_BYTES
            and x.extents == buffer.extents
            and not x.address % ALIGNMENT
            else 0
            for x, buffer in zip(arrays, self._buffers, strict=True)
        ]
        for result_index, argument_index in self._appends.items():
            if (
                buffer_addresses[argument_index]
                != buffer_addresses[self._argument_count + result_index]
            ):
                buffer_addresses[argument_index] = buffer_addresses[
                    self._argument_count + result_index
                ] = 0
        addresses = (staging_address, *buffer_addresses)
        if addresses in self._graphs or self._should_capture(addresses, arrays):
            return addresses
        return staging_address, *[0] * len(buffer_addresses)

    def _should_capture(self, addresses: _Addresses, arrays: Sequence[Any]) -> bool:
        if len(self._call_counts) >= _MIN_IDLE_CALLS:
            self._call_counts.clear()
        self._call_counts[addresses] += 1
        if self._call_counts[addresses] != _CALLS_BEFORE_CAPTURE:
            return False
        is_full = len(self._graphs) >= _MAX_GRAPHS
        if is_full and self._clock - min(self._last_uses.values()) < _MIN_IDLE_CALLS:
            return False
        return not self._has_overlap(addresses[1:], arrays)

    def _has_overlap(self, addresses: Sequence[int], arrays: Sequence[Any]) -> bool:
        """Returns whether a result would share memory with another buffer that is used in place."""
        appended = set(self._appends.values())
        ranges = sorted(
            (address, address + arrays[index].nbytes, index >= self._argument_count)
            for index, address in enumerate(addresses)
            if address and index not in appended
        )
        end_of_any = end_of_result = 0
        for start, end, is_result in ranges:
            if start < (end_of_any if is_result else end_of_result):
                return True
            end_of_any, end_of_result = max(end_of_any, end), max(end_of_result, end * is_result)
        return False

    def _copy_in(
        self, area: staging.StagingArea, indices: Sequence[int], arguments: Sequence[_Argument]
    ) -> None:
        if on_host := [index for index in indices if type(arguments[index]) is not CudaArray]:
            start, stop = self._find_span(on_host)
            mirror = area.get_mirror(stop)
            for index in on_host:
                x = arguments[index]
                self._get_buffer_view(mirror, index, x.shape)[...] = x
            area.upload_range(start, stop)
        for index in indices:
            if type(x := arguments[index]) is CudaArray:
                buffer = self._buffers[index]
                copy_array(area.address + buffer.offset, buffer.extents, x)

    def _copy_out(
        self,
        area: staging.StagingArea,
        indices: Sequence[int],
        arrays: list[Any],
        shapes: Sequence[Shape],
    ) -> None:
        """Waits for the GPU, and replaces each None in `arrays` with a `HostCopy`."""
        on_host = []
        for index in indices:
            if (y := arrays[index]) is None:
                on_host.append(index)
                continue
            extents, dtype, _, offset = self._buffers[index]
            source = CudaArray(self._context, area.address + offset, dtype, y.shape, extents)
            copy_array(y.address, y.extents, source)
        if on_host:
            start, stop = self._find_span(on_host)
            mirror = area.get_mirror(stop)
            area.download_range(start, stop)
        call_driver("cuStreamSynchronize", DEFAULT_STREAM)
        for index in on_host:
            shape = shapes[index - self._argument_count]
            arrays[index] = self._get_buffer_view(mirror, index, shape).copy().view(HostCopy)

    def _find_span(self, indices: Sequence[int]) -> tuple[int, int]:
        buffers = [self._buffers[index] for index in indices]
        return min([x.offset for x in buffers]), max([x.offset + x.byte_count for x in buffers])

    def _get_buffer_view(self, mirror: np.ndarray, index: int, shape: Shape) -> np.ndarray:
        extents, dtype, _, offset = self._buffers[index]
        padded = np.ndarray(extents, dtype, mirror, offset)
        return padded if shape == extents else padded[tuple(map(slice, shape))]

    def _launch_program(self, addresses: _Addresses, use_graph: bool) -> None:
        self._clock += 1
        if use_graph and (graph := self._graphs.get(addresses) or self._capture_graph(addresses)):
            self._last_uses[addresses] = self._clock
            graph.launch()
        else:
            call_driver("cuStreamSynchronize", DEFAULT_STREAM)
            graphs.run_without_capture(self._bind_executable(addresses))
            self._has_run = True

    def _capture_graph(self, addresses: _Addresses) -> graphs.Graph | None:
        if not self._has_run or self._capture_failures >= _MAX_CAPTURE_FAILURES:
            return None
        try:
            graph = graphs.capture_graph(self._context, self._bind_executable(addresses))
        except (errors.Error, jax.errors.JaxRuntimeError) as error:
            logger.warning("A program could not be captured as a CUDA graph: %s", error)
            self._capture_failures += 1
            return None
        if len(self._graphs) >= _MAX_GRAPHS:
            oldest = min(self._last_uses, key=self._last_uses.__getitem__)
            del self._graphs[oldest], self._last_uses[oldest]
        self._graphs[addresses] = graph
        self._call_counts.pop(addresses, None)
        return graph

    def _bind_executable(self, addresses: _Addresses) -> Callable[[], list[jax.Array]]:
        staging_address, *buffer_addresses = addresses
        arrays = [
            CudaArray(self._context, address or staging_address + offset, dtype, extents, extents)
            for address, (extents, dtype, _, offset) in zip(
                buffer_addresses, self._buffers, strict=True
            )
        ]
        arguments, outputs = arrays[: self._argument_count], arrays[self._argument_count :]
        return graphs.bind_buffers(
            self.executable,
            _drop_appended_arguments(arguments, self._appends),
            self._weights,
            outputs,
        )


def _plan_staging(
    argument_types: Sequence[_ArrayType],
    result_types: Sequence[_ArrayType],
    appends: Mapping[int, int],
) -> tuple[list[_Buffer], int]:
    """Returns the arguments' and the results' buffers, and the staging area's size.

    The arguments come first, in descending size, and the results follow in ascending size. So the
    small buffers, which usually go to or from the host, are adjacent, and one transfer covers them.
    An appended argument shares its result's buffer, and those come last.
    """
    argument_count = len(argument_types)
    types = [*argument_types, *result_types]
    shared = {argument: argument_count + result for result, argument in appends.items()}
    sizes = {
        index: math.prod(x.shape) * x.dtype.itemsize
        for index, x in enumerate(types)
        if x is not None
    }
    signs = [-1] * argument_count + [1] * len(result_types)
    order = sorted(sizes, key=lambda i: (i - argument_count in appends, signs[i] * sizes[i]))
    *offsets, total = itertools.accumulate(
        (-(-sizes[i] // ALIGNMENT) * ALIGNMENT for i in order), initial=0
    )
    buffers = {
        index: _Buffer(types[index].shape, types[index].dtype, sizes[index], offset)
        for index, offset in zip(order, offsets, strict=True)
    }
    return [buffers[shared.get(index, index)] for index in range(len(types))], total
