"""Whether a machine can give dedicated work the profile that it names."""

from functools import lru_cache

from corelot.allocate.allocatable import Allocatable
from corelot.allocate.cpu_selection import some_cpus
from corelot.allocate.node_state import Allocation, NodeState
from corelot.allocate.power.resolve_profile import ResolvedProfile, resolve
from corelot.model.cpuset import EMPTY, CpuSet
from corelot.model.power import RESOURCE_PREFIX, PowerProfile
from corelot.model.quantity import MILLI
from corelot.model.refusal import Reason, Refusal, counted
from corelot.model.workload import Request

_UNDEFINED = "no profile has that name"
_UNKNOWN_RANGE = "the machine's clock speeds are not known"


@lru_cache(maxsize=16384)
def offered(allocatable: Allocatable, name: str) -> ResolvedProfile:
    """Resolve the profile that a workload names."""
    topology = allocatable.topology
    profile = allocatable.node_config.power_objects.all_profiles().get(name)
    found = resolve(profile, topology) if profile and not profile.shared else None
    if found and (topology.controls.khz or not found.clocks) and found.able:
        return found
    # Where there is nothing to judge by, a node that advertises the profile is believed.
    judged = found and (topology.controls.khz or (found.profile.optional and not found.able))
    if RESOURCE_PREFIX + name in allocatable.amounts and not judged:
        clocks = found.clocks if found else ()
        return ResolvedProfile(profile or PowerProfile(name=name), topology.cpus, clocks)
    if found is None:
        return ResolvedProfile(PowerProfile(name=name), EMPTY, obstacle=_UNDEFINED)
    return ResolvedProfile(found.profile, EMPTY, obstacle=found.obstacle or _UNKNOWN_RANGE)


def allowed_cpus(allocatable: Allocatable, name: str) -> CpuSet:
    """Return the CPUs that work with this profile may be given."""
    found = offered(allocatable, name)
    return allocatable.eligible if found.profile.optional else allocatable.eligible & found.able


def profile_parts(state: NodeState, allocation: Allocation) -> list[tuple[str, CpuSet]]:
    """Return the CPUs for each profile that it names. Containers get theirs in the same order."""
    request, rest, parts = allocation.request, state.kept_for(allocation), []
    for profile, count in request.power_parts:
        cpus = some_cpus(state.allocatable.masks, rest, count)
        parts.append((profile, cpus))
        rest -= cpus
    return [(name, cpus) for name, cpus in parts or [(request.power, rest)] if name and cpus]


def impossibility(allocatable: Allocatable, name: str) -> str:
    """Return why work with this profile could never run here, if that is the profile's fault."""
    found = offered(allocatable, name)
    hopeless = found.impossible and not found.able and not found.profile.optional
    return f"the profile {name} cannot be had: {found.obstacle}" if hopeless else ""


def millicores_for(state: NodeState, name: str) -> float:
    """Return how much the profile leaves its work to choose from. Infinity if it is no limit."""
    allowed = allowed_cpus(state.allocatable, name)
    unlimited = allowed == state.allocatable.eligible
    return float("inf") if unlimited else len(allowed & state.unallocated) * MILLI


def check_profile(state: NodeState, request: Request) -> Refusal | None:
    if (left := millicores_for(state, request.power)) >= request.millicores:
        return None

    def explain() -> str:
        found = offered(state.allocatable, request.power)
        if not found.able:
            return f"needs the power profile {request.power}; {found.obstacle}"
        return (
            f"needs {counted(request.millicores // MILLI, 'CPU')} with the power profile "
            f"{request.power}; {int(left) // MILLI} of {found.able} are free, and {found.obstacle}"
        )

    return Refusal(Reason.POWER, explain)
