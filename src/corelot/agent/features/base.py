"""The protocol of a host feature."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, TypeVar

from aiohttp import web

from corelot.agent.controller import BaseController
from corelot.agent.state.agent_state import State
from corelot.daemon.metrics import Metric
from corelot.formats.report.entries import Json

C_contra = TypeVar("C_contra", bound=BaseController, contravariant=True)


class HostFeature(Generic[C_contra]):
    """Something that an agent changes or watches outside its own cgroups.

    It is made before the state is recovered, and gets its undo journal from the store. The agent
    calls `start`, `run`, `restore` and `close` in that order. A feature overrides what it needs.
    """

    def start(self, controller: C_contra) -> None:
        """Apply the state, and listen for later ones. Until this, nothing may be changed."""

    async def run(self) -> None:
        """Repair drift, until this is cancelled."""

    def add_to_status(self, document: Json, state: State) -> None:
        pass

    def documents(self) -> Mapping[str, Callable[[State], Json]]:
        """Return what it adds to the API, by the NAME in `GET /v1/NAME`."""
        return {}

    def routes(self) -> list[web.RouteDef]:
        """Return those that take an argument, or take time."""
        return []

    def metrics(self, state: State) -> Iterable[Metric]:
        return ()

    def restore(self) -> list[str]:
        """Undo its journal, even if it never started. Say what has to stay in there for now."""
        return []

    def close(self) -> None:
        """Finish, once every feature has been restored."""


def restore_all(features: Sequence[HostFeature[C_contra]]) -> list[str]:
    """Return what cannot be restored now."""
    left = [warning for feature in features for warning in feature.restore()]
    for feature in features:
        feature.close()
    return left
