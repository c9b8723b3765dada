"""The compilation of a stage for the CPU or for one GPU, as a job for the worker process."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from jaxort import jax_internals
from jaxort.cuda import driver
from jaxort.cuda.self_test import supports_graphs
from jaxort.lowering.plan import Stage
from jaxort.lowering.steps import Slot
from jaxort.ops.common import NeedsHostError
from jaxort.ops.context import LoweringContext
from jaxort.runtime.compiler import Compiler
from jaxort.runtime.compiler_options import CompilerOptions
from jaxort.runtime.devices import Devices, find_device
from jaxort.runtime.program import ProgramSpec
from jaxort.runtime.signatures import Signature
from jaxort.typing import PyTree


class CompileResult(NamedTuple):
    spec: ProgramSpec
    content: bytes  # For `Program.from_bytes`.
    seconds: float


@dataclasses.dataclass(frozen=True)
class CompileJob:
    """The arguments of `Compiler.compile`. Large weights are represented by their types."""

    stage: Stage
    weights: Mapping[Slot, PyTree]
    context: LoweringContext
    options: CompilerOptions
    keeps_subnormals: bool
    gpu: tuple[str, int] | None  # Its platform and its id.
    signature: Signature
    earlier_sizes: Sequence[Sequence[int]]

    @classmethod
    def from_compiler(
        cls, compiler: Compiler, signature: Signature, earlier_sizes: Sequence[Sequence[int]]
    ) -> "CompileJob":
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in compiler.large_weights]
        device = compiler.devices.local_device
        return cls(
            compiler.stage,
            compiler.replace_weights(types, lambda x: x),
            compiler.context,
            compiler.options,
            compiler.devices.keeps_subnormals,
            (device.platform, device.id) if compiler.devices.context else None,
            signature,
            earlier_sizes,
        )

    def __call__(self) -> CompileResult | None:
        """Returns None if the stage can only be compiled in parts, which the interpreter beats."""
        start_time = time.perf_counter()
        devices = self._create_devices()
        compiler = Compiler(self.stage, self.weights, self.context, devices, self.options)
        try:
            with jax_internals.use_default_config(), jax.default_device(devices.local_device):
                program = compiler.compile(self.signature, self.earlier_sizes)
        except NeedsHostError:
            return None
        return CompileResult(program.spec, program.to_bytes(), time.perf_counter() - start_time)

    def _create_devices(self) -> Devices:
        if self.gpu is None:
            return Devices.from_cpu(self.context.config.threads, self.keeps_subnormals)
        device = find_device(*self.gpu)
        context = driver.find_context(device)
        # A program without a graph would be slower than the padded one that it replaces.
        if not (context and supports_graphs(context)):
            raise RuntimeError(f"the worker process cannot capture CUDA graphs on {device}")
        return Devices((device,), context=context)
