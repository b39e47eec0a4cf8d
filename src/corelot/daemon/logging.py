"""The log of a daemon."""

import logging
import socket
import sys
from contextlib import suppress

from corelot.model.errors import escape_control_chars

_JOURNAL = "/run/systemd/journal/socket"
_SYSLOG_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}


class _Formatter(logging.Formatter):
    """Messages quote pods, peers and processes, none of which may forge a line."""

    def format(self, record: logging.LogRecord) -> str:
        return "\n    ".join(map(escape_control_chars, super().format(record).split("\n")))


def log_to_standard_error() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("%(asctime)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.raiseExceptions = False  # A full disk would get a traceback for each lost line.


def log_to_journal(unit: str, *, of_user: bool) -> None:
    """Log so that `journalctl -u UNIT` shows it, whatever cgroup this process moves to."""
    handler = _JournalHandler(f"OBJECT_SYSTEMD_{'USER_' * of_user}UNIT={unit}")
    handler.setFormatter(_Formatter("%(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
    logging.raiseExceptions = False
    sys.excepthook = lambda _, error, __: logging.critical("it has failed", exc_info=error)


class _JournalHandler(logging.Handler):
    """Sends each line in the journal's own protocol."""

    def __init__(self, unit_field: str) -> None:
        super().__init__()
        self._fields = f"SYSLOG_IDENTIFIER=corelot\n{unit_field}\n"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(1)

    def emit(self, record: logging.LogRecord) -> None:
        priority = _SYSLOG_PRIORITIES.get(record.levelno, 3)
        with suppress(OSError):
            for line in self.format(record).split("\n"):
                entry = f"{self._fields}PRIORITY={priority}\nMESSAGE={line}\n"
                self._socket.sendto(entry.encode(errors="replace"), _JOURNAL)
