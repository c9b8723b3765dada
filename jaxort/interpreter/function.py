"""A jaxpr as a list of calls of NumPy functions, and the state of one run of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxort.interpreter.buffers import BufferPool
from jaxort.shapes import polynomials
from jaxort.shapes.polynomials import Polynomial
from jaxort.shapes.sizes import Symbol


@dataclasses.dataclass(slots=True)
class Frame:
    """The state of one call. As a sequence, it holds the value of each of `symbols`.

    Attributes:
        values: None for a symbol that depends on data, until the program computes it.
        kernel_seconds: The time that compiled kernels have taken so far.
    """

    symbols: Sequence[Symbol]
    values: list[int | None]
    pool: BufferPool
    kernel_seconds: float = 0.0

    def __getitem__(self, index: int) -> int:
        if (value := self.values[index]) is not None:
            return value
        symbol = self.symbols[index]
        assert symbol.function is not None
        return symbol.function(*map(self.evaluate_size, symbol.arguments))

    def evaluate_size(self, terms: Polynomial) -> int:
        return polynomials.evaluate_polynomial(terms, self)


class Instruction(NamedTuple):
    """
    Attributes:
        function: Takes the frame if `takes_frame` is set, and then the operands.
        outputs: The register of the one result, or a register for each of several.
        dead: The registers that no later instruction reads.
    """

    function: Callable[..., Any]
    takes_frame: bool
    inputs: Sequence[int]
    outputs: int | Sequence[int]
    dead: Sequence[int] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """The arguments take the first registers, and `initial_registers` holds the others."""

    initial_registers: Sequence[np.ndarray | None]
    instructions: Sequence[Instruction]
    outputs: Sequence[int]

    def __call__(self, frame: Frame, *arguments: np.ndarray) -> list[np.ndarray]:
        registers: list[Any] = [*arguments, *self.initial_registers]
        read = registers.__getitem__
        for function, takes_frame, inputs, outputs, dead in self.instructions:
            if takes_frame:
                result = function(frame, *map(read, inputs))
            else:
                result = function(*map(read, inputs))
            if isinstance(outputs, int):
                registers[outputs] = result
            else:
                for index, register in enumerate(outputs):
                    registers[register] = result[index]
            for register in dead:
                registers[register] = None
        return list(map(read, self.outputs))
