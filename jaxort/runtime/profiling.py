"""Records the time of each node, from XLA's profiler, as the events of a Chrome trace."""

import codecs
import contextlib
import datetime
import functools
import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxort import jax_internals
from jaxort.lowering.plan import Stage, iter_steps
from jaxort.lowering.steps import Step
from jaxort.runtime.program import BoundProgram
from jaxort.typing import PyTree

_MAX_EVENTS = 1_000_000
_LOCK = threading.Lock()  # A process has one profiler.


class Profile:
    def __init__(self, provider: str) -> None:
        self.provider, self.start_ns = provider, time.time_ns()
        self.events: list[dict[str, Any]] = []
        self._get_instruction_steps = functools.lru_cache(64)(_map_instructions_to_steps)

    def save(self, prefix: str) -> str:
        """Writes the events to a file whose name starts with `prefix`, and returns that name."""
        start_time = datetime.datetime.fromtimestamp(self.start_ns / 1e9)
        name = f"{prefix}_{start_time:%Y-%m-%d_%H-%M-%S_%f}.json"
        Path(name).write_text(json.dumps(self.events), "utf-8")
        return name

    @contextlib.contextmanager
    def record_span(self, name: str) -> Iterator[None]:
        start_ns = time.time_ns()
        yield
        self._add_event("Session", name, start_ns, time.time_ns() - start_ns, {})

    @contextlib.contextmanager
    def record_host_step(self, step: Step) -> Iterator[None]:
        start_ns = time.time_ns()
        yield
        self._add_node_event([step], "CPUExecutionProvider", start_ns, time.time_ns() - start_ns)

    def run_program(self, stage: Stage, bound: BoundProgram, *arguments: PyTree) -> list[Any]:
        """Returns `bound.run(*arguments)`, and records the time of each of its instructions."""
        steps_by_instruction = self._get_instruction_steps(stage, bound.program.executable)
        with _LOCK:
            start_ns, stop_profiler = time.time_ns(), jax_internals.start_profiler()
            try:
                results = bound.run(*arguments, is_profiled=True)
                jax.block_until_ready([getattr(x, "buffer", x) for x in results])
            finally:
                timings = stop_profiler()
        for instruction, offset_ns, duration in timings:
            if instruction in steps_by_instruction:
                self._add_node_event(
                    steps_by_instruction[instruction],
                    self.provider,
                    start_ns + offset_ns,
                    duration,
                    instruction,
                )
        return results

    def _add_node_event(
        self,
        steps: Sequence[Step],
        provider: str,
        start_ns: float,
        duration: float,
        instruction: str = "",
    ) -> None:
        """An instruction of no node, such as a copy, is recorded under its HLO name."""
        name, op_type = (steps[0].name, steps[0].op_type) if steps else (instruction, "XLA")
        node_names = dict.fromkeys(
            each for step in steps for each in (step.name, *step.fused_node_names)
        )
        arguments = {"op_name": op_type, "provider": provider, "nodes": list(node_names)}
        self._add_event("Node", f"{name}_kernel_time", start_ns, duration, arguments)

    def _add_event(
        self,
        category: str,
        name: str,
        start_ns: float,
        duration: float,
        arguments: Mapping[str, object],
    ) -> None:
        if len(self.events) < _MAX_EVENTS:
            thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
            interval = {"ts": (start_ns - self.start_ns) / 1000, "dur": duration / 1000, "ph": "X"}
            self.events.append(
                {"cat": category, "name": name, **thread, **interval, "args": arguments}
            )


def _find_innermost_step(escaped_path: str, steps: Mapping[str, Step]) -> list[Step]:
    """Returns the innermost step in a path of name scopes. A step's name may contain slashes."""
    parts = codecs.escape_decode(escaped_path)[0].decode().split("/")
    ends = reversed(range(len(parts)))
    names = ("/".join(parts[start:end]) for end in ends for start in range(end))
    return next(([steps[name]] for name in names if name in steps), [])


def _map_instructions_to_steps(
    stage: Stage, executable: jax.stages.Compiled
) -> dict[str, list[Step]]:
    """Maps each HLO instruction to its step, followed by the steps that XLA fused into it."""
    steps = {step.name: step for step in iter_steps([stage])}
    steps_by_instruction: dict[str, list[Step]] = {}
    steps_by_computation: dict[str, list[Step]] = {}
    for computation, body in re.findall(
        r"(?ms)^(?:ENTRY )?%(\S+) .*?\{$(.*?)^\}$", executable.as_text() or ""
    ):
        steps_by_computation[computation] = []
        for name, definition in re.findall(r"(?m)^ +(?:ROOT )?%(\S+) = (.*)", body):
            # Their bodies have events too.
            if re.search(r" (while|conditional|call)\(", definition):
                continue
            direct_steps = [
                step
                for path in re.findall(r'op_name="(.*?)(?<!\\)"', definition)
                for step in _find_innermost_step(path, steps)
            ]
            callees = re.findall(r"calls=%([^\s,]+)", definition)
            steps_by_instruction[name] = list(
                dict.fromkeys(
                    direct_steps
                    + [s for callee in callees for s in steps_by_computation.get(callee, ())]
                )
            )
            steps_by_computation[computation] += steps_by_instruction[name]
    return steps_by_instruction
