"""Checks, once for each GPU, that the installed XLA can be captured as `graphs` expects."""

import functools
import logging

import jax
import numpy as np

from jaxort import jax_internals
from jaxort.cuda import graphs, launcher
from jaxort.cuda.driver import Context

logger = logging.getLogger(__name__)


@functools.cache
def supports_graphs(context: Context) -> bool:
    """Returns whether capture works. If not, it logs why, and programs fall back to PJRT."""
    try:
        with jax_internals.use_default_config():
            _run_small_program(context)
    except Exception as error:
        logger.warning("CUDA graphs are off, which slows each call: %r", error)
        return False
    return True


def _run_small_program(context: Context) -> None:
    """The first call executes, the second captures, and the third only launches."""
    vector = jax.ShapeDtypeStruct((8,), np.int32)
    device = graphs.get_private_device(context)
    lowered = launcher.lower_in_place(lambda xs, _: [-xs[0]], ([vector], [], [vector]), {}, device)
    program = launcher.Launcher(context, lowered.compile(graphs.COMPILER_OPTIONS), [], {})
    for x in np.arange(24, dtype=np.int32).reshape(3, 8):
        (y,) = program.run([x], (), fetched=[0], destinations={})
        if not np.array_equal(y, -x):
            raise RuntimeError(f"the negation of {x} returned {y}")
    if not program.graph_count:
        raise RuntimeError("the capture failed")
