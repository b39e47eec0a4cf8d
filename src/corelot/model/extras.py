"""The parts of corelot whose libraries are installed only on request."""

from collections.abc import Iterator
from contextlib import contextmanager

from corelot.model.errors import CorelotError


@contextmanager
def requires_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"pip install 'corelot[{extra}]'"
        raise CorelotError(f"this needs {error.name}; run: {remedy}") from None
