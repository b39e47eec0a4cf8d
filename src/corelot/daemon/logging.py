"""The log of a daemon."""

import logging
import sys

from corelot.model.errors import escape_control_chars


class _Formatter(logging.Formatter):
    """Messages quote pods, peers and processes, none of which may forge a line."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(map(escape_control_chars, super().format(record).split("\n")))


def log_to_standard_error() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("%(asctime)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.raiseExceptions = False  # A full disk would get a traceback for each lost line.
