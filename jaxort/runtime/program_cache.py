"""Finds what runs a call of a stage: a program in memory or on disk, the interpreter, or XLA."""

import concurrent.futures
import dataclasses
import enum
import functools
import itertools
import logging
import threading
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxort import garbage_collection, jax_internals
from jaxort.config import CacheConfig
from jaxort.graph.frozen_array import FrozenArray
from jaxort.interpreter import BufferPool
from jaxort.lowering.steps import Slot
from jaxort.ops.common import NeedsHostError
from jaxort.runtime import (
    disk_cache,
    entry_selection,
    fingerprints,
    remote_compilation,
    search,
    worker,
    zero_copy,
)
from jaxort.runtime.compile_job import CompileJob, CompileResult
from jaxort.runtime.compiler import Compiler
from jaxort.runtime.devices import Devices
from jaxort.runtime.interpreted_stage import InterpretedCall, InterpretedStage
from jaxort.runtime.program import BoundProgram, Program, ProgramSpec
from jaxort.runtime.provenance import Requirements
from jaxort.runtime.signatures import Signature
from jaxort.shapes import buckets, unbounded
from jaxort.typing import PyTree

logger = logging.getLogger(__name__)

_MAX_PROGRAMS = 256  # Beyond this, the least recently used program is evicted.
_MAX_SIGNATURES = 1024  # The number of signatures whose bound programs are cached.
# After this many consecutive calls, a signature gets a program without padding.
_CALLS_BEFORE_SPECIALIZING = 256
_REPEATING = "This shape keeps repeating"


class CompileMode(enum.Enum):
    BACKGROUND = enum.auto()  # A worker compiles, if the interpreter or a program can serve.
    BLOCKING = enum.auto()  # The call waits for its program.
    DETERMINISTIC = enum.auto()  # Blocking, with a program that depends on the call's sizes alone.


