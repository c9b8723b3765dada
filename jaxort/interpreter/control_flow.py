"""The primitives that call other jaxprs, or that read or define symbolic sizes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxort import jax_internals
from jaxort.interpreter.function import Frame, Function
from jaxort.interpreter.translation import FrameRule, Translator
from jaxort.shapes import sizes

type Evaluator = Callable[..., list[np.ndarray]]


def _translate_call(translator: Translator, eqn: JaxprEqn) -> Function:
    return translator.translate_jaxpr(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"])


def _translate_cond(translator: Translator, eqn: JaxprEqn) -> Evaluator:
    branches = list(map(translator.translate_jaxpr, eqn.params["branches"]))
    return lambda frame, index, *operands: branches[index](frame, *operands)


def _translate_platform_index(_: Translator, eqn: JaxprEqn) -> Callable[[Frame], np.int32]:
    platforms = eqn.params["platforms"]
    index = next(i for i, names in enumerate(platforms) if names is None or "cpu" in names)
    return lambda _: np.int32(index)


def _translate_while(translator: Translator, eqn: JaxprEqn) -> Evaluator:
    condition, body = (
        translator.translate_jaxpr(eqn.params[f"{n}_jaxpr"]) for n in ("cond", "body")
    )
    body_start = eqn.params["cond_nconsts"]
    state_start = body_start + eqn.params["body_nconsts"]

    def run_loop(frame: Frame, *operands: np.ndarray) -> list[np.ndarray]:
        state = list(operands[state_start:])
        while condition(frame, *operands[:body_start], *state)[0]:
            state = body(frame, *operands[body_start:state_start], *state)
        return state

    return run_loop


def _translate_scan(translator: Translator, eqn: JaxprEqn) -> Evaluator:
    body, is_reversed = translator.translate_jaxpr(eqn.params["jaxpr"]), eqn.params["reverse"]
    constant_count, state_count = jax_internals.count_scan_operands(eqn)
    length = sizes.get_terms(eqn.params["length"])
    avals: list[Any] = [var.aval for var in eqn.outvars[state_count:]]
    stack_types = [(list(map(sizes.get_terms, aval.shape)), aval.dtype) for aval in avals]

    def run_scan(frame: Frame, *operands: np.ndarray) -> list[np.ndarray]:
        constants, rest = operands[:constant_count], operands[constant_count:]
        state, sequences = list(rest[:state_count]), rest[state_count:]
        stacks = [
            np.empty([*map(frame.evaluate_size, shape)], dtype) for shape, dtype in stack_types
        ]
        for index in range(frame.evaluate_size(length))[:: -1 if is_reversed else 1]:
            results = body(frame, *constants, *state, *(x[index] for x in sequences))
            state = results[:state_count]
            for stack, row in zip(stacks, results[state_count:], strict=True):
                stack[index] = row
        return [*state, *stacks]

    return run_scan


def _translate_size(_: Translator, eqn: JaxprEqn) -> Callable[[Frame], np.ndarray]:
    size = eqn.params["size"]
    terms, dtype = size.terms, jax.dtypes.canonicalize_dtype(float if sizes.is_float(size) else int)
    return lambda frame: np.array(frame.evaluate_size(terms), dtype)


def _translate_truncate(_: Translator, eqn: JaxprEqn) -> Callable[..., np.ndarray]:
    (((symbol,), _),) = eqn.params["size"].terms

    def truncate_rows(frame: Frame, x: np.ndarray, count: np.ndarray) -> np.ndarray:
        frame.values[symbol] = int(count)
        return x[: int(count)]

    return truncate_rows


FRAME_RULES: dict[str, FrameRule] = {
    **dict.fromkeys(("jit", "closed_call", "custom_jvp_call", "custom_vjp_call"), _translate_call),
    "cond": _translate_cond,
    "platform_index": _translate_platform_index,
    "scan": _translate_scan,
    "size": _translate_size,
    "truncate": _translate_truncate,
    "while": _translate_while,
}
