"""A node as a callable step, which holds no reference to the model."""

import collections
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Mapping, MutableMapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxort import errors, limits
from jaxort.data_types import DataType
from jaxort.graph.elementwise_chain import ElementwiseChain
from jaxort.graph.host_values import SHAPE_QUERY_OP_TYPES
from jaxort.kernels.epilogue import Epilogue
from jaxort.lowering import size_arithmetic
from jaxort.ops import common, rng
from jaxort.ops.context import LoweringContext
from jaxort.ops.registry import Operator
from jaxort.ops.standard.control_flow import Body
from jaxort.shapes import arrays, sizes
from jaxort.shapes.arrays import SizeArray
from jaxort.shapes.sizes import UnprovableError
from jaxort.typing import Array, PyTree

Slot = int  # The key of a value in a run's environment.
RNG_STATE_SLOT: Slot = -1  # The slot of the random operators' state.


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    name: str
    op_type: str
    label: str
    operator: Operator
    attributes: Mapping[str, Any]
    inputs: tuple[Slot | None, ...]  # The epilogue's operands come last.
    outputs: tuple[Slot, ...]
    epilogue: ElementwiseChain | None
    on_host: bool
    subgraphs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fused_node_names: tuple[str, ...] = ()  # The names of the epilogue's nodes.

    def run(
        self,
        inputs: Sequence[Any],
        context: LoweringContext,
        *,
        prefer_numpy: bool = False,
        **extra_keywords: Array | Body,
    ) -> Sequence[Any]:
        """Calls the operator on `inputs`, and returns its results.

        A host step, or any step with `prefer_numpy`, runs in NumPy if its operator supports that
        and no input is a tracer. `extra_keywords` holds the RNG state, or the subgraphs' bodies.
        """
        operator = self.operator
        accepts_strings = (
            operator.numpy or operator.host_only or operator.is_custom or self.subgraphs
        )
        if not accepts_strings and _has_strings(inputs[:1]):
            return self._run_on_string_codes(inputs, context)
        is_numpy_step = operator.host_only or (operator.numpy and (self.on_host or prefer_numpy))
        is_shape_query = operator.numpy and operator.name in SHAPE_QUERY_OP_TYPES
        is_traced = not is_shape_query and any(map(_is_traced, inputs))
        xp = np if is_numpy_step and not self.epilogue and not is_traced else jnp
        if context.shape_env:
            context.shape_env.current_node = self.label

        try:
            if is_traced:
                self._check_traceable(inputs, is_numpy_step)
            arguments = (
                inputs if is_shape_query or self.subgraphs else self._convert_inputs(inputs, xp)
            )
            keywords = self._collect_keywords(context, xp) | extra_keywords
            if self.epilogue:
                arguments, keywords["epilogue"] = _bind_epilogue(self.epilogue, arguments, context)
            results = self._call_operator(arguments, keywords, xp, is_shape_query)
            # A caller's own program may be sharded, so one device's memory does not limit it.
            if not is_traced or context.collector:
                _check_sizes(results)
            return self._convert_results(results, xp, extra_keywords)
        except (common.NeedsHostError, UnprovableError):
            raise
        except Exception as error:
            self._raise_node_error(error, inputs)

    def _run_on_string_codes(
        self, inputs: Sequence[Any], context: LoweringContext
    ) -> Sequence[Any]:
        """Runs a JAX-only operator on integer codes for strings, which it can only move."""
        codes = collections.defaultdict(itertools.count(1).__next__, {"": 0})
        encode = np.vectorize(codes.__getitem__, [np.int32])
        result, *other_results = self.run(
            [encode(x) if _has_strings([x]) else x for x in inputs], context
        )
        return np.array(list(codes), object)[np.asarray(result), ...], *other_results

    def _convert_inputs(self, inputs: Sequence[Any], xp: ModuleType) -> list[Any]:
        """Moves each input to the host or the device, wherever the operator reads it."""
        operator, arguments = self.operator, []
        for index, x in enumerate(inputs):
            is_shape_operand = index in operator.host_indices
            if is_shape_operand and isinstance(x, jax.core.Tracer):
                raise self._make_tracer_error(
                    f"its input {operator.input_names[index]!r} decides a shape"
                )
            if x is None or isinstance(x, list | dict):
                arguments.append(x)
            elif xp is np or is_shape_operand:
                arguments.append(np.asanyarray(x))
            elif index in operator.static_indices and not isinstance(x, SizeArray):
                arguments.append(x)
            else:
                arguments.append(jax.tree.map(common.ensure_jax_array, x))
        return arguments

    def _collect_keywords(self, context: LoweringContext, xp: ModuleType) -> dict[str, object]:
        """Returns the node's attributes, and the reserved keywords that the operator takes."""
        operator = self.operator
        reserved = {"config": context.config, "outputs": len(self.outputs), "xp": xp}
        keywords = {name: value for name, value in reserved.items() if operator.has_keyword(name)}
        if operator.has_keyword("context"):
            keywords["context"] = dataclasses.replace(context, node=self.label)
        keywords.update(self.attributes)
        return keywords

    def _call_operator(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, object],
        xp: ModuleType,
        is_shape_query: bool,
    ) -> Sequence[Any]:
        with np.errstate(all="ignore") if xp is np else jax.named_scope(self.name):
            if xp is np and not is_shape_query and any(isinstance(x, SizeArray) for x in arguments):
                results = size_arithmetic.evaluate_operator(self.operator, arguments, keywords)
            else:
                results = self.operator(*arguments, **keywords)
        if len(results) < len(self.outputs):
            raise ValueError(f"it has {len(self.outputs)} outputs, but computes {len(results)}")
        return results

    def _convert_results(
        self, results: Sequence[Any], xp: ModuleType, extra_keywords: Mapping[str, Any]
    ) -> Sequence[Any]:
        """Converts the results to arrays of `xp`, unless the operator or a body ran on the host."""
        if self.subgraphs and any(
            body.on_host for body in map(extra_keywords.get, self.subgraphs) if body
        ):
            return results
        if xp is np:
            return [
                y if _is_numpy_sequence(y) else common.map_tensors(_to_numpy, y) for y in results
            ]
        return (
            results if self.operator.host_only else jax.tree.map(common.ensure_jax_array, results)
        )

    def _check_traceable(self, inputs: Sequence[Any], is_numpy_step: bool) -> None:
        if is_numpy_step and (self.operator.speculative or not self.operator.numpy):
            raise self._make_tracer_error(
                "it runs in NumPy, because XLA does not support its sizes or types"
            )
        casts_to_string = self.operator.numpy and self.attributes.get("to") == DataType.STRING
        if casts_to_string or _has_strings(inputs):
            raise self._make_tracer_error("it handles strings")

    def _make_tracer_error(self, cause: str) -> errors.Error:
        return errors.NotImplemented(
            f"{self.label}: {cause}, but is given a traced value. Pass that value's source as a "
            "NumPy array, call the model outside jax.jit, or load it with earlier `outputs`."
        )

    def _raise_node_error(self, error: Exception, inputs: Sequence[Any]) -> NoReturn:
        """Raises `error` as one of jaxort's errors, with the node's label.

        If an input has symbolic sizes, it raises `UnprovableError`, so that they get specialized.
        """
        tensors = [x for x in inputs if hasattr(x, "shape")]
        if symbolic_sizes := [size for x in tensors for size in arrays.find_symbolic_sizes(x)]:
            raise UnprovableError(f"{self.label} needs it: {error}", symbolic_sizes) from error
        if isinstance(error, common.NarrowingError):
            raise errors.InvalidArgument(f"{self.label}: {error}") from None
        if isinstance(error, errors.Error):
            raise error
        error_type = (
            errors.NotImplemented if isinstance(error, NotImplementedError) else errors.Fail
        )
        input_types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in tensors)
        raise error_type(f"{self.label} failed on inputs {input_types}: {error}") from error


