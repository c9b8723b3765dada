"""The models, precisions and batch sizes that are measured."""

import concurrent.futures
import dataclasses
import multiprocessing
from collections.abc import Iterable
from pathlib import Path

from benchmarks import inputs, models

# Maps a precision to the model's dtype and the maximum relative L2 error against onnxruntime on a
# CPU.
_PRECISIONS = {
    "tensorfloat32": ("float32", 3e-3),
    "bfloat16": ("float32", 3e-2),
    "float16": ("float16", 1e-2),
    "int8": ("int8", 3e-2),
}


@dataclasses.dataclass(frozen=True)
class Case:
    network: str
    precision: str
    batch_size: int

    def __str__(self) -> str:
        return f"{self.network}-{self.precision}-{self.batch_size}"

    @property
    def path(self) -> Path:
        return models.get_model_path(f"seeded_{self.network}_{_PRECISIONS[self.precision][0]}")

    @property
    def tolerance(self) -> float:
        """The maximum error. MobileNetV2 amplifies rounding errors, to 2e-2 in float16 on a CPU."""
        return _PRECISIONS[self.precision][1] * (4 if self.network == "mobilenetv2" else 1)

    @property
    def options(self) -> dict[str, str]:
        return {"precision": "bfloat16"} if self.precision == "bfloat16" else {}

    def create_feeds(self) -> inputs.Feeds:
        dtype = "float16" if self.precision == "float16" else "float32"
        return inputs.create_seeded_network_feeds(self.network, self.batch_size, dtype)


_NETWORKS = ("resnet50", "mobilenetv2", "bert", "vit", "whisper")

ALL = [
    *(Case(network, "float16", batch) for network in _NETWORKS for batch in (1, 64)),
    *(Case("resnet50", "int8", batch) for batch in (1, 64)),
    *(Case(network, "tensorfloat32", 1) for network in ("resnet50", "bert")),
    Case("vit", "bfloat16", 64),
]


def create_process_pool(worker_count: int) -> concurrent.futures.Executor:
    """Returns an executor that spawns a new process for each task."""
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(worker_count, context, max_tasks_per_child=1)


def export_models(cases: Iterable[Case]) -> None:
    """Creates the model files of `cases`, in one process per network."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.network, []).append(case)
    with create_process_pool(len(groups)) as processes:
        list(processes.map(_get_model_paths, groups.values()))


def _get_model_paths(cases: Iterable[Case]) -> list[Path]:
    return [case.path for case in cases]
