"""Compares a kernel's CPU implementation with its reference implementation."""

import jax
import numpy as np
from jax import lax

from jaxort.kernels.backends import Cpu
from jaxort.pallas_cpu.codegen import targets
from tests import emulators, models

# The interpreter runs the implementation that is planned for the widest target.
TARGETS = [*emulators.TARGETS, ("interpreter", None)]
HOST_TARGET = targets.detect_host_targets()[0]


def make_cpu_backend(target, threads=3):
    call = emulators.get_pallas_call(target) if target else emulators.make_interpreted_call
    return Cpu(target or targets.AVX512_VNNI, threads, pallas_call=call)


def assert_matches_reference(kernel, cpu, *arguments, tolerance=1e-5, **keywords):
    arguments = jax.device_put(arguments)
    actual = kernel.cpu(cpu, *arguments, **keywords)
    expected = jax.jit(lambda *xs: kernel.reference(lax.Precision.HIGHEST, *xs, **keywords))(
        *arguments
    )
    jax.tree.map(lambda x, y: models.assert_close(x, y, tolerance), actual, expected)


def pad_with_poison(x, shape):
    """Pads `x` to `shape` with poison values."""
    widths = [(0, extent - n) for n, extent in zip(x.shape, shape, strict=True)]
    return np.pad(x, widths, constant_values=models.get_poison_value(x.dtype))


def assert_skips_padding(kernel, cpu, arguments, extents, **keywords):
    """Checks both implementations with the leading `arguments` padded to `extents`.

    Every size is treated as dynamic.
    """
    reference = jax.jit(lambda *xs: kernel.reference(lax.Precision.HIGHEST, *xs, **keywords))
    expected = reference(*arguments)
    true_sizes = jax.tree.map(np.int32, kernel.padding.get_dynamic_sizes(*arguments, **keywords))
    arguments = jax.device_put(
        [*map(pad_with_poison, arguments, extents), *arguments[len(extents) :]]
    )

    def assert_prefix_close(actual, expected):
        models.assert_close(actual[tuple(map(slice, expected.shape))], expected)

    jax.tree.map(
        assert_prefix_close,
        kernel.cpu(cpu, *arguments, true_sizes=true_sizes, **keywords),
        expected,
    )
    masked = kernel._jitted_reference(
        lax.Precision.HIGHEST, tuple(keywords.items()), true_sizes, arguments
    )
    jax.tree.map(assert_prefix_close, masked, expected)
