"""Runs a kernel as compiled code once there is some that fits, and until then as its reference.

A variant of a kernel is compiled for a capacity: a value of each symbol well above the present
one. It takes arrays padded to that capacity and the true sizes, and skips the padding.
"""

import dataclasses
import logging
import math
import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxort import host_resources, jax_internals, pallas_cpu
from jaxort.interpreter import compile_thread
from jaxort.interpreter.control_flow import FRAME_RULES
from jaxort.interpreter.function import Frame, Function
from jaxort.interpreter.translation import Translator
from jaxort.kernels.backends import Cpu, KernelConfig
from jaxort.kernels.kernel import Kernel
from jaxort.shapes import sizes
from jaxort.shapes.equivalence import SizeEquivalence
from jaxort.shapes.polynomials import Polynomial
from jaxort.shapes.sizes import ShapeEnv, Symbol
from jaxort.typing import PyTree

logger = logging.getLogger(__name__)

# A kernel is compiled once its reference has taken this long: about half of what that costs.
COMPILE_THRESHOLD_SECONDS = 0.03
_HEADROOM = 4  # A capacity is at least this many times the size that it was chosen for.
_MIN_CAPACITY = 8
_MAX_SLOW_REFERENCE_BYTES = 128 * 1024
_GEMV_SAVING = 0.5  # The share of its time that a kernel for sizes of 1 is assumed to save.
# Padding takes only address space, but Linux refuses a mapping that is larger than the memory.
_MAX_MEMORY_SHARE = 1 / 8

type SymbolicShape = Sequence[Polynomial]


class _ArrayType(NamedTuple):
    shape: SymbolicShape
    dtype: np.dtype


class _Variant(NamedTuple):
    """
    Attributes:
        padded_shapes: The index and the padded shape of each operand whose shape is symbolic.
        size: The number of elements in those padded shapes.
        function: Takes the true sizes, and then the padded operands.
        kernels: Keeps the machine code loaded.
    """

    padded_shapes: Sequence[tuple[int, tuple[int, ...]]]
    size: int
    function: Function
    kernels: Sequence[pallas_cpu.LoadedKernel]


class _CallPlan(NamedTuple):
    """How to run the calls on `operand_shapes`, for as long as the kernel has just `variants`."""

    variants: Sequence[_Variant]
    operand_shapes: list[tuple[int, ...]]
    variant: _Variant | None
    padded_shapes: Sequence[tuple[int, tuple[int, ...]]]
    true_sizes: Sequence[Any]
    result_slices: Sequence[tuple[slice, ...]]
    is_empty: bool
    needs_gemv: bool


