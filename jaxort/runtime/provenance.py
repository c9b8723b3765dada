"""What a cached program was compiled with and for, and whether this process may use it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Provenance:
    """It is stored unencrypted, so that a process with another key can explain its cache miss.

    Attributes:
        settings: The versions, target and options that are part of the key, by display name.
        cpu_features: The CPU features that the machine code may use, as LLVM names them.
        thread_count: The number of threads that the kernels were planned for, or 0 off the CPU.
        is_exported: Whether the program was compiled for deployment on other machines.
    """

    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    cpu_features: Sequence[str] = ()
    thread_count: int = 0
    is_exported: bool = False

    def to_bytes(self) -> bytes:
        """Returns one line of JSON."""
        return json.dumps(vars(self)).encode() + b"\n"

    @classmethod
    def from_bytes(cls, line: bytes) -> "Provenance":
        fields = json.loads(line)
        return cls(**fields | {"cpu_features": tuple(fields["cpu_features"])})


@dataclasses.dataclass(frozen=True)
class Requirements:
    """The conditions under which a session uses a cached program.

    Attributes:
        expected: The provenance of a program that the session compiles itself.
        host_features: The features of this CPU.
        limits_threads: Whether the session must use fewer threads than the host has.
        is_exact: Whether only a program for the expected features and threads is acceptable.
    """

    expected: Provenance
    host_features: frozenset[str]
    limits_threads: bool
    is_exact: bool

    def find_mismatches(self, actual: Provenance) -> list[str]:
        """Returns the reasons why a program with the provenance `actual` cannot be used."""
        expected = self.expected
        reasons = [
            f"{name} is {actual.settings.get(name)} there and {value} here"
            for name, value in expected.settings.items()
            if actual.settings.get(name) != value
        ]
        if missing := sorted(set(actual.cpu_features) - self.host_features):
            reasons.append(f"this CPU lacks {', '.join(missing)}")
        elif self.is_exact and actual.cpu_features != expected.cpu_features:
            reasons.append("the code is for other CPU features")
        if not self._accepts_thread_count(actual):
            reasons.append(
                f"the thread count is {actual.thread_count} there and {expected.thread_count} here"
            )
        if expected.is_exported and not actual.is_exported:
            reasons.append("it was not compiled for deployment")
        return reasons

    def rank_thread_count(self, actual: Provenance) -> tuple[bool, int]:
        """Returns a sort key that prefers programs which use all threads, then the closest."""
        surplus = actual.thread_count - self.expected.thread_count
        return surplus < 0, abs(surplus)

    def _accepts_thread_count(self, actual: Provenance) -> bool:
        """A program runs on the fewer of its planned threads and the host's."""
        if actual.thread_count == self.expected.thread_count:
            return True
        if self.is_exact:
            return False
        if actual.thread_count > self.expected.thread_count:
            return not self.limits_threads
        # Otherwise one single-threaded session would slow down all later ones.
        return actual.is_exported
