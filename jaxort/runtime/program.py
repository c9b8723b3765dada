"""A compiled stage, and the padding and cropping around a call of it."""

import dataclasses
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxort import pallas_cpu
from jaxort.cuda import dlpack, graphs
from jaxort.cuda.arrays import CudaArray
from jaxort.cuda.launcher import Launcher
from jaxort.ops import checks
from jaxort.runtime import executables, zero_copy
from jaxort.runtime.devices import Devices, put_sharded
from jaxort.runtime.support_code import SupportCode
from jaxort.shapes import arrays, dynamic_padder, padding, polynomials, sizes
from jaxort.shapes.constraints import ShapeConstraints
from jaxort.shapes.polynomials import Polynomial
from jaxort.shapes.sizes import Dim
from jaxort.typing import Array


class StaticResult(NamedTuple):
    """A result that the host computes: a sample, and its symbolic elements by flat index."""

    sample: np.ndarray
    symbolic: dict[int, Polynomial]

    def evaluate(self, symbol_values: Sequence[Any]) -> np.ndarray:
        x = self.sample.copy()
        for index, terms in self.symbolic.items():
            x.flat[index] = polynomials.evaluate_polynomial(terms, symbol_values)
        return x


def make_static_result(x: np.ndarray) -> StaticResult:
    symbolic = {i: n.terms for i, n in enumerate(x.flat) if isinstance(n, sizes.SymbolicSize)}
    return StaticResult(arrays.resolve_sizes(x, sizes.get_hint), symbolic)


@dataclasses.dataclass(frozen=True)
class ProgramSpec:
    """What is needed to select a program, to pad its arguments and to crop its results.

    Attributes:
        constraints: The sizes that the program supports.
        sample_sizes: The sizes of the call that it was compiled for.
        padded_shapes: The shapes that the arguments are padded to.
        zero_copy_indices: The indices of the arguments that are passed as spans.
        result_shapes: The shapes of the results, without padding.
        static_results: The results that the host computes from the sizes.
    """

    constraints: ShapeConstraints
    sample_sizes: tuple[int, ...]
    padded_shapes: Sequence[tuple[int, ...]]
    zero_copy_indices: Sequence[int]
    result_shapes: Sequence[tuple[Polynomial, ...]]
    static_results: Sequence[StaticResult]

    @classmethod
    def from_trace(
        cls,
        constraints: ShapeConstraints,
        sample_sizes: tuple[int, ...],
        padded_shapes: Sequence[tuple[int, ...]],
        zero_copy_indices: Sequence[int],
        shapes: Sequence[Sequence[Dim]],
        static_results: Sequence[np.ndarray],
    ) -> "ProgramSpec":
        result_shapes = [tuple(map(sizes.get_terms, shape)) for shape in shapes]
        templates = list(map(make_static_result, static_results))
        return cls(
            constraints, sample_sizes, padded_shapes, zero_copy_indices, result_shapes, templates
        )


class PendingSearch(NamedTuple):
    """The inputs of autotuning."""

    module: bytes  # StableHLO bytecode.
    options: Mapping[str, Any]
    executable: bytes = b""  # The serialized untuned executable, if it was loaded from disk.


@dataclasses.dataclass(frozen=True)
class CudaGraphSpec:
    """The parameters of a program that a `Launcher` runs as a CUDA graph.

    Attributes:
        appends: Maps the index of a result to that of the argument which it extends in place.
    """

    appends: Mapping[int, int]


@dataclasses.dataclass(eq=False)
class Program:
    """An executable, with the CPU kernels that it calls and the messages of its value checks.

    Attributes:
        cuda_graph: None if the executable runs through PJRT, and not as a CUDA graph.
        support_code: None unless the program is for a CPU that keeps subnormals.
        pending_search: None unless autotuning is still to replace the executable.
        image: The serialized CPU executable, if it was deserialized, which XLA cannot reverse.
        is_serializable: False if the executable was deserialized, and `image` was not kept.
    """

    spec: ProgramSpec
    executable: jax.stages.Compiled
    kernels: Sequence[pallas_cpu.LoadedKernel]
    messages: Sequence[checks.Message]
    cuda_graph: CudaGraphSpec | None = None
    pending_search: PendingSearch | None = None
    launcher: Launcher | None = None
    last_used: int = 0
    image: bytes | None = None
    is_serializable: bool = True
    support_code: SupportCode | None = None

    def to_bytes(self, executable: bytes | None = None) -> bytes:
        """Returns the program as bytes. `executable` avoids serializing the executable again."""
        executable = executable or self.image or executables.serialize_compiled(self.executable)
        fields = executable, self.kernels, self.messages, self.cuda_graph, self.pending_search
        # Unpickling a kernel loads it, which needs the support code.
        return pickle.dumps((self.support_code, pickle.dumps(fields)))

    @classmethod
    def from_bytes(cls, spec: ProgramSpec, content: bytes, devices: Devices) -> "Program":
        support_code, fields = pickle.loads(content)
        if support_code:
            support_code.install(devices.local_device)
        image, kernels, messages, cuda_graph, search = pickle.loads(fields)
        executable = executables.deserialize_compiled(image, get_device(devices, cuda_graph))
        search = search and search._replace(executable=image)
        image = image if devices.is_cpu else None
        return cls(
            spec,
            executable,
            kernels,
            messages,
            cuda_graph,
            search,
            image=image,
            support_code=support_code,
        )

    def bind_symbols(self, symbol_values: Sequence[Any]) -> "BoundProgram":
        """Binds the program to `symbol_values`, which determine its results' shapes."""
        spec = self.spec
        static_results = [x.evaluate(symbol_values) for x in spec.static_results]
        if not spec.constraints.symbols:
            return BoundProgram(self, (), None, static_results)
        evaluated = {
            p: polynomials.evaluate_polynomial(p, symbol_values)
            for p in {p for s in spec.result_shapes for p in s}
        }
        shapes = [tuple(evaluated[p] for p in shape) for shape in spec.result_shapes]
        return BoundProgram(
            self,
            dynamic_padder.pack_symbol_values(spec.constraints, symbol_values),
            shapes,
            static_results,
        )