class Capacities:
    """The capacity of each symbol. A program's kernels share it, so that their paddings match."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._symbols = symbols
        self._capacities: dict[int, int] = {}

    def reserve_values(self, frame: Frame, *, with_headroom: bool) -> Frame:
        """Returns a frame in which each free symbol is at least as large as in `frame`."""
        values: list[int | None] = []
        for index, (symbol, value) in enumerate(zip(self._symbols, frame.values, strict=True)):
            if symbol.function is not None:
                values.append(None)
            elif value is None or value < 0:
                values.append(value or 0)
            elif not with_headroom:
                values.append(_round_up(value))
            else:
                if self._capacities.get(index, -1) < value:
                    self._capacities[index] = max(_round_up(_HEADROOM * value), _MIN_CAPACITY)
                values.append(self._capacities[index])
        return dataclasses.replace(frame, values=values)


def _round_up(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@dataclasses.dataclass(eq=False)
class KernelDispatcher:
    """All the calls of a kernel that have the same parameters and symbolic types.

    Attributes:
        tree: Unflattens the operands to the kernel's true sizes, which are None, and arguments.
        true_sizes: The sizes that the CPU implementation takes: ints, or indices into `dynamic`.
        variants: In order of size.
        priority: The time that another variant would have saved since the last was compiled.
        request: The sizes and the headroom of the variant that is to be compiled next.
        has_tight_variant: Whether a variant was compiled for sizes of 1. There is at most one.
        last_call: The plan of the last call, which a model's other layers reuse.
    """

    kernel: Kernel
    config: KernelConfig
    tree: jax.tree_util.PyTreeDef
    keywords: dict[str, Any]
    operand_types: Sequence[_ArrayType]
    result_types: Sequence[_ArrayType]
    true_sizes: PyTree
    dynamic_sizes: Sequence[Polynomial]
    reference: Function
    capacities: Capacities
    variants: Sequence[_Variant] = ()
    priority: float = 0.0
    request: tuple[Frame, int] | None = None
    has_failed: bool = False
    has_tight_variant: bool = False
    last_call: _CallPlan | None = None

    def __call__(self, frame: Frame, *operands: np.ndarray) -> list[np.ndarray]:
        start_time, call = time.perf_counter(), self.last_call
        if (
            call is None
            or call.variants is not self.variants
            or call.operand_shapes != [x.shape for x in operands]
        ):
            call = self.last_call = self._plan_call(frame, operands)
            if not (call.variant or call.is_empty) and self._should_compile_now(operands):
                self._add_variant(frame, _HEADROOM)
                call = self.last_call = self._plan_call(frame, operands)
        if call.variant:
            results = _run_variant(call, call.variant, frame, list(operands))
            if call.needs_gemv:
                self._add_cost(frame, _GEMV_SAVING * (time.perf_counter() - start_time), 1)
            return results
        results = self.reference(frame, *operands)
        if not call.is_empty:
            seconds = time.perf_counter() - start_time
            frame.kernel_seconds += seconds * (not self.has_failed)
            self._add_cost(frame, seconds, _HEADROOM)
        return results

    def _plan_call(self, frame: Frame, operands: Sequence[np.ndarray]) -> _CallPlan:
        variants = self.variants  # The compile thread may replace it.
        shapes = [tuple(map(frame.evaluate_size, shape)) for shape, _ in self.result_types]
        allows_empty = self.kernel.padding.allows_empty_operands
        is_empty = not all(map(all, shapes)) or not (allows_empty or all(x.size for x in operands))
        variant = None if is_empty else _find_variant(variants, operands)
        padded_shapes = variant.padded_shapes if variant else ()
        padded_shapes = [(i, shape) for i, shape in padded_shapes if operands[i].shape != shape]
        true_sizes = [np.int32(frame.evaluate_size(n)) for n in self.dynamic_sizes]
        # A decoder's single tokens need other code than its prompts: a GEMV, not a GEMM.
        needs_gemv = bool(padded_shapes) and set(true_sizes) == {1} and not self.has_tight_variant
        return _CallPlan(
            variants,
            [x.shape for x in operands],
            variant,
            padded_shapes,
            true_sizes,
            [tuple(map(slice, shape)) for shape in shapes],
            is_empty,
            needs_gemv,
        )

    def _should_compile_now(self, operands: Sequence[np.ndarray]) -> bool:
        is_large = sum(x.nbytes for x in operands) > _MAX_SLOW_REFERENCE_BYTES
        return self.kernel.has_slow_reference and is_large and not self.has_failed

    def _add_cost(self, frame: Frame, seconds: float, headroom: int) -> None:
        """Requests a variant with `headroom` once the time that it would have saved is enough."""
        self.priority += seconds
        if self.priority > COMPILE_THRESHOLD_SECONDS and self.request is None:
            self.request = dataclasses.replace(frame, values=list(frame.values)), headroom
            compile_thread.submit_task(self)

    def compile_variant(self) -> None:
        """Compiles for `request`. After a failure that stays set, so nothing is retried."""
        assert self.request is not None
        if self._add_variant(*self.request):
            self.priority, self.request = 0.0, None

    def _add_variant(self, frame: Frame, headroom: int) -> bool:
        """Returns whether the compilation succeeded."""
        is_tight = headroom == 1
        try:
            shapes = self._choose_shapes(frame, headroom)
            types = zip(shapes, (*self.operand_types, *self.result_types), strict=True)
            max_bytes = min(_MAX_MEMORY_SHARE * host_resources.get_host_memory_bytes(), 2**32)
            if any(math.prod(n) * x.dtype.itemsize >= max_bytes for n, x in types):
                shapes = self._choose_shapes(frame, headroom := 1)
            variant = self._build_variant(shapes[: len(self.operand_types)], headroom)
        except Exception as error:
            logger.debug("%s keeps its reference implementation: %r", self.kernel.name, error)
            self.has_failed = True
            return False
        self.has_tight_variant |= is_tight
        self.variants = sorted([*self.variants, variant], key=lambda variant: variant.size)
        return True

    def _choose_shapes(self, frame: Frame, headroom: int) -> list[tuple[int, ...]]:
        """Returns the padded shapes of the operands and the results."""
        capacity = self.capacities.reserve_values(frame, with_headroom=headroom > 1)
        return [
            tuple(max(capacity.evaluate_size(n), frame.evaluate_size(n)) for n in shape)
            for shape, _ in (*self.operand_types, *self.result_types)
        ]

    def _build_variant(self, shapes: Sequence[tuple[int, ...]], headroom: int) -> _Variant:
        cpu = dataclasses.replace(Cpu.from_config(self.config), is_forced=True, headroom=headroom)

        def run_kernel(dynamic: Sequence[jax.Array], leaves: Sequence[jax.Array]) -> PyTree:
            keywords = self.keywords
            if dynamic:
                true_sizes = jax.tree.map(dynamic.__getitem__, self.true_sizes)
                keywords = keywords | {"true_sizes": true_sizes}
            _, arguments = self.tree.unflatten(leaves)
            return self.kernel.cpu(cpu, *arguments, **keywords)

        pairs = list(zip(shapes, self.operand_types, strict=True))
        with jax_internals.use_default_config(), pallas_cpu.collect_kernels() as kernels:
            jaxpr = jax.make_jaxpr(run_kernel)(
                [jax.ShapeDtypeStruct((), np.int32) for _ in self.dynamic_sizes],
                [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in pairs],
            )
            function = Translator(FRAME_RULES | {"ffi_call": _translate_ffi_call}).translate_jaxpr(
                jaxpr
            )
        padded_shapes = [(i, shape) for i, (shape, x) in enumerate(pairs) if _is_symbolic(x.shape)]
        size = sum(math.prod(shape) for _, shape in padded_shapes)
        return _Variant(padded_shapes, size, function, kernels)


def _find_variant(variants: Sequence[_Variant], operands: Sequence[np.ndarray]) -> _Variant | None:
    for variant in variants:
        padded_shapes = variant.padded_shapes
        if all(all(map(operator.le, operands[i].shape, shape)) for i, shape in padded_shapes):
            return variant
    return None


def _run_variant(
    call: _CallPlan, variant: _Variant, frame: Frame, operands: list[np.ndarray]
) -> list[np.ndarray]:
    for index, shape in call.padded_shapes:
        operands[index] = frame.pool.pad_array(operands[index], shape)
    results = variant.function(frame, *call.true_sizes, *operands)
    return [y[index] for y, index in zip(results, call.result_slices, strict=True)]


def _is_symbolic(shape: SymbolicShape) -> bool:
    return any(monomial for terms in shape for monomial, _ in terms)


def _translate_ffi_call(_: Translator, eqn: JaxprEqn) -> Callable[..., list[np.ndarray]]:
    key = int(dict(eqn.params["attributes"])["kernel"])
    types = [(aval.shape, aval.dtype) for aval in eqn.params["result_avals"]]

    def call_kernel(frame: Frame, *operands: np.ndarray) -> list[np.ndarray]:
        results = [frame.pool.allocate(*result_type) for result_type in types]
        start_time = time.perf_counter()
        pallas_cpu.run_kernel(key, [*map(np.ascontiguousarray, operands), *results])
        frame.kernel_seconds += time.perf_counter() - start_time
        return results

    return call_kernel


class KernelTranslator:
    """The frame rule for the kernels of one trace."""

    def __init__(self, shape_env: ShapeEnv) -> None:
        self._equivalence, self._capacities = (
            SizeEquivalence(shape_env),
            Capacities(shape_env.symbols),
        )
        self._calls: dict[Function, KernelDispatcher | Function] = {}

    def __call__(self, translator: Translator, eqn: JaxprEqn) -> KernelDispatcher | Function:
        reference = translator.translate_jaxpr(eqn.params["reference"])
        if reference not in self._calls:
            try:
                self._calls[reference] = self._create_call(eqn, reference)
            except NotImplementedError:
                self._calls[reference] = reference
        return self._calls[reference]

    def _create_call(self, eqn: Any, reference: Function) -> KernelDispatcher:  # noqa: ANN401
        """Raises `NotImplementedError` if the CPU implementation cannot skip the padding."""
        kernel, tree, keywords = (
            eqn.primitive.kernel,
            eqn.params["tree"],
            dict(eqn.params["static"]),
        )
        operands, results = (
            [
                jax.ShapeDtypeStruct(
                    tuple(map(self._equivalence.get_representative, atom.aval.shape)),
                    atom.aval.dtype,
                )
                for atom in atoms
            ]
            for atoms in (eqn.invars, eqn.outvars)
        )
        dynamic_sizes: list[Polynomial] = []

        def add_size(size: sizes.Dim) -> int | None:
            if isinstance(size, int):
                return None
            dynamic_sizes.append(size.terms)
            return len(dynamic_sizes) - 1

        true_sizes = None
        if sizes.has_symbolic_size(n for x in (*operands, *results) for n in x.shape):
            _, arguments = tree.unflatten(operands)
            true_sizes = jax.tree.map(
                add_size, kernel.padding.get_dynamic_sizes(*arguments, **keywords)
            )
            if not dynamic_sizes and any(sizes.has_symbolic_size(y.shape) for y in results):
                raise NotImplementedError(f"{kernel.name} would compute all of its padding")
        operand_types, result_types = (
            [_ArrayType(list(map(sizes.get_terms, x.shape)), x.dtype) for x in types]
            for types in (operands, results)
        )
        return KernelDispatcher(
            kernel,
            eqn.params["config"],
            tree,
            keywords,
            operand_types,
            result_types,
            true_sizes,
            dynamic_sizes,
            reference,
            self._capacities,
        )