def _bind_epilogue(
    chain: ElementwiseChain, arguments: Sequence[Any], context: LoweringContext
) -> tuple[Sequence[Any], Epilogue]:
    """Returns the operator's own arguments, and an epilogue that holds the remaining ones."""
    split = len(arguments) - chain.operand_count
    return arguments[:split], Epilogue.from_function(context.make_stage(chain), *arguments[split:])


_to_numpy = functools.partial(jax.tree.map, np.asanyarray)  # Packed weights have several arrays.


def _check_sizes(results: Sequence[Any]) -> None:
    for y in results:
        if isinstance(y, np.ndarray | jax.Array):
            shape = [sizes.get_hint(n) or 0 for n in y.shape]
            limits.check_tensor_size(shape, y.dtype.itemsize)
        if isinstance(y, jax.Array) and not isinstance(y, jax.core.Tracer):
            y.block_until_ready()  # The process aborts if NumPy reads a failed result.


def _is_traced(x: object) -> bool:
    if isinstance(x, list):
        return not _is_numpy_sequence(x) and any(map(_is_traced, x))
    return isinstance(x, jax.core.Tracer)


def _is_numpy_sequence(x: object) -> bool:
    """This runs no Python code for each item, since a loop may pass a long sequence each time."""
    return isinstance(x, list) and set(map(type, x)) <= {np.ndarray}


def _has_strings(inputs: Sequence[Any]) -> bool:
    return any(type(x) is np.ndarray and x.dtype == object for x in inputs)


def run_steps(
    steps: Sequence[Step],
    values: MutableMapping[Slot, PyTree],
    context: LoweringContext,
    *,
    prefer_numpy: bool = False,
) -> None:
    """Runs `steps` in order, and stores their results in `values`. Subgraphs are traced."""
    for step in steps:
        extra_keywords = {
            name: subgraph.make_traced_body(values) for name, subgraph in step.subgraphs.items()
        }
        if step.operator.has_keyword("rng_state"):
            extra_keywords["rng_state"] = rng.fold_in_node(
                values[RNG_STATE_SLOT], zlib.crc32(step.name.encode())
            )
        inputs = [None if slot is None else values[slot] for slot in step.inputs]
        results = step.run(inputs, context, prefer_numpy=prefer_numpy, **extra_keywords)
        values.update(zip(step.outputs, results, strict=False))
