"""Renders results as text, Markdown, JSON or a plot."""

import abc
import importlib.util
import io
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxort import errors, tooling
from jaxort.benchmarking import display

_PLOT_SUFFIXES = (".svg", ".png", ".pdf")


class Bar(NamedTuple):
    label: str
    value: float


class Document(abc.ABC):
    @abc.abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Returns the contents of the JSON file."""

    @abc.abstractmethod
    def _get_tables(self) -> dict[str, list[dict[str, Any]]]:
        """Returns the rows of each table, by title."""

    @abc.abstractmethod
    def _get_chart(self) -> tuple[str, list[Bar]]:
        """Returns the axis label and the bars of the plot."""

    def to_markdown(self) -> str:
        return self._render_text(markdown=True) + "\n"

    def __str__(self) -> str:
        return self._render_text(markdown=False)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the format that the suffix of `path` names: .json, .md, .svg, .png or .pdf."""
        check_output_path(path := Path(path))
        if path.suffix in _PLOT_SUFFIXES:
            content = plot_bars(*self._get_chart(), path.suffix)
        elif path.suffix == ".md":
            content = self.to_markdown().encode()
        else:
            content = json.dumps(self.to_dict(), indent=1, allow_nan=False).encode()
        with tooling.open_atomically(path) as file:
            file.write(content)

    def _render_text(self, *, markdown: bool) -> str:
        return "\n\n".join(
            f"{'## ' * markdown}{title}\n\n"
            + display.format_table(_drop_empty_columns(rows), markdown=markdown)
            for title, rows in self._get_tables().items()
            if rows
        )


def check_output_path(path: Path) -> None:
    """Raises the error that saving to `path` would raise, before a long measurement starts."""
    if path.suffix not in (suffixes := [".json", ".md", *_PLOT_SUFFIXES]):
        raise errors.InvalidArgument(
            f"The suffix of {path} must be one of {suffixes}, but is {path.suffix!r}."
        )
    if path.suffix in _PLOT_SUFFIXES and not importlib.util.find_spec("matplotlib"):
        raise errors.InvalidArgument("To plot, run `pip install jaxort[plot]`.")
    directory = path.resolve().parent
    if path.is_dir() or not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
        raise errors.Fail(
            f"Cannot write {path}: it must be a file in a directory that is writable."
        )


def _drop_empty_columns(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns `rows` without the columns whose values are all None."""
    columns = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    return [{key: row[key] for key in columns} for row in rows]


def plot_bars(quantity: str, bars: Sequence[Bar], suffix: str) -> bytes:
    """Returns a bar chart in the format `suffix`. The bars start at 1 on a logarithmic axis."""
    import matplotlib
    from matplotlib.figure import Figure

    values, height = [bar.value for bar in bars], 0.2 * max(len(bars), 3)
    settings: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 8}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((6, height))
        axes = figure.add_axes((0, 0, 1, 1), xscale="log", xlabel=quantity)
        container = axes.barh(
            range(len(bars)),
            [value - 1 for value in values],
            left=1,
            color=["tab:blue" if value >= 1 else "tab:orange" for value in values],
        )
        axes.bar_label(container, [f"{value:.3g}" for value in values], padding=2)
        axes.set_yticks(range(len(bars)), [display.make_printable(bar.label) for bar in bars])
        axes.set_xlim(min([*values, 0.5]) / 2, max([*values, 2]) * 2)
        axes.set_ylim(len(bars), -1)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.tick_params(axis="x", labeltop=True)
        axes.axvline(1, color="black", linewidth=0.8)
        figure.savefig(file := io.BytesIO(), format=suffix[1:], bbox_inches="tight")
    return file.getvalue()
