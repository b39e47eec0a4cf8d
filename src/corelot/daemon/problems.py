"""What is wrong with a daemon now. Health, `status` and the metrics show it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from corelot.model.errors import CorelotError, explain

log = logging.getLogger(__name__)


class Problems(dict[str, str]):
    """A message for each subject that has a problem. Each is logged once."""

    def __init__(self, *, log_subjects: bool = True) -> None:
        """Subjects need not be logged if each message names its own."""
        self._log_subjects = log_subjects

    def set(self, subject: str, message: str | None) -> None:
        """Without a message, the problem is over."""
        if not message:
            self.pop(subject, None)
        elif self.get(subject) != message:
            self[subject] = message
            log.warning("%s", f"{subject}: {message}" if self._log_subjects else message)

    @contextmanager
    def recording(self, subject: str, prefix: str = "") -> Iterator[None]:
        """A failure of the block becomes the subject's problem, and a success ends that."""
        try:
            yield
        except (OSError, CorelotError) as error:
            self.set(subject, prefix + explain(error))
        else:
            self.set(subject, None)

    def lines(self) -> list[str]:
        return [f"{subject}: {message}" for subject, message in self.items()]