class ProgramCache:
    """The programs of one stage. One thread compiles at a time, and cache hits do not wait."""

    def __init__(
        self,
        compiler: Compiler,
        mode: CompileMode,
        cache: CacheConfig,
        pool: BufferPool,
        resident_bytes: int,
    ) -> None:
        """`resident_bytes` is the size of all the model's weights."""
        self.compiler, self.feed_slots = compiler, compiler.feed_slots
        self.weights = compiler.large_weights
        self._mode, self._cache_config, self._resident_bytes = mode, cache, resident_bytes
        self._uses_worker = mode is CompileMode.BACKGROUND and compiler.supports_worker
        is_interpreted = self._uses_worker and compiler.devices.is_cpu
        self._interpreter = InterpretedStage(compiler, pool) if is_interpreted else None
        self._programs: dict[Hashable, list[Program]] = {}  # By `_get_group`.
        self._inherited_programs: dict[Hashable, list[Program]] = {}  # From before a fork.
        self._bound_programs: dict[Hashable, BoundProgram | InterpretedCall] = {}
        self._jobs: list[concurrent.futures.Future[None]] = []
        self._partition_reason: str | None = None
        self._clock = itertools.count()
        self._previous_call: tuple[BoundProgram | None, int] = None, 0
        self._lock = threading.Lock()

    def get_program(
        self,
        arguments: Sequence[Any],
        static_arguments: Sequence[FrozenArray],
        must_compile: bool = False,
    ) -> BoundProgram | InterpretedCall:
        """Returns what runs a call, or raises `NeedsHostError` if the stage needs partitioning."""
        if self._partition_reason is not None:
            raise NeedsHostError(self._partition_reason)
        key = (jax.enable_x64.value, *static_arguments, *[(x.shape, x.dtype) for x in arguments])
        bound_programs = self._bound_programs  # A new program replaces this dict.
        if (bound := bound_programs.get(key)) is None or must_compile:
            bound = self._find_program(_make_signature(arguments, static_arguments), must_compile)
            if len(bound_programs) >= _MAX_SIGNATURES:
                bound_programs.clear()
            bound_programs[key] = bound
        if isinstance(bound, InterpretedCall):
            if self._interpreter and self._interpreter.should_compile(bound):
                bound.bucket.is_submitted = True
                samples = list(self._interpreter.samples[bound.signature.structure])
                self._submit_compilation(bound.signature, samples)
            return bound
        previous, repeat_count = self._previous_call
        self._previous_call = bound, repeat_count + 1 if bound is previous else 1
        if repeat_count == _CALLS_BEFORE_SPECIALIZING and bound is previous:
            self._specialize_program(bound.program, _make_signature(arguments, static_arguments))
        bound.program.last_used = next(self._clock)
        return bound

    @property
    def has_begun_repeating(self) -> bool:
        """Whether the last call was the second in a row with its signature and program."""
        return self._previous_call[1] == 2 and self._partition_reason is None

    def __iter__(self) -> Iterator[Program]:
        return itertools.chain(*self._programs.values())

    def wait_for_jobs(self) -> None:
        """Waits for the compilations and the autotuning that are under way in the background."""
        while not all(job.done() for job in self._jobs):  # A compilation may submit autotuning.
            concurrent.futures.wait(self._jobs)

    def reset_after_fork(self, devices: Devices, weights: Mapping[Slot, PyTree]) -> None:
        """Switches to a new client. Each of the parent's programs is reloaded at its first use."""
        weights = {slot: weights[slot] for slot in self.compiler.weights}
        self.compiler = dataclasses.replace(self.compiler, devices=devices, weights=weights)
        self.weights = self.compiler.large_weights
        for group, programs in self._programs.items():
            inherited = self._inherited_programs.setdefault(group, [])
            inherited += [program for program in programs if program.is_serializable]
        self._programs, self._bound_programs, self._jobs = {}, {}, []
        if self._interpreter:
            self._interpreter.reset_buckets()

    def _find_program(
        self, signature: Signature, must_compile: bool
    ) -> BoundProgram | InterpretedCall:
        if self._inherited_programs:
            with self._lock:
                self._reload_inherited_programs(signature)
        if not must_compile and (bound := self._find_in_memory(signature)):
            return bound
        with self._lock:
            if self._partition_reason is not None:
                raise NeedsHostError(self._partition_reason)
            try:
                if must_compile:  # The trace is for later calls, whose sizes may have no program.
                    self._add_trace(signature)
                    if not self._find_compiled(signature) and not self._load_program(signature):
                        self._compile_program(signature)
                elif not (
                    self._find_in_memory(signature)
                    or self._load_program(signature)
                    or self._add_trace(signature)
                ):
                    self._compile_program(signature)
            except NeedsHostError as error:
                logger.info("Partitioning a stage. %s", error)
                self._partition_reason = str(error)
                self._open_disk_cache(signature).add_entry(str(error), bytes)
                raise
            bound = self._find_in_memory(signature)
            assert bound is not None
            return bound

    def _reload_inherited_programs(self, signature: Signature) -> None:
        programs = self._inherited_programs.get(self._get_group(signature), [])
        for program in list(programs):
            if _match_sizes(program.spec, signature.sizes, exact=False) is not None:
                programs.remove(program)
                content, devices = program.to_bytes(), self.compiler.devices
                self._add_program(signature, Program.from_bytes(program.spec, content, devices))

    def _find_in_memory(self, signature: Signature) -> BoundProgram | InterpretedCall | None:
        bound, interpreter = self._find_compiled(signature), self._interpreter
        return bound if bound or not interpreter else interpreter.find_call(signature)

    def _find_compiled(self, signature: Signature, exact: bool = False) -> BoundProgram | None:
        for program in self._programs.get(self._get_group(signature), ()):
            if (symbol_values := _match_sizes(program.spec, signature.sizes, exact)) is not None:
                return program.bind_symbols(symbol_values)
        return None

    def _add_trace(self, signature: Signature) -> bool:
        """Returns whether the interpreter now supports `signature`."""
        if self._interpreter and not self._interpreter.find_call(signature):
            try:
                self._interpreter.add_trace(signature)
            except NotImplementedError as error:
                logger.info("A stage cannot be interpreted, so its calls compile: %s.", error)
                self._interpreter = None
        return self._interpreter is not None

    def _load_program(self, signature: Signature, exact: bool = False) -> bool:
        """Returns whether the disk cache had a program. A `str` header is a partition reason."""
        if (cache := self._open_disk_cache(signature)).directory is None:
            return False
        entries = entry_selection.select_entries(cache, self._requirements)
        for entry in entries:
            if isinstance(entry.header, str):
                raise NeedsHostError(entry.header)
        rank_threads = self._requirements.rank_thread_count
        entries.sort(
            key=lambda e: (rank_threads(e.provenance), e.header.constraints.input_symbol_count)
        )
        for entry in entries:
            if _match_sizes(entry.header, signature.sizes, exact) is not None:
                devices = self.compiler.devices
                if program := entry.load(
                    functools.partial(Program.from_bytes, entry.header, devices=devices)
                ):
                    entry_selection.log_thread_count(entry, self._requirements)
                    self._add_program(signature, program)
                    return True
        return False

    def _compile_program(self, signature: Signature, exact: bool = False) -> None:
        """Compiles on the calling thread, with a symbol for each size that is known to vary."""
        cache = self._open_disk_cache(signature)
        specs = [program.spec for program in self._programs.get(self._get_group(signature), ())]
        specs += [
            entry.header for entry in cache.list_entries() if not isinstance(entry.header, str)
        ]
        earlier_sizes = [] if exact else [spec.sample_sizes for spec in specs]
        if self._mode is CompileMode.DETERMINISTIC:
            infos = self.compiler.describe_sizes(signature)
            earlier_sizes = [tuple(unbounded.vary_open_sizes(signature.sizes, infos))]
        start_time = time.perf_counter()
        with garbage_collection.free_new_cycles():
            program = self.compiler.compile(signature, earlier_sizes)
        reason = _REPEATING if exact else _describe_cache_miss(specs, signature.sizes)
        _log_compilation(program.spec, time.perf_counter() - start_time, reason)
        if remote_compilation.is_enabled and self.compiler.devices.thread_count:
            program.is_serializable = False
        else:
            cache.add_entry(program.spec, program.to_bytes)
        self._add_program(signature, program)

    def _specialize_program(self, program: Program, signature: Signature) -> None:
        """Replaces a padded `program` by one for exactly `signature`."""
        if (
            not program.spec.constraints.input_symbol_count
            or self._mode is CompileMode.DETERMINISTIC
        ):
            return
        if self._uses_worker:
            return self._submit_compilation(signature, [])
        with self._lock:
            if not (self._find_compiled(signature, True) or self._load_program(signature, True)):
                self._compile_program(signature, exact=True)

    def _submit_compilation(
        self, signature: Signature, earlier_sizes: Sequence[Sequence[int]]
    ) -> None:
        exact = all(sizes == signature.sizes for sizes in earlier_sizes)

        def create_job(self: ProgramCache) -> CompileJob | None:
            with self._lock, jax_internals.use_default_config():
                if self._find_compiled(signature, exact) or self._load_program(signature, exact):
                    return None
                return CompileJob.from_compiler(self.compiler, signature, earlier_sizes)

        def install_program(self: ProgramCache, result: CompileResult | None) -> None:
            if result is not None:
                spec, content, seconds = result
                with self._lock, jax_internals.use_default_config():
                    self._add_program(
                        signature, Program.from_bytes(spec, content, self.compiler.devices)
                    )
                    self._open_disk_cache(signature).add_entry(spec, lambda: content)
                _log_compilation(spec, seconds, _REPEATING if exact else "This range is frequent")

        self._track_job(worker.submit_job(self, create_job, install_program))

    def _track_job(self, future: concurrent.futures.Future[None]) -> None:
        self._jobs = [*(job for job in self._jobs if not job.done()), future]

    def _add_program(self, signature: Signature, program: Program) -> None:
        """Adds `program`. Other threads read the containers, so they are replaced."""
        devices, group = self.compiler.devices, self._get_group(signature)

        devices.check_program_memory(self._resident_bytes, program.executable)
        program.last_used = next(self._clock)
        programs = dict(self._programs)
        programs[group] = sorted(
            [*programs.get(group, ()), program], key=lambda p: p.spec.constraints.input_symbol_count
        )
        if sum(map(len, programs.values())) > _MAX_PROGRAMS:
            oldest = min(self, key=lambda p: p.last_used)
            remaining = ((key, [p for p in ps if p is not oldest]) for key, ps in programs.items())
            programs = {key: ps for key, ps in remaining if ps}
        self._programs, self._bound_programs = programs, {}
        if program.pending_search:
            cache = self._open_disk_cache(signature)
            self._track_job(search.submit_search(program, devices, cache, self._resident_bytes))

    def _get_group(self, signature: Signature) -> Hashable:
        """Returns the key of the programs that may serve `signature`."""
        if self._mode is CompileMode.DETERMINISTIC:
            return (
                signature.structure,
                buckets.get_bucket_key(signature.sizes),
                signature.equality_pattern,
            )
        return signature.structure

    def _open_disk_cache(self, signature: Signature) -> disk_cache.DiskCache:
        if self.compiler.devices.is_multi_device:  # All processes must select the same program.
            return disk_cache.DiskCache()
        group = self._get_group(signature)
        cache = disk_cache.open_cache(self._cache_config, lambda: (self._fingerprint, group))
        if cache.directory is None:
            return cache
        return dataclasses.replace(cache, provenance=self._requirements.expected)

    @functools.cached_property
    def _requirements(self) -> Requirements:
        return fingerprints.get_requirements(
            self.compiler,
            is_export=self._cache_config.is_export,
            is_deterministic=self._mode is CompileMode.DETERMINISTIC,
        )

    @functools.cached_property
    def _fingerprint(self) -> bytes:
        return fingerprints.hash_compiler(self.compiler)


