"""Builds one LLVM function as text, with structured loops and branches."""

import dataclasses
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

BOOL, I32, I64, F32 = (np.dtype(name) for name in ("bool", "int32", "int64", "float32"))
F16, BF16 = np.dtype(np.float16), np.dtype(jnp.bfloat16)
POINTER = np.dtype(np.void)

type Scalar = float | np.number

_LLVM_TYPES = {
    BOOL: "i1",
    POINTER: "ptr",
    F32: "float",
    np.dtype(np.float64): "double",
    F16: "half",
    BF16: "i16",  # It is only converted, which takes integer instructions.
    **{np.dtype(f"{sign}int{bits}"): f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


class UnsupportedError(NotImplementedError):
    """The kernel uses a primitive, dtype or shape that the CPU back end cannot lower."""


def get_llvm_type(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype not in _LLVM_TYPES:
        raise UnsupportedError(f"{dtype} is not supported in a CPU kernel")
    return _LLVM_TYPES[dtype] if lanes == 1 else f"<{lanes} x {_LLVM_TYPES[dtype]}>"


@dataclasses.dataclass(frozen=True, slots=True)
class Value:
    """An SSA value or a constant, scalar or vector. `str` formats it as a typed LLVM operand."""

    name: str
    dtype: np.dtype
    lanes: int = 1
    bounds: tuple[Any, Any] | None = None  # The inclusive min and max, ignoring NaN.

    @property
    def type(self) -> str:
        return get_llvm_type(self.dtype, self.lanes)

    @property
    def range(self) -> tuple[Any, Any]:
        return self.bounds or (
            get_integer_range(self.dtype) if self.dtype.kind in "biu" else (-np.inf, np.inf)
        )

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def make_constant(self, number: Scalar) -> "Value":
        """Returns `number` as a constant with this value's dtype and lane count."""
        return make_constant(number, self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def get_integer_range(dtype: np.dtype) -> tuple[int, int]:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    low = -(1 << bits - 1) if dtype.kind == "i" else 0
    return low, low + (1 << bits) - 1


def make_constant(number: Scalar, dtype: np.dtype, lanes: int = 1) -> Value:
    if dtype.kind in "biu":
        scalar = Value(str(int(number)), dtype, bounds=(int(number), int(number)))
    elif dtype.kind == "f":
        rounded = float(dtype.type(number))
        scalar = Value(
            "0x" + struct.pack(">d", rounded).hex(),
            dtype,
            bounds=None if rounded != rounded else (rounded, rounded),
        )
    else:
        scalar = Value(str(np.array(number, dtype).view(np.uint16)), dtype)
    return broadcast_constant(scalar, lanes)


def broadcast_constant(scalar: Value, lanes: int) -> Value:
    return scalar if lanes == 1 else Value(f"splat ({scalar})", scalar.dtype, lanes, scalar.bounds)


class Builder:
    def __init__(self) -> None:
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._name_counter = itertools.count()
        self._block = "entry"

    def format_function(self, signature: str) -> str:
        body = ["entry:", *self._allocas, *self._lines, "ret void"]
        return "\n".join([f"define void {signature} nounwind {{", *body, "}"])

    def emit_instruction(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit_value(
        self,
        instruction: str,
        dtype: np.dtype,
        lanes: int = 1,
        bounds: tuple[int, int] | None = None,
    ) -> Value:
        value = Value(f"%v{next(self._name_counter)}", dtype, lanes, bounds)
        self.emit_instruction(f"{value.name} = {instruction}")
        return value

    def emit_binary(self, opcode: str, x: Value, y: Value) -> Value:
        return self.emit_value(f"{opcode} {x}, {y.name}", x.dtype, x.lanes)

    def emit_compare(self, predicate: str, x: Value, y: Value) -> Value:
        return self.emit_value(f"{predicate} {x}, {y.name}", BOOL, x.lanes)

    def emit_select(self, condition: Value, on_true: Value, on_false: Value) -> Value:
        return self.emit_value(
            f"select {condition}, {on_true}, {on_false}", on_true.dtype, on_true.lanes
        )

    def emit_cast(self, opcode: str, x: Value, dtype: np.dtype, lanes: int | None = None) -> Value:
        lanes = lanes or x.lanes
        return self.emit_value(f"{opcode} {x} to {get_llvm_type(dtype, lanes)}", dtype, lanes)

    def emit_call(self, intrinsic: str, *operands: Value, like: Value | None = None) -> Value:
        """Calls `intrinsic`. The result has the type of `like`, or else of the first operand."""
        like = like or operands[0]
        arguments = ", ".join(map(str, operands))
        return self.emit_value(
            f"call {like.type} @{intrinsic}({arguments})", like.dtype, like.lanes
        )

    def emit_offset(self, pointer: Value, byte_offset: Value | int) -> Value:
        if byte_offset == 0:
            return pointer
        byte_offset = (
            make_constant(byte_offset, I64) if isinstance(byte_offset, int) else byte_offset
        )
        return self.emit_value(f"getelementptr i8, {pointer}, {byte_offset}", POINTER)

    def allocate_stack_slot(self, size: int) -> Value:
        slot = Value(f"%v{next(self._name_counter)}", POINTER)
        self._allocas.append(f"{slot.name} = alloca [{size} x i8], align 64")
        return slot

    def emit_branch(
        self,
        condition: Value,
        on_true: Callable[[], Sequence[Value]],
        on_false: Callable[[], Sequence[Value]],
    ) -> list[Value]:
        """Emits an if-else on `condition`, and returns the values of the arm that is taken."""
        if condition.range[0] == condition.range[1]:
            return list(on_true() if condition.range[0] else on_false())
        true_label, false_label, join_label = self._create_labels(3)
        self.emit_instruction(f"br {condition}, label %{true_label}, label %{false_label}")
        arms = []
        for label, arm in ((true_label, on_true), (false_label, on_false)):
            self._start_block(label)
            arms.append([(value, self._block) for value in arm()])
            self.emit_instruction(f"br label %{join_label}")
        self._start_block(join_label)
        return [
            self.emit_value(
                f"phi {x.type} [{x.name}, %{x_block}], [{y.name}, %{y_block}]", x.dtype, x.lanes
            )
            for (x, x_block), (y, y_block) in zip(*arms, strict=True)
        ]

    def emit_loop(
        self,
        start: Value,
        stop: Value,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """Emits `carry = body(i, carry)` for `i` in `range(start, stop)`, and returns `carry`."""
        if start.range[0] >= stop.range[1]:
            return list(initial)

        def emit_do_while() -> Sequence[Value]:
            preheader = self._block
            header, end = self._create_labels(2)
            self.emit_instruction(f"br label %{header}")
            self._start_block(header)
            first_phi = len(self._lines)
            counter = self.emit_value(
                "phi", start.dtype, bounds=(start.range[0], stop.range[1] - 1)
            )
            carry = [self.emit_value("phi", value.dtype, value.lanes) for value in initial]
            results = body(counter, carry)
            next_counter = self.emit_binary("add nsw", counter, counter.make_constant(1))
            edges = zip([start, *initial], [next_counter, *results], strict=True)
            for line, (x, y) in enumerate(edges, first_phi):
                self._lines[line] += (
                    f" {x.type} [{x.name}, %{preheader}], [{y.name}, %{self._block}]"
                )
            continues = self.emit_compare("icmp slt", next_counter, stop)
            self.emit_instruction(f"br {continues}, label %{header}, label %{end}")
            self._start_block(end)
            return results

        if start.range[1] < stop.range[0]:
            return list(emit_do_while())
        return self.emit_branch(
            self.emit_compare("icmp slt", start, stop), emit_do_while, lambda: initial
        )

    def _create_labels(self, count: int) -> list[str]:
        return [f"b{next(self._name_counter)}" for _ in range(count)]

    def _start_block(self, label: str) -> None:
        self.emit_instruction(f"{label}:")
        self._block = label
