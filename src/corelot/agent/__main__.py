"""How commands start an agent in the background. People use `corelot agent`.

The settings come as JSON on standard input. The answer goes to standard output, which then closes.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from corelot.agent.client import Client, Json
from corelot.agent.daemon import AgentOptions, serve
from corelot.agent.home import Home
from corelot.agent.locks import AlreadyRunningError
from corelot.formats.config.apply_request import read_apply_request
from corelot.host.platform import platform
from corelot.model.errors import CorelotError, InputError


def _answer(reply: Json) -> None:
    with suppress(OSError):  # Whoever started us may have been interrupted.
        os.write(1, json.dumps(reply).encode() + b"\n")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.close(nothing)


def _ready(status: Json) -> None:
    _answer({"started": True, "warnings": status["agent"]["warnings"]})


def _main(home: Home) -> None:
    apply_request, starters = read_apply_request(json.load(sys.stdin)), (os.getppid(), os.getpid())
    options = AgentOptions(starters=starters, limitations=platform.detach())
    try:
        serve(home, apply_request, _ready, options)
    except AlreadyRunningError:
        if not Client(home).is_running():
            raise
        _answer({"started": False, "warnings": []})


try:
    _main(Home(Path(sys.argv[1])))
except CorelotError as error:
    _answer({"error": str(error), "bad_input": isinstance(error, InputError)})
    sys.exit(str(error))
