"""What an agent has to do with the rest of its machine. This base has nothing to do with it."""

from corelot.agent.controller import Controller
from corelot.agent.neighbours import CpuClaimRegistry
from corelot.formats.report.entries import Json
from corelot.host.enforcer import Enforcer, UnitManager
from corelot.model.errors import InputError
from corelot.model.workload import DEDICATED


def dedicated_entries(placed: Json) -> list[str]:
    return [name for name, entry in placed.items() if entry["pool"] == DEDICATED and entry["cpus"]]


def fence_keys(unfenced_reason: str) -> Json:
    if unfenced_reason:
        return {"fenced": False, "unfenced_reason": unfenced_reason}
    return {"fenced": True}


class HostFeatures:
    """The agent calls these at each stage of its life."""

    board: CpuClaimRegistry | None = None
    units: UnitManager | None = None

    def around(self, enforcer: Enforcer) -> Enforcer:
        return enforcer

    def observer(self, name: str, on_shutdown: list[str]) -> Enforcer:
        """Return an enforcer that changes nothing."""
        raise InputError("agent.observe: only Linux can do this; remove the key")

    def start(self, controller: Controller) -> None:
        """Called once the core has taken over."""

    def ready(self) -> None:
        """Called once the agent serves."""

    async def run(self) -> None:
        pass

    def add_to(self, placed: Json) -> None:
        """Add to the entries of `status`."""
        for name in dedicated_entries(placed):
            placed[name] |= fence_keys("only Linux can keep other processes off its CPUs")

    def restore(self) -> list[str]:
        """Return a warning for whatever cannot be put back now."""
        return []
