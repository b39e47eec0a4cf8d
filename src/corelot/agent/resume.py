"""What the shim runs when an agent has gone that may have left work paused."""

import sys
import time
from pathlib import Path

from corelot.agent.client import Client
from corelot.agent.daemon import resume
from corelot.agent.home import Home
from corelot.agent.offline_status import has_processes
from corelot.model.errors import CorelotError

_RETRY_SECONDS = 0.5

if __name__ == "__main__":
    try:
        home = Home(Path(sys.argv[1]))
        while has_processes(home) and not Client(home).is_running() and not resume(home):
            time.sleep(_RETRY_SECONDS)  # An agent is starting, and may fail.
    except CorelotError as error:
        sys.exit(f"corelot: cannot resume paused work: {error}")