class BoundProgram(NamedTuple):
    """A program that is bound to the sizes of one call."""

    program: Program
    size_vectors: Sequence[np.ndarray]
    result_shapes: Sequence[tuple[int, ...]] | None  # The true shapes, or None if unpadded.
    static_results: Sequence[np.ndarray]

    def run(
        self,
        arguments: list[Any],
        weights: list[Any],
        devices: Devices,
        fetched: Collection[int] = (),
        destinations: Mapping[int, Any] = {},
        *,
        is_profiled: bool = False,
    ) -> list[Any]:
        """Runs the program, raises if one of its value checks fails, and returns its results.

        The `fetched` results are copied to the host along with the check status, so that one wait
        covers both. `destinations` has the arrays that the caller will copy results to, by index.
        If all results fit, a `CudaArray` destination may be written here, and is then returned as
        the result.
        """
        program = self.program
        if program.cuda_graph is not None:
            return self._launch_graph(
                arguments, weights, devices, fetched, destinations, is_profiled
            )
        if devices.context:
            pairs = zip(arguments, program.spec.padded_shapes, strict=True)
            arguments = [
                _to_jax_argument(x, padded_shape, devices.local_device) for x, padded_shape in pairs
            ]
        arguments = padding.pad_arrays(arguments, program.spec.padded_shapes)
        for index in program.spec.zero_copy_indices:
            arguments[index] = zero_copy.to_span(arguments[index])
        if devices.is_multi_device:
            arguments = [put_sharded(x, devices.get_argument_sharding(x.shape)) for x in arguments]
        results = program.executable(arguments, weights, *self.size_vectors)
        for index in fetched:
            results[index].copy_to_host_async()
        if results and devices.is_cpu:
            # The kernels' code must outlive the run, and the process aborts if NumPy reads the
            # result of a failed run.
            results[-1].block_until_ready()
        if program.messages:
            checks.raise_for_status(results.pop(), program.messages)
        if self.result_shapes is None:
            return results
        pairs = zip(results, self.result_shapes, strict=True)
        return [x if x.shape == shape else padding.PaddedArray(x, shape) for x, shape in pairs]

    def _launch_graph(
        self,
        arguments: list[Any],
        weights: list[Any],
        devices: Devices,
        fetched: Collection[int],
        destinations: Mapping[int, Any],
        is_profiled: bool,
    ) -> list[Any]:
        program, context = self.program, devices.context
        assert context and program.cuda_graph is not None
        launcher, executable = program.launcher, program.executable
        if launcher is None or launcher.executable is not executable:
            appends = program.cuda_graph.appends
            launcher = program.launcher = Launcher(context, executable, weights, appends)
        arguments = [
            x
            if isinstance(x, CudaArray | np.ndarray | np.generic)
            else dlpack.import_result(context, x)
            for x in arguments
        ]
        shapes = self.result_shapes or ()
        if program.messages:
            fetched = {*fetched, len(program.spec.result_shapes)}
        results = launcher.run(
            [*arguments, *self.size_vectors],
            shapes,
            fetched,
            destinations,
            use_graph=not is_profiled,
        )
        if program.messages:
            checks.raise_for_status(results.pop(), program.messages)
        return results


def get_device(devices: Devices, cuda_graph: CudaGraphSpec | None) -> jax.Device:
    """Returns the device to compile for. CUDA graphs use the private PJRT client's device."""
    return (
        devices.local_device if cuda_graph is None else graphs.get_private_device(devices.context)
    )


def _to_jax_argument[T](x: T, padded_shape: tuple[int, ...], device: jax.Device) -> T | Array:
    if not isinstance(x, CudaArray):
        return x
    if x.dtype not in dlpack.TYPE_CODES:
        return np.asarray(x)
    return dlpack.view_in_jax(x.copy(padded_shape), device)
