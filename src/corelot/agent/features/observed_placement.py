"""Where workloads really run, for `status`. Nothing is read while nobody asks."""

import time
from typing import NamedTuple

from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeature
from corelot.agent.state.agent_state import State
from corelot.formats.report.entries import Json
from corelot.host.enforcer import ResourceSpec
from corelot.host.linux.usage.numa_locality import allowed_cpus, remote_share

_LEAST_LIFE_SECONDS = 1.0
_LIFE_PER_SECOND_OF_WORK = 200  # `top` must not keep the page tables of a large process locked.


class _Observation(NamedTuple):
    wanted: ResourceSpec
    expires: float
    keys: Json


class ObservedPlacement(HostFeature[Controller]):
    """Keeps each reading for a while, in proportion to what it cost."""

    def start(self, controller: Controller) -> None:
        self._controller = controller
        self._last: dict[str, _Observation] = {}

    def add_to_status(self, document: Json, state: State) -> None:
        placed = document["placed"]
        self._last = {name: self._of(name) for name in placed if name in self._controller.wanted}
        for name, observation in self._last.items():
            placed[name] |= observation.keys

    def _of(self, name: str) -> _Observation:
        wanted, last, now = self._controller.wanted[name], self._last.get(name), time.monotonic()
        if last and last.keys and last.wanted == wanted and now < last.expires:
            return last
        keys: Json = {}
        began = time.process_time()
        if pids := self._controller.enforcer.members(name):
            remote = remote_share(pids, self._controller.state.topology)
            keys = {
                "actual_cpus": str(allowed_cpus(pids)),
                "remote_memory": remote and round(remote, 3),
            }
        life = (time.process_time() - began) * _LIFE_PER_SECOND_OF_WORK
        return _Observation(wanted, now + max(life, _LEAST_LIFE_SECONDS), keys)
