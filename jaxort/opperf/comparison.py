"""Compares the results of two runs, case by case."""

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from jaxort.opperf.documents import Bar, Document
from jaxort.opperf.results import Results, Row, load, summarize_speedups


@dataclasses.dataclass(frozen=True)
class RowPair:
    """The rows of one case in both runs. A row is None if its run lacks the case."""

    before: Row | None
    after: Row | None

    @property
    def row(self) -> Row:
        row = self.after or self.before
        assert row is not None
        return row

    @property
    def speedup(self) -> float | None:
        return self._compute_speedup("p50_ms")

    def get_columns(self) -> dict[str, Any]:
        return self.row.get_case_columns() | {
            "before_ms": self.before and self.before.p50_ms,
            "after_ms": self.after and self.after.p50_ms,
            "speedup": self.speedup,
            "backward_speedup": self._compute_speedup("backward_ms"),
            "compile_speedup": self._compute_speedup("compile_ms"),
            "before": self.before.fault if self.before else "absent",
            "after": self.after.fault if self.after else "absent",
        }

    def _compute_speedup(self, field: str) -> float | None:
        old, new = (
            getattr(row, field) if row and not row.fault else None
            for row in (self.before, self.after)
        )
        return old / new if old and new else None


@dataclasses.dataclass(frozen=True)
class Comparison(Document):
    changes: Sequence[RowPair]

    @property
    def is_good(self) -> bool:
        """Whether no case of the later run failed or computed an incorrect result."""
        return not any(change.after and change.after.fault for change in self.changes)

    def summary(self) -> list[dict[str, Any]]:
        """Returns the speedups of the later run, by category and overall."""
        return summarize_speedups((change.row, change.speedup) for change in self.changes)

    def to_dict(self) -> dict[str, Any]:
        rows = [change.get_columns() | _get_case_key(change.row) for change in self.changes]
        return {"summary": self.summary(), "rows": rows}

    def _get_tables(self) -> dict[str, list[dict[str, Any]]]:
        cases = [change.get_columns() for change in self.changes]
        return {"Cases": cases, "Speedup over the earlier run": self.summary()}

    def _get_chart(self) -> tuple[str, list[Bar]]:
        bars = [change.row.make_bar(change.speedup) for change in self.changes if change.speedup]
        return "speedup over the earlier run", bars


def compare(before: Results | str | os.PathLike, after: Results | str | os.PathLike) -> Comparison:
    """Matches cases by operator, inputs and attributes. Each run is a `Results` or a JSON path."""
    old, new = (run if isinstance(run, Results) else load(run) for run in (before, after))
    unmatched: dict[tuple[str, ...], list[Row]] = collections.defaultdict(list)
    for row in old.rows:
        unmatched[*_get_case_key(row).values()].append(row)
    changes = []
    for row in new.rows:
        matches = unmatched[*_get_case_key(row).values()]
        changes.append(RowPair(matches.pop(0) if matches else None, row))
    return Comparison(changes + [RowPair(row, None) for rows in unmatched.values() for row in rows])


def _get_case_key(row: Row) -> dict[str, str]:
    return {"operator": row.operator, "inputs": row.inputs, "attributes": row.attributes}
