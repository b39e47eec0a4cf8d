"""Put values back into files when this process dies, however it dies.

Run as a script, this is the helper that does so. It imports nothing of corelot, to stay small.
"""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress


class RestoreOnExit:
    """The helper starts with the first value, and acts when its standard input closes."""

    def __init__(self) -> None:
        self._helper: subprocess.Popen[bytes] | None = None
        self._told: dict[str, str] = {}

    def set(self, values: Mapping[str, str]) -> None:
        """These replace the ones given before. They are by path."""
        is_alive = self._helper is not None and self._helper.poll() is None
        if values == (self._told if is_alive else {}):
            return
        if not is_alive:
            self.close()
            command = [sys.executable, "-IS", __file__]
            self._helper = subprocess.Popen(
                command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
            )
        if self._helper and self._helper.stdin:
            self._helper.stdin.write(json.dumps(dict(values)).encode() + b"\n")
        self._told = dict(values)

    def close(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.communicate()


def _main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    values = {}
    for line in sys.stdin:
        with suppress(ValueError):  # The agent died in the middle of it.
            values = json.loads(line)
    for path, value in values.items():
        with suppress(OSError), open(path, "w") as file:
            file.write(value)


if __name__ == "__main__":
    _main()
