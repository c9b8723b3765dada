"""Regular expressions, matched by RE2 in time linear in the length of the text.

RE2's Python binding takes microseconds for each match. Most tokenizers' patterns are one character
or character class, optionally repeated, so those use Python's `re`. It gives them the same meaning,
and they cannot cause backtracking.
"""

import functools
import re
from collections.abc import Callable

import re2

_CLASS_MEMBER = r"(?:[a-zA-Z0-9](?:-[a-zA-Z0-9])?|\\[dw]|\\[!-/:-@\[-`{-~]|[ _.,;!?'])"
_SIMPLE_PATTERN = re.compile(
    rf"(?:\[\^?{_CLASS_MEMBER}++\]|\\[dw]|\\[!-/:-@\[-`{{-~]|[^\\.^$*+?()\[\]{{}}|])\+?"
)


@functools.lru_cache(256)
def compile_pattern(pattern: str, *, longest: bool = False) -> re2._Regexp:
    options = re2.Options()
    options.log_errors, options.longest_match = False, longest
    return re2.compile(pattern, options)


@functools.lru_cache(256)
def make_findall(pattern: str) -> Callable[[str], list[str]]:
    """Returns a function that lists the leftmost-longest matches of `pattern` in a text."""
    expression = compile_pattern(pattern, longest=True)
    if _SIMPLE_PATTERN.fullmatch(pattern):
        return re.compile(pattern, re.ASCII).findall
    return lambda text: [match[0] for match in expression.finditer(text)]


@functools.lru_cache(256)
def make_splitter(pattern: str) -> Callable[[str], list[str]]:
    """Returns a function that splits a text at the leftmost-longest matches of `pattern`."""
    expression = compile_pattern(pattern, longest=True)
    if _SIMPLE_PATTERN.fullmatch(pattern):
        return re.compile(pattern, re.ASCII).split

    def split_text(text: str) -> list[str]:
        boundaries = [boundary for match in expression.finditer(text) for boundary in match.span()]
        return list(
            map(text.__getitem__, map(slice, [0, *boundaries[1::2]], [*boundaries[::2], None]))
        )

    return split_text
