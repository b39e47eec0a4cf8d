"""The features of an agent that runs its own processes, on any operating system."""

from corelot.agent.controller import Controller
from corelot.agent.features.base import HostFeature
from corelot.agent.features.power import PowerFeature
from corelot.agent.other_agents import CpuClaimRegistry
from corelot.agent.state.agent_state import State
from corelot.agent.store.state_store import Store
from corelot.formats.report.entries import Json
from corelot.host.enforcer import Enforcer, UnitManager
from corelot.model.cpuset import CpuSet
from corelot.model.workload import DEDICATED


class FenceStatus(HostFeature[Controller]):
    """Says of each dedicated instance whether the fence holds."""

    def add_to_status(self, document: Json, state: State) -> None:
        for entry in document["placed"].values():
            if entry["pool"] == DEDICATED and entry["cpus"]:
                reason = self.why_unfenced(CpuSet.parse(entry["cpus"]))
                entry |= {"fenced": not reason, **({"unfenced_reason": reason} if reason else {})}

    def why_unfenced(self, cpus: CpuSet) -> str:
        """Say why a dedicated instance does not have these to itself, or nothing if it does."""
        return "only Linux can keep other processes off its CPUs"


class Host:
    """A host with no units and no other agents. Linux adds those."""

    claims: CpuClaimRegistry | None = None
    units: UnitManager | None = None

    def __init__(self, store: Store, boot: str) -> None:
        self.features: list[HostFeature[Controller]] = [PowerFeature(store, boot), FenceStatus()]

    def extend(self, enforcer: Enforcer) -> Enforcer:
        """Return an enforcer that can do all that this host has."""
        return enforcer

    def notify_ready(self) -> None:
        """Tell the service manager that the agent serves."""
