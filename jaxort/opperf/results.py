"""Benchmark results and their JSON format. docs/opperf.md describes each field."""

import dataclasses
import json
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxort import errors
from jaxort.opperf.documents import Bar, Document

# Adding a field does not require a new version. Changing one does.
FORMAT, VERSION = "jaxort.opperf", 1


@dataclasses.dataclass
class Row:
    """The measurements of one case. A field that was not measured is None."""

    operator: str
    variant: str
    category: str
    size: str
    inputs: str = ""
    attributes: str = ""
    runs: int | None = None
    p50_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    backward_ms: float | None = None
    compile_ms: float | None = None
    peak_memory_bytes: int | None = None
    onnxruntime_ms: float | None = None
    speedup: float | None = None
    difference: float | None = None
    agrees: bool | None = None
    failure: str | None = None
    onnxruntime_failure: str | None = None

    @property
    def name(self) -> str:
        return f"{self.operator} ({self.variant})" if self.variant else self.operator

    @property
    def fault(self) -> str | None:
        return "failed" if self.failure else "WRONG" if self.agrees is False else None

    def get_case_columns(self) -> dict[str, str]:
        """Returns the table columns that identify the case."""
        inputs = self.inputs if len(self.inputs) <= 48 else f"{self.inputs[:45]}..."
        return {"case": self.name, "size": self.size, "inputs": inputs}

    def make_bar(self, ratio: float) -> Bar:
        return Bar(f"{self.name}  {self.inputs.partition(' ')[0]}", ratio)


@dataclasses.dataclass(frozen=True)
class Results(Document):
    """One row for each case, and the environment in which they were measured."""

    environment: Mapping[str, Any]
    rows: Sequence[Row]

    @property
    def is_good(self) -> bool:
        """Whether no case failed or computed an incorrect result."""
        return not any(row.fault for row in self.rows)

    def summary(self) -> list[dict[str, Any]]:
        """Returns the speedups over onnxruntime, by category and overall, of the correct cases."""
        return summarize_speedups((row, None if row.fault else row.speedup) for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "environment": dict(self.environment),
            "summary": self.summary(),
            "rows": list(map(dataclasses.asdict, self.rows)),
        }

    def _get_tables(self) -> dict[str, list[dict[str, Any]]]:
        return {
            "Environment": [{"setting": key, "value": x} for key, x in self.environment.items()],
            "Cases": list(map(_get_columns, self.rows)),
            "Not compared": [
                {
                    "case": row.name,
                    "size": row.size,
                    "reason": _trim_message(row.onnxruntime_failure),
                }
                for row in self.rows
                if row.onnxruntime_failure
            ],
            "Speedup over onnxruntime": self.summary(),
            "Faults": [
                row.get_case_columns() | {"fault": row.failure or "It differs from onnxruntime."}
                for row in self.rows
                if row.fault
            ],
        }

    def _get_chart(self) -> tuple[str, list[Bar]]:
        rows = [row for row in self.rows if not row.fault]
        if bars := [row.make_bar(row.speedup) for row in rows if row.speedup]:
            return "speedup over onnxruntime", bars
        return "milliseconds", [row.make_bar(row.p50_ms) for row in rows if row.p50_ms]


def summarize_speedups(speedups: Iterable[tuple[Row, float | None]]) -> list[dict[str, Any]]:
    groups: dict[str, list[float]] = {}
    for row, speedup in speedups:
        if speedup:
            groups.setdefault(row.category, []).append(speedup)
    overall = [speedup for group in groups.values() for speedup in group]
    return [
        {
            "category": name,
            "cases": len(group),
            "geometric_mean": statistics.geometric_mean(group),
            "least": min(group),
        }
        for name, group in [*groups.items(), ("all", overall)]
        if group
    ]


def load(path: str | os.PathLike) -> Results:
    """Reads a JSON file that `Results.save` wrote, in this release or an earlier one."""
    content = Path(path).read_bytes()
    with errors.wrap_errors(errors.InvalidArgument, f"{path} holds no results of opperf"):
        data = json.loads(content)
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if data["version"] != VERSION:
            raise errors.InvalidArgument(
                f"{path} has version {data['version']!r}, and this jaxort reads up to {VERSION}."
            )
        return Results(dict(data["environment"]), list(map(_parse_row, data["rows"])))


def _parse_row(data: Mapping[str, Any]) -> Row:
    values: dict[str, Any] = {}
    for field in (candidate for candidate in dataclasses.fields(Row) if candidate.name in data):
        x, field_type = data[field.name], field.type
        values[field.name] = x = float(x) if type(x) is int and field_type == float | None else x
        is_number = isinstance(x, int | float)
        if not isinstance(x, field_type) or (is_number and not 0 <= x < math.inf):  # type: ignore[arg-type]
            raise ValueError(f"a row's {field.name} is {x!r}")
    return Row(**values)


def _trim_message(message: str) -> str:
    """Returns the end of `message`, because onnxruntime's messages start with a source location."""
    return message if len(message := message.strip()) <= 100 else f"...{message[-97:]}"


def _get_columns(row: Row) -> dict[str, Any]:
    return row.get_case_columns() | {
        "p50_ms": row.p50_ms,
        "p90_ms": row.p90_ms,
        "p99_ms": row.p99_ms,
        "backward_ms": row.backward_ms,
        "compile_ms": row.compile_ms,
        "peak_MB": row.peak_memory_bytes and row.peak_memory_bytes / 1e6,
        "onnxruntime_ms": row.onnxruntime_ms,
        "speedup": row.speedup,
        "answer": row.fault or ("agrees" if row.agrees else "unchecked"),
    }