def _make_signature(arguments: Sequence[Any], static_arguments: Sequence[FrozenArray]) -> Signature:
    zero_copy_indices = [i for i, x in enumerate(arguments) if zero_copy.should_alias(x)]
    return Signature([(x.shape, x.dtype) for x in arguments], static_arguments, zero_copy_indices)


def _match_sizes(spec: ProgramSpec, input_sizes: Sequence[int], exact: bool) -> list[Any] | None:
    """Returns the values of the program's symbols, or None if it does not support the sizes."""
    if exact and spec.constraints.input_symbol_count:
        return None
    return spec.constraints.match_sizes(input_sizes)


def _log_compilation(spec: ProgramSpec, seconds: float, reason: str) -> None:
    specializations = spec.constraints.describe_specializations()
    logger.info(
        "Compiled in %.1f s for %s. %s.%s", seconds, spec.constraints, reason, specializations
    )


def _describe_cache_miss(specs: Sequence[ProgramSpec], input_sizes: Sequence[int]) -> str:
    """Explains why none of the programs with `specs` supports `input_sizes`."""
    if not specs:
        return "It is the first call with these ranks and dtypes"
    violations = filter(None, (spec.constraints.find_violation(input_sizes) for spec in specs))
    return next(
        (f"In the program for this range, {violation}" for violation in violations),
        "No program had this range",
    )
