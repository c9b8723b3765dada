"""A short path for small calls on a CPU that repeat their shapes.

The general path through a session, its executor and its program cache takes twice as long as XLA
takes to run a small program.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxort import forking, jax_internals
from jaxort.graph.frozen_array import FrozenArray
from jaxort.lowering.steps import Slot
from jaxort.runtime.program import BoundProgram, Program
from jaxort.runtime.program_cache import ProgramCache
from jaxort.runtime.results import MAX_COPIED_BYTES


@dataclasses.dataclass(frozen=True, slots=True)
class RepeatedCall:
    """A program without padding, and the calls that it is known to serve.

    Attributes:
        output_names: The names as the caller gave them.
        feed_types: The name, the shape and the dtype of each feed.
        static_feeds: The name and the content of each feed that the program is specialized on.
        argument_names: The names of the feeds that the program takes.
        result_indices: The index of each output among the program's results.
    """

    program: Program
    weights: Sequence[jax.Array]
    output_names: Sequence[str] | None
    feed_types: Sequence[tuple[str, tuple[int, ...], np.dtype]]
    static_feeds: Sequence[tuple[str, bytes]]
    argument_names: Sequence[str]
    result_indices: Sequence[int]
    fork_count: int = dataclasses.field(default_factory=lambda: forking.fork_count)

    def try_run(self, output_names: object, feed: object) -> list[np.ndarray] | None:
        """Returns None if the call differs or fails. The general path then reports any error."""
        if type(feed) is not dict or len(feed) != len(self.feed_types):
            return None
        try:
            for name, shape, dtype in self.feed_types:
                if type(x := feed[name]) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                    return None
            for name, content in self.static_feeds:
                if feed[name].tobytes() != content:
                    return None
            if output_names != self.output_names or self.fork_count != forking.fork_count:
                return None
            with forking.delay_fork(), jax_internals.use_default_config():
                arguments = [feed[name] for name in self.argument_names]
                results = self.program.executable(arguments, self.weights)
                last = results[-1].block_until_ready()  # See `BoundProgram.run`.
                if self.program.messages and np.asarray(last)[0]:
                    return None
                return [np.array(results[index]) for index in self.result_indices]
        except Exception:
            return None


def find_repeated_call(
    programs: ProgramCache,
    input_names: Mapping[Slot, str],
    feed: Mapping[str, object],
    output_names: Sequence[str] | None,
    outputs: Sequence[Slot],
) -> RepeatedCall | None:
    """Returns None unless one exact program maps small NumPy feeds to small results."""
    stage, devices = programs.compiler.stage, programs.compiler.devices
    feeds = {
        name: x for name, x in feed.items() if type(x) is np.ndarray and x.dtype.kind in "biuf"
    }
    if not (
        devices.is_cpu
        and not devices.is_multi_device
        and feeds.keys() == feed.keys() == set(input_names.values())
        and set(outputs) <= set(stage.results)
        and input_names.keys() >= {*programs.feed_slots, *stage.static_arguments}  # No RNG state.
    ):
        return None
    argument_names, static_names = (
        [input_names[slot] for slot in slots]
        for slots in (programs.feed_slots, stage.static_arguments)
    )
    bound = programs.get_program(
        [feeds[name] for name in argument_names],
        [FrozenArray.from_array(feeds[name]) for name in static_names],
    )
    if (
        not isinstance(bound, BoundProgram)
        or bound.result_shapes
        or bound.program.spec.zero_copy_indices
    ):
        return None
    if any(y.size * y.dtype.itemsize > MAX_COPIED_BYTES for y in bound.program.executable.out_info):
        return None
    return RepeatedCall(
        bound.program,
        programs.weights,
        copy.copy(output_names),
        [(name, x.shape, x.dtype) for name, x in feeds.items()],
        [(name, feeds[name].tobytes()) for name in static_names],
        argument_names,
        list(map(stage.results.index, outputs)),
    )
