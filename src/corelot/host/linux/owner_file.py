"""A file that says which agent has changed something that only one may change.

A second would store the first one's settings as the originals, and put those back for good.
"""

import os
from pathlib import Path

from corelot.host.linux import pseudofs


class OwnerFile:
    """The file, as the agent of one home sees it."""

    def __init__(self, path: str, home: str) -> None:
        self.path, self._home = Path(path), home

    @property
    def holder(self) -> str:
        """The home of the agent that has it, if one has."""
        return pseudofs.read_or_empty(str(self.path))

    @property
    def other_holder(self) -> str:
        holder = self.holder
        return "" if holder == self._home else holder

    def take(self) -> bool:
        if not self.holder:
            self.path.parent.mkdir(0o755, parents=True, exist_ok=True)
            self.path.write_bytes(os.fsencode(f"{self._home}\n"))
        return self.holder == self._home

    def drop(self) -> None:
        if self.holder == self._home:
            self.path.unlink()
