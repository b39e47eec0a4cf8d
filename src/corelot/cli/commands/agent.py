"""`corelot agent`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from corelot.agent.daemon import AgentOptions, serve
from corelot.agent.home import Home
from corelot.agent.offline_status import left_behind
from corelot.cli.load_files import read_to_run
from corelot.cli.output import OK, File, JsonFlag, print_json
from corelot.formats.config.apply_request import read_apply_request
from corelot.formats.report.entries import Json
from corelot.model.errors import InputError

_Socket = Annotated[
    Path | None,
    Parameter(
        help="The socket of an advisor that speaks Katalyst's protocol. Needs a reserved CPU."
    ),
]


def agent(*files: File, advisor: _Socket = None, json: JsonFlag = False) -> int:
    """Run the daemon in the foreground, as a service manager wants it.

    It adopts the workloads of the last agent, and applies the files. If those have gone bad, it
    goes on with what it had, and reports them. On TERM or Ctrl-C it ends and leaves the workloads
    running; `corelot down` stops them. With --json it prints its status once it serves.

    For example:

      corelot agent
      corelot agent /etc/corelot/*.yaml
      corelot agent --advisor /run/advice/cpu_advisor.sock
    """

    def ready(status: Json) -> None:
        if json:
            print_json(status)
            sys.stdout.flush()

    home, advisor, given = Home.from_environment(), advisor and advisor.absolute(), dict(os.environ)
    try:
        apply_request = read_apply_request(read_to_run(files).apply_request(), whole=True)
        serve(home, apply_request, ready, AgentOptions(advisor))
    except InputError as error:
        stored = left_behind(home) if files else None
        if stored is None or stored.is_clear:
            raise
        os.environ.update(given)  # The first try took systemd's socket out of it.
        serve(home, read_apply_request({}), ready, AgentOptions(advisor, bad_files=str(error)))
    return OK
