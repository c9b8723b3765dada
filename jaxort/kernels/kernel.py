"""A kernel: one JAX primitive, with a reference implementation and a fast one for each backend."""

import dataclasses
import functools
import logging
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from jaxort import jax_internals, pallas_cpu
from jaxort.jaxpr_rewriter import Operation
from jaxort.kernels.backends import Backend, Cpu, Gpu, KernelConfig, Tpu, UnsupportedError
from jaxort.kernels.batching import MappedArray, merge_mapped_axis
from jaxort.pallas_cpu import spans
from jaxort.shapes.dynamic_padder import DynamicPadder, register_padding_rule
from jaxort.typing import PyTree

logger = logging.getLogger(__name__)


type Implementation = Callable[..., PyTree]
type _Keywords = tuple[tuple[str, Hashable], ...]


def import_lazily(name: str) -> Implementation:
    """Returns `package.module:function`, imported when called. Pallas is slow to import."""
    return lambda *xs, **kw: pkgutil.resolve_name(f"{__package__}.{name}")(*xs, **kw)


def _raise_unsupported(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError("it has no implementation for this backend")


@dataclasses.dataclass(frozen=True)
class PaddingRule:
    """How a kernel handles padded arrays.

    Attributes:
        get_dynamic_sizes: Maps the arguments and keywords to a pytree of the sizes that the kernel
            needs at run time. It raises `NotImplementedError` if a required static size is dynamic.
        mask_padding: Maps those sizes, the arguments and the keywords to arguments whose padding
            cannot affect the result. A CPU implementation skips this, and takes `true_sizes`.
            It is None if the reference takes `true_sizes` too, to mask an intermediate result.
        allows_empty_operands: The CPU implementation is correct for an operand that is all padding.
    """

    get_dynamic_sizes: Implementation
    mask_padding: Implementation | None = lambda true_sizes, *arguments, **_: arguments
    allows_empty_operands: bool = False


KERNELS: dict[str, "Kernel"] = {}  # By the name of the primitive.
# The primitives besides matmuls whose results cost more to recompute than to save.
CONTRACTIONS: set[Primitive] = {lax.conv_general_dilated_p}


class KernelCall(NamedTuple):
    """A call of a kernel in a jaxpr. The leaves of `arguments` are the rewriter's values."""

    config: KernelConfig
    arguments: tuple[PyTree, ...]
    keywords: dict[str, Any]


class KernelPrimitive(Primitive):
    multiple_results = True

    def __init__(self, kernel: "Kernel") -> None:
        super().__init__(kernel.name)
        self.kernel = kernel


class Kernel:
    """A function of pytrees of arrays, and of hashable keywords.

    `reference(precision, ...)`, written in lax, defines its shapes, derivatives and batching. It
    also runs wherever `cpu(Cpu, ...)`, `gpu(Gpu, ...)` or `tpu(Tpu, ...)` raises
    `UnsupportedError`.

    `row_arguments` are the indices of the arguments whose leading axis is that of the one result.
    If there are any, the fast implementations also run under `vmap`. `has_slow_reference` means
    that on large operands, compiling `cpu` takes less time than the reference does in NumPy.
    `differentiable(config, ...)` is differentiated instead of the reference, unless it raises
    `UnsupportedError`.
    """

    def __init__(
        self,
        name: str,
        reference: Implementation,
        cpu: Implementation,
        gpu: Implementation = _raise_unsupported,
        tpu: Implementation = _raise_unsupported,
        *,
        padding: PaddingRule,
        row_arguments: tuple[int, ...] = (),
        has_slow_reference: bool = False,
        differentiable: Implementation = _raise_unsupported,
    ) -> None:
        self.name, self.reference, self.cpu, self.gpu, self.tpu = name, reference, cpu, gpu, tpu
        self.padding, self._row_arguments = padding, row_arguments
        self.has_slow_reference, self._differentiable = has_slow_reference, differentiable
        self._jitted_reference = jax.jit(self._run_masked_reference, static_argnums=(0, 1))
        KERNELS[name] = self
        self.primitive = KernelPrimitive(self)
        self.primitive.def_impl(
            lambda *xs, **p: _run_eagerly(self.primitive, tuple(p.items()), *xs)
        )
        self.primitive.def_abstract_eval(lambda *_, reference, **__: reference.out_avals)
        ad.primitive_jvps[self.primitive] = self._compute_jvp
        batching.primitive_batchers[self.primitive] = self._run_batched
        register_padding_rule(name)(self._run_padded)
        mlir.register_lowering(self.primitive, mlir.lower_fun(_run_reference))
        for platform, backend_type, implementation in (
            ("cpu", Cpu, cpu),
            ("cuda", Gpu, gpu),
            ("tpu", Tpu, tpu),
        ):
            lowering = functools.partial(self._lower_call, backend_type, implementation)
            mlir.register_lowering(self.primitive, lowering, platform=platform)

    def __call__(self, config: KernelConfig, *arguments: PyTree, **keywords: Hashable) -> PyTree:
        if config.kernels == "xla":
            return self.reference(config.precision, *arguments, **keywords)
        return self._bind_primitive(config, tuple(keywords.items()), None, arguments)

    def match_call(self, op: Operation | None) -> KernelCall | None:
        """Returns the arguments of `op`, if it is a call of this kernel."""
        if op is None or op.primitive is not self.primitive:
            return None
        _, arguments = op.params["tree"].unflatten(op.operands)
        return KernelCall(op.params["config"], arguments, dict(op.params["static"]))

    def _bind_primitive(
        self, config: KernelConfig, static: _Keywords, true_sizes: PyTree, arguments: PyTree
    ) -> PyTree:
        leaves, tree = jax.tree.flatten((true_sizes, arguments))
        traced = self._jitted_reference.trace(config.precision, static, true_sizes, arguments)
        results = self.primitive.bind(
            *leaves, reference=traced.jaxpr, tree=tree, static=static, config=config
        )
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

    def _run_masked_reference(
        self, precision: lax.Precision, static: _Keywords, true_sizes: PyTree, arguments: PyTree
    ) -> PyTree:
        arguments = self._mask_padding(static, true_sizes, spans.to_arrays(arguments))
        if true_sizes and self.padding.mask_padding is None:
            static += (("true_sizes", true_sizes),)
        return self.reference(precision, *arguments, **dict(static))

    def _mask_padding(self, static: _Keywords, true_sizes: PyTree, arguments: PyTree) -> PyTree:
        mask = self.padding.mask_padding
        return mask(true_sizes, *arguments, **dict(static)) if true_sizes and mask else arguments

    def _compute_jvp(
        self, primals: Sequence[Array], tangents: Sequence[Array | ad.Zero], **parameters: PyTree
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        active_indices = [
            i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)
        ]

        @functools.partial(jax.checkpoint, policy=_should_save_residual)
        def run_reference(*active_primals: Array) -> list[Array]:
            replacements = dict(zip(active_indices, active_primals, strict=True))
            leaves = [replacements.get(i, x) for i, x in enumerate(primals)]
            _, arguments = parameters["tree"].unflatten(leaves)
            try:
                return [
                    self._differentiable(
                        parameters["config"], *arguments, **dict(parameters["static"])
                    )
                ]
            except UnsupportedError:
                return _run_reference(*leaves, **parameters)

        results, result_tangents = jax.jvp(
            run_reference,
            [primals[i] for i in active_indices],
            [tangents[i] for i in active_indices],
        )
        equations = jax_internals.iter_leaf_equations(parameters["reference"])
        if any(_should_save_residual(eqn.primitive, **eqn.params) for eqn in equations):
            return results, result_tangents
        # The backward pass needs no residuals, so the fast implementation computes the results.
        return self.primitive.bind(*primals, **parameters), result_tangents

    def _run_batched(
        self, leaves: Sequence[Array], axes: Sequence[int | None], **parameters: PyTree
    ) -> tuple[list[Array], list[int]]:
        reference = parameters["reference"]
        true_sizes, arguments = parameters["tree"].unflatten(map(MappedArray, leaves, axes))
        if self._row_arguments and not true_sizes and all(x.size for x in leaves):
            shape = reference.out_avals[0].shape
            batch_size = next(
                x.shape[i] for x, i in zip(leaves, axes, strict=True) if i is not None
            )
            if merged := merge_mapped_axis(arguments, self._row_arguments, batch_size, shape):
                y = self._bind_primitive(
                    parameters["config"], parameters["static"], None, tuple(merged)
                )
                return [y.reshape(batch_size, *shape)], [0]
        results = jax.vmap(jaxpr_as_fun(reference), tuple(axes))(*leaves)
        return results, [0] * len(results)

    def _run_padded(self, padder: DynamicPadder, eqn: JaxprEqn, *leaves: Array) -> list[Array]:
        tree, static = eqn.params["tree"], eqn.params["static"]
        types = list(map(padder.get_type, eqn.invars))
        try:
            dynamic_sizes = self.padding.get_dynamic_sizes(
                *tree.unflatten(types)[1], **dict(static)
            )
            true_sizes = jax.tree.map(
                lambda size: padder.compute_dynamic_sizes([size])[0], dynamic_sizes
            )
            arguments = tree.unflatten(leaves)[1]
            return jax.tree.leaves(
                self._bind_primitive(eqn.params["config"], static, true_sizes, arguments)
            )
        # Sizes that only a guard makes equal may be padded differently, and fail to broadcast.
        except (NotImplementedError, TypeError, ValueError) as reason:
            logger.debug("%s falls back to XLA: %s", self.name, reason)
            return padder.run(eqn.params["reference"], *leaves)

    def _lower_call(
        self,
        backend_type: type[Backend],
        implementation: Implementation,
        context: mlir.LoweringRuleContext,
        *operands: ir.Value,
        **parameters: PyTree,
    ) -> Sequence[ir.Value]:
        def run_implementation(*leaves: Array) -> Sequence[Array]:
            static, (true_sizes, arguments) = (
                parameters["static"],
                parameters["tree"].unflatten(leaves),
            )
            try:
                _check_arrays(context)
                backend = backend_type.from_lowering_context(context, parameters["config"])
                if isinstance(backend, Cpu) and spans.contains_span(arguments):
                    backend = dataclasses.replace(backend, defers_calls=True)
                    return spans.call_with_spans(
                        lambda arrays: implementation(backend, *arrays, **dict(static)), arguments
                    )
                arguments = spans.to_arrays(arguments)
                if true_sizes and backend_type is Cpu:
                    static += (("true_sizes", true_sizes),)
                else:
                    arguments = self._mask_padding(static, true_sizes, arguments)
                return jax.tree.leaves(implementation(backend, *arguments, **dict(static)))
            except UnsupportedError as reason:
                logger.debug("%s falls back to XLA: %s", self.name, reason)
                return _run_reference(*leaves, **parameters)

        with jax_internals.disable_manual_axis_checks():
            return mlir.lower_fun(run_implementation)(context, *operands)


def _check_arrays(context: mlir.LoweringRuleContext) -> None:
    if jax_internals.can_be_partitioned(context):
        raise UnsupportedError("XLA may partition its arrays over devices")
    avals: list[Any] = [*context.avals_in, *context.avals_out]
    for x in avals:
        if not all(isinstance(n, int) for n in x.shape):
            raise UnsupportedError("a size is symbolic")
        if not 0 < x.size <= pallas_cpu.MAX_ARRAY_SIZE:
            raise UnsupportedError(f"an array has {x.size} elements")


def _run_reference(*leaves: Array, reference: Jaxpr, **_: object) -> list[Array]:
    return jaxpr_as_fun(reference)(*leaves)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_eagerly(primitive: Primitive, parameters: _Keywords, *leaves: Array) -> list[Array]:
    return primitive.bind(*leaves, **dict(parameters))


def _should_save_residual(primitive: Primitive, *_: object, **parameters: PyTree) -> bool:
    """The checkpoint policy. Only contractions with weights cost more to recompute than to save."""
    if primitive is lax.dot_general_p:
        return not parameters["dimension_numbers"][1][0]
    return primitive in CONTRACTIONS
