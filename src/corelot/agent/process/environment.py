"""What a workload inherits of the agent's environment, and of the command that applied it."""

import os
from collections.abc import Mapping

from msgspec.structs import replace

from corelot.agent.home import Home
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Change
from corelot.host.cli_platform import cli_platform
from corelot.host.environment import path_and_locale


class Environment:
    """An agent in the foreground passes on its own, which someone has set up for it.

    One in the background has that of whichever command came first, and passes on none of it.
    """

    def __init__(self, home: Home, *, in_background: bool) -> None:
        self._home, self._in_background = home, in_background

    def inherited(self, of_applier: Mapping[str, str]) -> dict[str, str]:
        if not self._in_background:
            return {**os.environ, **{n: v for n, v in of_applier.items() if n == "PATH"}}
        claims = {n: v for n, v in os.environ.items() if n == "CORELOT_CLAIMS"}
        ours = {"CORELOT_HOME": str(self._home.path), **claims}
        # A program that calls the API need not send any.
        return {
            **cli_platform.login_variables(),
            **ours,
            **(of_applier or path_and_locale(os.environ)),
        }


def with_applier(state: State, changes: Mapping[str, Change], env: Mapping[str, str]) -> State:
    """Give the variables to what is to start. What runs on keeps those that it started with."""
    starting = {
        name: replace(instance, inherited=dict(env))
        for name, change in changes.items()
        if (instance := state.instances.get(name))
        and not instance.wanted.launch.is_external
        and env not in ({}, instance.inherited)
        and (change is Change.RESTARTED or not instance.process or not instance.inherited)
    }
    return replace(state, instances={**state.instances, **starting}) if starting else state
