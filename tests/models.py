"""Builds small ONNX models, and compares jaxort with onnxruntime on them."""

import collections
import contextlib
import ctypes
import mmap
import re
import subprocess
import sys
import textwrap
from unittest import mock

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import jaxort
from jaxort.ops import catalog  # noqa: F401  # Tests patch the registry, which must be complete.
from jaxort.shapes import padding

ON_CPU = jax.default_backend() == "cpu"
# By default an accelerator multiplies float32 in TF32, which keeps 10 bits of each factor.
DEFAULT_PRECISION_TOLERANCE = 1e-5 if ON_CPU else 4e-3


def parse_model(graph, opset=21, ml_opset=3, **initializers):
    """Returns a model for `graph`, which is in ONNX's text format."""
    other_opsets = f'"ai.onnx.ml" : {ml_opset}, "com.microsoft" : 1, "custom" : 1'
    header = f'<ir_version: 10, opset_import: ["" : {opset}, {other_opsets}]>'
    model = onnx.parser.parse_model(f"{header} test {graph}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()
    )
    return model


def make_node_model(op_type, inputs, *, fed=None, opset=21, outputs=1, domain="", **attributes):
    """Returns a model of one node, and its feeds. Inputs with indices not in `fed` are constant."""
    arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    feeds = {name: x for name, x in arrays.items() if fed is None or int(name[1:]) in fed}
    model = parse_model(
        "() => () {}", opset, **{name: x for name, x in arrays.items() if name not in feeds}
    )
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    model.graph.node.append(
        helper.make_node(op_type, names, results, "node", domain=domain, **attributes)
    )
    for name, x in feeds.items():
        model.graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        )
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, results))
    return model, feeds


def clear_input_sizes(model):
    for value in model.graph.input:
        for size in value.type.tensor_type.shape.dim:
            size.Clear()
    return model


def fix_input_sizes(model, feeds):
    """Declares the shapes of `feeds` as the only ones that `model` accepts."""
    for value in model.graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
        ):
            dim.dim_value = size
    return model


def create_session(model, **options):
    """Returns a session that computes in float32 on any device, without background autotuning."""
    providers = None
    if jax.default_backend() == "gpu":
        providers = [("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"})]
    return jaxort.InferenceSession(
        model, **{"precision": "float32", "providers": providers} | options
    )


def run_node(op_type, inputs, **keywords):
    model, feeds = make_node_model(op_type, inputs, **keywords)
    results = create_session(model).run(None, feeds)
    return results[0] if len(results) == 1 else results


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual, expected)
    if expected.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_agrees(model, feeds, tolerance=1e-5, **options):
    """Asserts that jaxort's outputs match onnxruntime's, and returns the session."""
    session = create_session(model, **options)
    for actual, expected in zip(
        session.run(None, feeds), run_onnxruntime(model, feeds), strict=True
    ):
        assert_close(actual, expected, tolerance)
    return session


def assert_node_agrees(op_type, inputs, tolerance=1e-5, **keywords):
    """Compares with all inputs fed, with only the first fed, and with all constant."""
    for fed in dict.fromkeys([tuple(range(len(inputs))), (0,), ()]):
        assert_agrees(*make_node_model(op_type, inputs, fed=fed, **keywords), tolerance)


def count_device_steps(session):
    """Counts, by `op_type`, the steps that each call runs on the device."""
    stages = session._loaded.executor.plan.stages
    return collections.Counter(
        step.op_type for stage in stages for step in stage.steps if not step.on_host
    )


def get_executables(session):
    return [
        each.executable
        for stage in session._loaded.executor.program_caches.values()
        for each in stage
    ]


@contextlib.contextmanager
def record_compilations():
    """Yields a list that gets the duration of each XLA compilation."""
    durations = []

    def record_event(event, seconds, **_):
        durations.extend([seconds] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield durations
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def get_poison_value(dtype):
    dtype = np.dtype(dtype)
    return np.array(jax.numpy.iinfo(dtype).max if "int" in dtype.name else np.nan, dtype)


def use_poisoned_padding():
    """Returns a context in which padding holds NaN, the maximum integer, or true."""
    return mock.patch.multiple(
        padding,
        get_padding_value=get_poison_value,
        allocate_aligned=lambda shape, dtype: np.full(shape, get_poison_value(dtype)),
    )


def assert_agrees_on_all_feeds(model, calls, tolerance=1e-5, **options):
    """Compares one session on all the feeds in `calls`, with poisoned padding, and returns it."""
    session = create_session(model, **options)
    with use_poisoned_padding():
        for feeds in calls:
            for actual, expected in zip(
                session.run(None, feeds), run_onnxruntime(model, feeds), strict=True
            ):
                jax.tree.map(lambda x, y: assert_close(x, y, tolerance), actual, expected)
    return session


def get_compiled_text(session):
    return "\n".join(program.as_text() for program in get_executables(session))


def count_kernel_calls(text):
    return len(re.findall(r'custom_call_target="jaxort_kernel"|custom_call @jaxort_kernel', text))


def sample_array(rng, shape, dtype=np.float32):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def run_python(source):
    """Runs `source` in a subprocess, and returns its standard output."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def allocate_between_guard_pages(x):
    """Copies `x`, which must fill whole pages, between two inaccessible pages."""
    memory = np.frombuffer(mmap.mmap(-1, x.nbytes + 2 * mmap.PAGESIZE), np.uint8)
    inner = memory[mmap.PAGESIZE : -mmap.PAGESIZE].view(x.dtype).reshape(x.shape)
    inner[...] = x
    for address in (memory.ctypes.data, inner.ctypes.data + x.nbytes):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, 0) == 0
    return inner
