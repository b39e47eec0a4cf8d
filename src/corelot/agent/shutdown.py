"""What systemd runs when the host shuts down: stop the workloads, to start again at boot."""

import sys
from pathlib import Path

from corelot.agent.client import Client
from corelot.agent.home import Home
from corelot.agent.offline_status import has_processes
from corelot.host.platform import platform
from corelot.model.errors import CorelotError


def shut_down(home: Home) -> None:
    client = Client(home)
    if client.is_running() or has_processes(home) or platform.has_cgroups(home.name):
        client.start_agent()
        agent = platform.identify(client.status()["agent"]["pid"])
        client.request("POST", "/v1/shutdown")
        client.wait_for_end(agent)


if __name__ == "__main__":
    try:
        shut_down(Home(Path(sys.argv[1])))
    except CorelotError as error:
        sys.exit(f"corelot: {error}")
