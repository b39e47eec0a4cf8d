"""What is found out about a machine, on any system."""

from dataclasses import dataclass
from typing import NamedTuple

from corelot.model.tsc import Tsc


@dataclass(frozen=True)
class CheckResult:
    """One line of `corelot doctor`."""

    name: str
    ok: bool
    found: str
    remedy: str = ""


NO_DEDICATED_VMS = (
    "KubeVirt starts no VM with dedicatedCpuPlacement on this node, since it sets the label "
    "cpumanager=true only for the kubelet's static CPU policy, under which corelot cannot pin"
)


class TscDiscovery(NamedTuple):
    """This machine's TSC, if it is known, and where that comes from."""

    tsc: Tsc | None
    source: str
    """What told the rate, or else why nothing did."""
