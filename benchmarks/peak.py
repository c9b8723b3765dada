"""Bounds a model's run time from below, by its multiplication count and the CPU's peak rate."""

import collections
import math
import timeit
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
from jax.experimental import pallas as pl

from benchmarks.inputs import Feeds
from jaxort import pallas_cpu
from jaxort.kernels import loops, tiling
from jaxort.shapes.padding import allocate_aligned


def measure_peak_rate(dtype: str) -> float:
    """Returns the total rate of all cores, each multiplying one register tile from its L1 cache."""
    target = pallas_cpu.get_host_target()
    grid_size = 8 * pallas_cpu.get_host_thread_count()
    repeat_count = 2000
    depth = 64
    dot = target.integer_dot
    lhs_dtype, rhs_dtype, sum_dtype, group_size = {
        "float32": (np.float32, np.float32, np.float32, 1),
        "int8": (dot.lhs, np.int8, np.int32, dot.group),
    }[dtype]
    width = tiling.choose_tile_width(1024, np.dtype(sum_dtype), target)
    height = tiling.choose_tile_height(5040, width, np.dtype(sum_dtype), target)

    def run_tile_kernel(x_ref: loops.Ref, w_ref: loops.Ref, out_ref: loops.Ref) -> None:
        def accumulate_tile(_: jax.Array, sums: jax.Array) -> jax.Array:
            return loops.accumulate_matmul(sums, depth, lambda k: (x_ref[:, k], w_ref[k]))

        out_ref[...] = loops.run_loop(
            repeat_count, accumulate_tile, jax.lax.full((height, width), 0, sum_dtype)
        )

    result = jax.ShapeDtypeStruct((grid_size, height, width), sum_dtype)
    spec = pl.BlockSpec((None, height, width), lambda i: (i, 0, 0))
    call = jax.jit(
        pallas_cpu.pallas_call(run_tile_kernel, result, grid=(grid_size,), out_specs=spec)
    )
    x = np.ones((height, depth, group_size), lhs_dtype)
    w = np.ones((depth, width, group_size), rhs_dtype)
    seconds = min(timeit.repeat(lambda: call(x, w).block_until_ready(), number=1, repeat=200))
    return grid_size * repeat_count * height * width * depth * group_size / seconds


def measure_read_bandwidth() -> float:
    """Returns the bytes per second at which all cores sum an array that no cache can hold."""
    step_count, row_count, width = 64, 2**15, 64

    def sum_rows(x_ref: loops.Ref, out_ref: loops.Ref) -> None:
        def add_row(i: jax.Array, total: jax.Array) -> jax.Array:
            return total + x_ref[pallas_cpu.prefetch(i, x_ref[i + 16])]

        out_ref[...] = loops.run_loop(row_count, add_row, jax.lax.full((width,), 0, np.float32))

    call = pallas_cpu.pallas_call(
        sum_rows,
        jax.ShapeDtypeStruct((step_count, width), np.float32),
        grid=(step_count,),
        in_specs=[pl.BlockSpec((row_count, width), lambda i: (i, 0))],
        out_specs=pl.BlockSpec((None, width), lambda i: (i, 0)),
    )
    x = allocate_aligned((step_count * row_count, width), np.dtype(np.float32))
    x[...] = 1
    run = jax.jit(call)
    return x.nbytes / min(timeit.repeat(lambda: run(x).block_until_ready(), number=1, repeat=20))


def count_multiplications(path: Path, feeds: Feeds) -> collections.Counter[str]:
    """Counts the multiplications of the model's direct convolutions and matmuls, by dtype."""
    model = onnx.load(path)
    dequantized = {n.output[0] for n in model.graph.node if n.op_type == "DequantizeLinear"}
    contractions = [
        n for n in model.graph.node if n.op_type in ("Conv", "Gemm", "MatMul", "MatMulInteger")
    ]
    names = list(dict.fromkeys(name for n in contractions for name in (*n.input[:2], n.output[0])))
    for name in names:
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{name} shape"]))
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(f"{name} shape"))
    onnxruntime.set_default_logger_severity(3)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    shapes = dict(zip(names, results[len(results) - len(names) :], strict=True))

    counts: collections.Counter[str] = collections.Counter()
    for node in contractions:
        x, w, y = (shapes[name].tolist() for name in (*node.input[:2], node.output[0]))
        is_integer = node.op_type == "MatMulInteger" or dequantized.issuperset(node.input[:2])
        depth = math.prod(w[1:]) if node.op_type == "Conv" else x[-1]
        counts["int8" if is_integer else "float32"] += math.prod(y) * depth
    return counts
