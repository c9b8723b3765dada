"""Lowering rules for calls, branches and counted loops."""

import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxort.pallas_cpu.codegen import tiles
from jaxort.pallas_cpu.codegen.builder import I32, UnsupportedError, Value, make_constant
from jaxort.pallas_cpu.codegen.tiles import Tile
from jaxort.pallas_cpu.lowering import arithmetic
from jaxort.pallas_cpu.lowering.core import LoweringContext, get_shape, register_rule
from jaxort.pallas_cpu.lowering.memory import View


@register_rule("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
def _lower_call(context: LoweringContext, eqn: JaxprEqn, *operands: Tile | View) -> list[Tile]:
    return context.lower_jaxpr(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands)


@register_rule("cond")
def _lower_cond(
    context: LoweringContext, eqn: JaxprEqn, index: Tile, *operands: Tile | View
) -> list[Tile]:
    branches = eqn.params["branches"]

    def lower_branch(branch: int) -> list[Value]:
        return _flatten_tiles(context.lower_jaxpr(branches[branch], operands))

    def lower_branches_from(first: int) -> list[Value]:
        if first == len(branches) - 1:
            return lower_branch(first)
        is_later = arithmetic.RULES["gt"](
            context.builder, index.scalar, index.scalar.make_constant(first)
        )
        return context.builder.emit_branch(
            is_later, lambda: lower_branches_from(first + 1), lambda: lower_branch(first)
        )

    return _group_into_tiles(lower_branches_from(0), eqn.outvars)


@register_rule("scan")
def _lower_scan(context: LoweringContext, eqn: JaxprEqn, *operands: Tile | View) -> list[Tile]:
    body = eqn.params["jaxpr"]
    const_count = len(operands) - len(eqn.outvars)
    inner, outer = [*body.invars, *body.outvars], [*eqn.invars, *eqn.outvars]
    if any(get_shape(x) != get_shape(y) for x, y in zip(inner, outer, strict=True)):
        raise UnsupportedError("scan cannot iterate over arrays in a CPU kernel: use fori_loop")
    consts, carry = _split_operands(operands, const_count)
    length = eqn.params["length"]
    if carry and _is_induction_variable(body, const_count) and carry[0].scalar.is_constant:
        start = carry[0].scalar
        stop = start.make_constant(start.range[0] + length)
        return _lower_loop(
            context,
            eqn.params["jaxpr"],
            eqn,
            consts,
            carry,
            start,
            stop,
            has_induction_variable=True,
        )
    start, stop = make_constant(0, I32), make_constant(length, I32)
    return _lower_loop(
        context, eqn.params["jaxpr"], eqn, consts, carry, start, stop, has_induction_variable=False
    )


@register_rule("while")
def _lower_while(context: LoweringContext, eqn: JaxprEqn, *operands: Tile | View) -> list[Tile]:
    """Supports only the loops that `fori_loop` creates, so that every kernel terminates."""
    condition, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    const_count = eqn.params["body_nconsts"]
    consts, carry = _split_operands(operands, const_count)
    is_counted = (
        not eqn.params["cond_nconsts"]
        and [(e.primitive.name, list(e.invars)) for e in condition.eqns]
        == [("lt", condition.invars[:2])]
        and _is_induction_variable(body, const_count)
        and body.outvars[1] is body.invars[const_count + 1]
    )
    if not is_counted:
        raise UnsupportedError("while_loop is not supported in a CPU kernel: use fori_loop")
    start, stop = carry[0].scalar, carry[1].scalar
    return _lower_loop(
        context,
        eqn.params["body_jaxpr"],
        eqn,
        consts,
        carry,
        start,
        stop,
        has_induction_variable=True,
    )


def _split_operands(
    operands: Sequence[Any], const_count: int
) -> tuple[Sequence[Tile | View], Sequence[Tile]]:
    """Returns a loop's constants, which may be references, and its carry, which holds none."""
    return operands[:const_count], operands[const_count:]


def _is_induction_variable(body: Jaxpr, position: int) -> bool:
    """Returns whether `body` increments the signed scalar at input `position`, its first carry."""
    counter: Any = body.invars[position]
    return (counter.aval.shape, counter.aval.dtype.kind) == ((), "i") and any(
        eqn.primitive.name == "add"
        and eqn.outvars[0] is body.outvars[0]
        and eqn.invars[0] is counter
        and getattr(eqn.invars[1], "val", None) == 1
        for eqn in body.eqns
    )


def _lower_loop(
    context: LoweringContext,
    body: Jaxpr,
    eqn: JaxprEqn,
    consts: Sequence[Tile | View],
    initial: Sequence[Tile],
    start: Value,
    stop: Value,
    *,
    has_induction_variable: bool,
) -> list[Tile]:
    """If `has_induction_variable`, carry 0 becomes the loop counter, whose bounds are known."""

    def lower_body(counter: Value, vectors: list[Value]) -> list[Value]:
        carry = _group_into_tiles(
            [counter, *vectors[1:]] if has_induction_variable else vectors, eqn.outvars
        )
        return _flatten_tiles(context.lower_jaxpr(body, [*consts, *carry]))

    return _group_into_tiles(
        context.builder.emit_loop(start, stop, _flatten_tiles(initial), lower_body), eqn.outvars
    )


def _flatten_tiles(values: Sequence[Tile]) -> list[Value]:
    return [vector for tile in values for vector in tile.vectors]


def _group_into_tiles(vectors: Sequence[Value], variables: Sequence[Var]) -> list[Tile]:
    remaining = iter(vectors)
    shapes = [get_shape(var) for var in variables]
    return [
        Tile(s, list(itertools.islice(remaining, len(tiles.get_vector_sizes(s))))) for s in shapes
    ]
