"""What is likely wrong with a line that YAML cannot read. Its own words seldom tell."""

import re
import unicodedata
from collections.abc import Sequence

_UNSEEN = re.compile("[\u00a0\u2007\u200b\u202f\u2060\u3000\ufeff]")
_LOOKALIKE = re.compile("[\u2018\u2019\u201c\u201d\uff0c\uff1a]|^ *[\u2013\u2014\u2022]")
_MISTAKES = {
    r"^\s*```": "remove the ``` lines of Markdown",
    r"^(<{7}|={7}|>{7})": "resolve the merge conflict",
    r"^\s*(//|/\*)": "a comment starts with #",
    r"^[ -]*\t": "indent with spaces, not tabs",
    r"\{\{|\{%": "fill in the template first",
    r'"[^"]*\\[^"\\/nt]': "write a path with backslashes in 'single quotes', or double them",
    r"^[ -]*[\w.-]+:[^\s/]": "put a space after the colon",
    r"^[ -]*[\w.-]+ ?=": "write `key: value`",
}
_LONGEST_LINE = 1000


def remedy_for(lines: Sequence[str]) -> str:
    """The likeliest line comes first."""
    for line in (each[:_LONGEST_LINE] for each in lines):
        if found := _UNSEEN.search(line) or _LOOKALIKE.search(line):
            return _retype(found[0][-1])
        for pattern, remedy in _MISTAKES.items():
            if re.search(pattern, line):
                return remedy
    return "check indents, quotes and brackets"


def unseen_in(key: str) -> str:
    """Return the remedy if a key holds a character that a web page left, and no editor shows."""
    return _retype(found[0]) if (found := _UNSEEN.search(key)) else ""


def _retype(character: str) -> str:
    return f"retype the {unicodedata.name(character).lower()} (U+{ord(character):04X}) in ASCII"
