"""Tables and progress bars."""

import re
from collections.abc import Iterable, Mapping, Sequence

import tabulate
import tqdm

# An underscore inside a word, or a colon that is not part of a URL, is not Markdown syntax.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def make_printable(text: str, *, keep_newlines: bool = False) -> str:
    """Escapes control characters, so that a name in a model cannot send terminal commands."""
    return "".join(
        c if c.isprintable() or (keep_newlines and c == "\n") else repr(c)[1:-1] for c in text
    )


def make_markdown_literal(text: str) -> str:
    """Escapes Markdown syntax, so that `text` is rendered literally."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def format_table(rows: Sequence[Mapping[str, object]], *, markdown: bool = False) -> str:
    def format_cell(x: object) -> str:
        if isinstance(x, float):
            return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.3g}"
        text = "" if x is None else make_printable(str(x))
        return make_markdown_literal(text) if markdown else text

    cells = [{key.replace("_", " "): format_cell(x) for key, x in row.items()} for row in rows]
    style = "github" if markdown else "simple"
    return tabulate.tabulate(cells, "keys", style, disable_numparse=True) if rows else "none"


def with_progress_bar[T](items: Iterable[T], description: str) -> Iterable[T]:
    """Iterates over `items`, and shows a progress bar if stderr is a terminal."""
    return tqdm.tqdm(items, description, disable=None, leave=False)
