"""Failures that are shown to the user as a message, without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_MOST_CHOICES, _LONGEST_WORD = 40, 256


class CorelotError(Exception):
    """corelot could not do what was asked. The text says why, and what to do."""


class InputError(CorelotError):
    """A file, flag or request is wrong. The text names the place, the cause and the remedy."""


def explain(error: OSError | CorelotError) -> str:
    if isinstance(error, CorelotError):
        return str(error)
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: the nearest known one, or all."""
    import difflib  # Only errors need it, and every command imports this module.

    choices = list(known)
    if close := difflib.get_close_matches(word[:_LONGEST_WORD].lower(), choices, n=1):
        return f"did you mean {close[0]!r}?"
    more = ", ..." if len(choices) > _MOST_CHOICES else ""
    return f"choose from {', '.join(choices[:_MOST_CHOICES])}{more}"


def escape_control_chars(text: str) -> str:
    """Spell out control characters, so that no name or message can drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def requires_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"pip install 'corelot[{extra}]'"
        raise CorelotError(f"this needs {error.name}; run: {remedy}") from None
