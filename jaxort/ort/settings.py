"""SessionOptions, RunOptions and their enumerations. docs/session.md says which have an effect."""

import dataclasses
import enum
from collections.abc import Buffer, Sequence

from jaxort import errors
from jaxort.ort.values import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclasses.dataclass(slots=True)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    _free_dimensions: dict[str, int] = dataclasses.field(default_factory=dict, repr=False)
    _denoted_dimensions: dict[str | None, int] = dataclasses.field(default_factory=dict, repr=False)
    _initializers: dict[str, OrtValue] = dataclasses.field(default_factory=dict, repr=False)
    _shared_names: set[str] = dataclasses.field(default_factory=set, repr=False)
    _files: dict[str, bytes] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def _should_optimize(self) -> bool:
        return self.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _get_config_entry(self, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._free_dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_dimensions[denotation] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Overrides the initializer `name`.

        A model without that initializer ignores it, so several models can share these options.
        """
        self._initializers[name] = value
        self._shared_names.add(name)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Buffer], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = bytes(buffer)[:length]

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented(
            f"jaxort cannot call the operators in {path}. jaxort.register_op adds one in JAX."
        )


@dataclasses.dataclass(slots=True)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _get_config_entry(self, key)


def _get_config_entry(options: SessionOptions | RunOptions, key: str) -> str:
    if key not in options._entries:
        raise RuntimeError(f"{type(options).__name__} has no configuration entry {key!r}.")
    return options._entries[key]
