"""What the shim runs when an agent has gone that may have left work paused."""

import sys
from pathlib import Path

from corelot.agent.absent import has_processes
from corelot.agent.daemon import resume
from corelot.agent.home import Home
from corelot.model.errors import CorelotError

if __name__ == "__main__":
    try:
        if has_processes(home := Home(Path(sys.argv[1]))):
            resume(home)
    except CorelotError as error:
        sys.exit(f"corelot: cannot resume paused work: {error}")
