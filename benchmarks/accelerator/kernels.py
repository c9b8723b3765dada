"""Times each Pallas kernel against its XLA implementation."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from jaxort.kernels.backends import KernelConfig
from jaxort.kernels.convolution import weights
from jaxort.ops import registry
from jaxort.ops.context import LoweringContext
from jaxort.ops.standard import convolutions, matmul
from jaxort.typing import PyTree

_CALL_COUNT = 20  # Dispatched without blocking, so that the device never waits for Python.

# Batch size, image size, input channels, output channels, window size and stride.
_CONVOLUTIONS = [
    (256, 56, 64, 64, 3, 1),
    (256, 28, 128, 512, 1, 1),
    (256, 28, 256, 256, 3, 2),
    (256, 7, 512, 512, 3, 1),
    (3, 320, 96, 96, 3, 1),
]


def report_kernels() -> None:
    functions = {}
    for batch, image_size, in_channels, out_channels, window, stride in _CONVOLUTIONS:
        name = (
            f"QLinearConv {window}x{window}/{stride}, {batch}x{image_size}x{image_size}, "
            f"{in_channels} to {out_channels}"
        )
        x = _create_int8_array(image_size, image_size, batch, in_channels)
        w = _create_int8_array(out_channels, in_channels, window, window)
        op_count = 2 * batch * (image_size // stride) ** 2 * w.size
        functions[name] = (
            functools.partial(_run_qlinear_conv, stride),
            (x, weights.pack_rows(w)),
            op_count,
        )
    x, w = _create_int8_array(16384, 768), _create_int8_array(3072, 768)
    functions["MatMulInteger 16384x768x3072"] = (
        _run_matmul_integer,
        (x, weights.pack_rows(w)),
        2 * 16384 * w.size,
    )
    with concurrent.futures.ThreadPoolExecutor() as pool:
        runs = list(
            pool.map(lambda entry: _compile_implementations(*entry[:2]), functions.values())
        )
    rows = {}
    for (name, (*_, op_count)), implementations in zip(functions.items(), runs, strict=True):
        timer = timing.time_interleaved(implementations, rounds=3, burst_seconds=0.02)
        rate = op_count * _CALL_COUNT / timer.compute_median_seconds("pallas")
        rows[name] = {"TOP/s": rate / 1e12, "x XLA": timer.compute_speedup("pallas", "xla")}
    timing.print_table(rows)
    timing.print_table(
        {
            f"Sum of {count} x {size >> 20}M {dtype}": _measure_sum(count, size, dtype)
            for count, size, dtype in ((8, 2**25, "float32"), (3, 2**27, "bfloat16"))
        }
    )


def _create_int8_array(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-128, 128, shape, np.int8)


def _run_qlinear_conv(
    stride: int, config: KernelConfig, x: jax.Array, w: weights.RowMajorWeights
) -> jax.Array:
    """Keeps the batch axis after the spatial axes, which is the layout between a model's layers."""
    one, zero, scale = np.float32(1), np.int8(0), np.float32(2**-12)
    y = convolutions.qlinear_conv(
        *(jnp.moveaxis(x, 2, 0), one, np.int8(-7), w, scale, zero, one, zero),
        pads=[w.shape[-1] // 2] * 4,
        strides=[stride] * 2,
        context=LoweringContext(config),
        channels_last=True,
    )
    return jnp.moveaxis(y, 0, 2)


def _run_matmul_integer(
    config: KernelConfig, x: jax.Array, w: weights.RowMajorWeights
) -> jax.Array:
    return matmul.matmul_integer(x, w, np.int8(-7), context=LoweringContext(config))


def _measure_sum(count: int, size: int, dtype: str) -> dict[str, float]:
    arrays = [jax.random.normal(jax.random.key(i), (size,), dtype) for i in range(count)]
    registry.import_catalog()
    add = registry.OPERATORS["", "Sum"][0].function
    implementations = _compile_implementations(
        lambda config, *xs: add(*xs, config=config, context=LoweringContext(config)), arrays
    )
    copy = functools.partial(_run_repeatedly, jax.jit(jnp.copy), [jnp.concatenate(arrays)])
    timer = timing.time_interleaved(implementations | {"copy": copy}, rounds=3, burst_seconds=0.02)
    # The bytes that Sum moves, as a percentage of those that the copy moves.
    traffic_percent = 100 * (count + 1) / (2 * count)
    return {
        "TB/s": (count + 1)
        * arrays[0].nbytes
        * _CALL_COUNT
        / timer.compute_median_seconds("pallas")
        / 1e12,
        "% of copy": traffic_percent * timer.compute_speedup("pallas", "copy"),
        "XLA's, % of copy": traffic_percent * timer.compute_speedup("xla", "copy"),
    }


def _compile_implementations(
    function: Callable[..., jax.Array], arguments: Sequence[PyTree]
) -> dict[str, Callable[[], jax.Array]]:
    arguments = jax.device_put(arguments)
    runs = {
        kernels: functools.partial(
            _run_repeatedly,
            jax.jit(functools.partial(function, KernelConfig(kernels=kernels))),
            arguments,
        )
        for kernels in ("pallas", "xla")
    }
    if not jnp.array_equal(runs["pallas"](), runs["xla"]()):
        raise AssertionError("The Pallas and XLA implementations give different results.")
    return runs


def _run_repeatedly(function: Callable[..., jax.Array], arguments: Sequence[PyTree]) -> jax.Array:
    for _ in range(_CALL_COUNT):
        result = function(*arguments)
    return result.block_until_ready()
