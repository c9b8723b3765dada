"""Compiles the benchmark models for an H100 without a GPU, and inspects the kernels' PTX."""

import argparse
import contextlib
import dataclasses
import fnmatch
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import jax
import onnx
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies

import jaxort
from benchmarks import inputs, models, workloads
from benchmarks.accelerator import cases, simulated_gpu
from jaxort.cuda import graphs
from jaxort.cuda.graphs import is_capturable  # Not the simulated driver's.
from jaxort.kernels import backends
from jaxort.ort.providers import CUDA
from jaxort.runtime import compiler
from jaxort.runtime.compiler import Compiler
from jaxort.runtime.program import Program

_INT8_WGMMA = re.compile(r"wgmma\.mma_async\S*\.s32\.s8\.s8")


@contextlib.contextmanager
def _use_h100_target() -> Iterator[jax.Device]:
    """Mocks the device queries that jaxort and JAX make while they lower a program."""
    target = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    (device,) = topology.devices
    graphs.register_end_handler(device)
    with (
        mock.patch.object(graphs, "get_private_device", return_value=device),
        mock.patch.object(compiler, "supports_graphs", return_value=True),
        mock.patch.object(graphs, "is_capturable", is_capturable),
        mock.patch.object(backends, "get_local_devices", return_value=[device]),
        mock.patch.multiple(
            fused_attention_stablehlo,
            check_compute_capability=lambda capability: float(capability) <= 9,
            is_cuda_compute_capability_equal=lambda capability: capability == "9.0",
        ),
    ):
        yield device


def compile_for_h100(
    model: Path | onnx.ModelProto, calls: Sequence[inputs.Feeds], **options: str
) -> list[str]:
    """Returns the optimized HLO of each program that a session on an H100 would compile.

    The calls run on the simulated GPU, which finds the shapes that each stage gets. From JAX 0.12,
    cuDNN's attention compiles only with a GPU, so a program that has it gives its StableHLO.
    """
    compile_program, modules = Compiler.compile, []

    def compile_for_both(compiler: Compiler, *arguments: object) -> Program:
        compile_lowered = mock.patch.object(
            jax.stages.Lowered, "compile", autospec=True, side_effect=jax.stages.Lowered.compile
        )
        with _use_h100_target() as device, compile_lowered as spy:
            h100_compiler = dataclasses.replace(
                compiler, devices=dataclasses.replace(compiler.devices, members=(device,))
            )
            try:
                modules.append(compile_program(h100_compiler, *arguments).executable.as_text())
            except jax.errors.JaxRuntimeError as error:
                if "failed to resolve cuDNN support" not in str(error):
                    raise
                modules.append(spy.call_args.args[0].as_text())
        return compile_program(compiler, *arguments)

    providers = [(CUDA, {"cudnn_conv_algo_search": "DEFAULT"})]
    with simulated_gpu.simulate_gpu(), mock.patch.object(Compiler, "compile", compile_for_both):
        session = jaxort.InferenceSession(model, providers=providers, **options)
        for feeds in calls:
            session.run(None, feeds)
    return modules


def _compile_benchmark(name: str) -> None:
    if workload := workloads.ALL.get(name):
        compile_for_h100(models.get_model_path(workload.model), [workload.create_feeds()])
    else:
        (case,) = (case for case in cases.ALL if str(case) == name)
        compile_for_h100(case.path, [case.create_feeds()], **case.options)


def _check_kernels(name: str) -> bool:
    """Returns whether the kernels of the benchmark `name` pass all checks.

    It compiles in a subprocess, since Mosaic prints a kernel's PTX only on the first compilation.
    """
    source = f"import {__spec__.name} as module; module._compile_benchmark({name!r})"
    command = [sys.executable, "-c", source]
    environment = {"JAX_PLATFORMS": "cpu", "JAXORT_CACHE_MB": "0"}
    environment |= {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    kernels = output.split(".entry ")[1:]
    convolutions = [text for text in kernels if text.startswith("jaxort_convolution")]
    spills = [int(n) for n in re.findall(r"(\d+) bytes spill", output)]
    checks = {
        "it has no convolution kernel": "int8" in name and not convolutions,
        "a convolution has no int8 wgmma": not all(map(_INT8_WGMMA.search, convolutions)),
        "ptxas did not report every kernel": len(spills) != 2 * len(kernels),
        "a kernel spills registers": any(spills),
    }
    problems = [problem for problem, is_found in checks.items() if is_found]
    print(f"{name}, with {len(kernels)} Pallas kernels:", "; ".join(problems) or "OK", flush=True)
    return not problems


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="*", help="such as '*int8*'")
    all_names = [*map(str, cases.ALL), *workloads.ALL]
    if not (names := fnmatch.filter(all_names, parser.parse_args().pattern)):
        parser.error(f"the models are {all_names}")
    if failed := [name for name in names if not _check_kernels(name)]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
