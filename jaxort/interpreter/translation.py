"""Translates a jaxpr to a `Function`."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxort.interpreter.function import Frame, Function, Instruction
from jaxort.interpreter.rules.registry import RULES, is_narrow
from jaxort.pallas_cpu.lowering.decompositions import DECOMPOSITIONS
from jaxort.shapes.sizes import SymbolicSize

# Returns the function for an equation. That takes the frame, and then the operands.
type FrameRule = Callable[["Translator", JaxprEqn], Callable[..., Any]]

_MAX_FOLDED_ELEMENTS = 4096
_DECOMPOSED = ("erf", "threefry2x32")  # NumPy lacks these, so they run as they do in kernels.
_BLOCK_ELEMENTS = 32_768  # A decomposition's temporaries then stay in the cache.


class Translator:
    """Translates each distinct jaxpr once, so that repeated layers share their functions.

    `frame_rules` implement, by name, the primitives that need more than their operands.
    """

    def __init__(self, frame_rules: Mapping[str, FrameRule]) -> None:
        self._frame_rules = frame_rules
        self._functions: dict[Jaxpr, Function] = {}

    def translate_jaxpr(self, jaxpr: Jaxpr) -> Function:
        """Raises `NotImplementedError` if `jaxpr` has a primitive or a dtype that NumPy lacks."""
        if jaxpr not in self._functions:
            self._functions[jaxpr] = self._build_function(jaxpr)
        return self._functions[jaxpr]

    def _build_function(self, jaxpr: Jaxpr) -> Function:
        values: list[np.ndarray | None] = [None] * len(jaxpr.invars)
        registers = {var: index for index, var in enumerate(jaxpr.invars)}
        # The registers of each constant and expression. Layers repeat their masks and positions.
        known: dict[Hashable, list[int]] = {}

        def add_register(value: object = None) -> int:
            values.append(None if value is None else np.asarray(value))
            return len(values) - 1

        def add_constant(value: object, atom: Var | Literal) -> int:
            x = np.asarray(value).astype(_get_dtype(atom), copy=False)
            key = (x.dtype, x.shape, x.tobytes()) if x.size <= _MAX_FOLDED_ELEMENTS else id(atom)
            if key not in known:
                known[key] = [add_register(x)]
            return known[key][0]

        def get_register(atom: Var | Literal) -> int:
            return add_constant(atom.val, atom) if isinstance(atom, Literal) else registers[atom]

        registers.update(
            zip(jaxpr.constvars, map(add_constant, jaxpr.consts, jaxpr.constvars), strict=True)
        )
        instructions = []
        for eqn in jaxpr.eqns:
            inputs = list(map(get_register, eqn.invars))
            if (key := (eqn.primitive, *eqn.params.values(), *inputs)) in known:
                registers.update(zip(eqn.outvars, known[key], strict=True))
                continue
            function, takes_frame = self._translate_equation(eqn)
            has_several = eqn.primitive.multiple_results
            if not takes_frame and all(values[i] is not None for i in inputs) and _is_small(eqn):
                with np.errstate(all="ignore"):
                    result = function(*(values[i] for i in inputs))
                outputs = list(map(add_register, result if has_several else [result]))
            else:
                outputs = [add_register() for _ in eqn.outvars]
                instructions.append(
                    Instruction(
                        function, takes_frame, inputs, outputs if has_several else outputs[0]
                    )
                )
            known[key] = outputs
            registers.update(zip(eqn.outvars, outputs, strict=True))
        outputs = list(map(get_register, jaxpr.outvars))
        return Function(values[len(jaxpr.invars) :], _mark_dead(instructions, outputs), outputs)

    def _translate_equation(self, eqn: JaxprEqn) -> tuple[Callable[..., Any], bool]:
        """Returns the function, and whether it takes the frame."""
        name = eqn.primitive.name
        if name in self._frame_rules:
            return self._frame_rules[name](self, eqn), True
        dtypes = list(map(_get_dtype, (*eqn.invars, *eqn.outvars)))
        if name in _DECOMPOSED and dtypes[0] in (np.float32, np.uint32):
            return functools.partial(
                _call_in_blocks, _translate_decomposition(name, tuple(dtypes[: len(eqn.invars)]))
            ), True
        rule = RULES.get(name)
        if rule is None or (rule.needs_whole_bytes and any(map(_is_sub_byte, dtypes))):
            raise NotImplementedError(f"the primitive {name} has no NumPy rule for {dtypes}")
        function = rule.function
        if rule.computes and any(map(is_narrow, dtypes)):
            function = functools.partial(_call_widened, function, dtypes[len(eqn.invars) :])
        resolvers = {key: _make_resolver(value) for key, value in eqn.params.items()}
        dynamic = {key: resolver for key, resolver in resolvers.items() if resolver}
        static = {key: value for key, value in eqn.params.items() if key not in dynamic}
        function = functools.partial(function, **static)
        if not dynamic:
            return function, False

        def call_with_sizes(frame: Frame, *operands: np.ndarray) -> object:
            return function(*operands, **{key: resolve(frame) for key, resolve in dynamic.items()})

        return call_with_sizes, True


@functools.cache
def _translate_decomposition(name: str, dtypes: tuple[np.dtype, ...]) -> Function:
    """The function is traced on scalars, and NumPy broadcasts it."""
    jaxpr = jax.make_jaxpr(DECOMPOSITIONS[name][0])(*(np.zeros((), dtype) for dtype in dtypes))
    return Translator({}).translate_jaxpr(jaxpr)


def _call_in_blocks(function: Function, frame: Frame, *operands: np.ndarray) -> object:
    operands = np.broadcast_arrays(*operands)
    flat = [x.reshape(-1) for x in operands]
    starts = range(0, max(len(flat[0]), 1), _BLOCK_ELEMENTS)
    blocks = [function(frame, *(x[i : i + _BLOCK_ELEMENTS] for x in flat)) for i in starts]
    results = [
        np.concatenate(parts).reshape(operands[0].shape) for parts in zip(*blocks, strict=True)
    ]
    return results if len(results) > 1 else results[0]


def _get_dtype(atom: Any) -> np.dtype:  # noqa: ANN401
    if not isinstance(dtype := getattr(atom.aval, "dtype", None), np.dtype):
        raise NotImplementedError(f"NumPy has no type for {atom.aval}")
    return dtype


def _is_sub_byte(dtype: np.dtype) -> bool:
    get_limits = jnp.iinfo if jnp.issubdtype(dtype, np.integer) else jnp.finfo
    return is_narrow(dtype) and get_limits(dtype).bits < 8


def _is_small(eqn: JaxprEqn) -> bool:
    return all(getattr(var.aval, "size", 0) <= _MAX_FOLDED_ELEMENTS for var in eqn.outvars)


def _call_widened(
    function: Callable[..., Any],
    result_dtypes: Sequence[np.dtype],
    *operands: np.ndarray,
    **params: object,
) -> np.ndarray | list[np.ndarray]:
    def widen_array(x: np.ndarray) -> np.ndarray:
        wide_dtype = np.int32 if jnp.issubdtype(x.dtype, np.integer) else np.float32
        return x.astype(wide_dtype) if is_narrow(x.dtype) else x

    result = function(*map(widen_array, operands), **params)
    if isinstance(result, list):
        return [y.astype(dtype) for y, dtype in zip(result, result_dtypes, strict=True)]
    return result.astype(*result_dtypes)


def _make_resolver(parameter: object) -> Callable[[Frame], object] | None:
    """Returns a function that substitutes the symbolic sizes in `parameter`, if it has any."""
    if isinstance(parameter, SymbolicSize):
        return functools.partial(Frame.evaluate_size, terms=parameter.terms)
    if not isinstance(parameter, tuple | list):
        return None
    resolvers = list(map(_make_resolver, parameter))
    if not any(resolvers):
        return None
    items = [(None if f else x, f) for x, f in zip(parameter, resolvers, strict=True)]
    return lambda frame: tuple([resolve(frame) if resolve else x for x, resolve in items])


def _mark_dead(instructions: Sequence[Instruction], outputs: Sequence[int]) -> list[Instruction]:
    """Releases each register after its last use, so that its memory is reused while cached."""
    live, marked = set(outputs), []
    for instruction in reversed(instructions):
        results = instruction.outputs
        used = itertools.chain(
            instruction.inputs, [results] if isinstance(results, int) else results
        )
        marked.append(instruction._replace(dead=tuple(set(used) - live)))
        live.update(instruction.inputs)
    return marked[::-1]
