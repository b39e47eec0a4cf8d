"""A power plan as a PowerNode object, in the strings of Intel's Power Manager."""

from collections.abc import Iterable, Iterator

from corelot.allocate.node_state import NodeState
from corelot.allocate.power.admission import offered, profile_parts
from corelot.allocate.power.plan import PowerPlan
from corelot.allocate.power.resolve_profile import PolicySettings, resolve
from corelot.formats.kubernetes.index import POWER_API, Kind
from corelot.formats.kubernetes.power_objects import NAMESPACE
from corelot.formats.report.power import Json, overall
from corelot.model.cpuset import CpuSet
from corelot.model.workload import DEDICATED, RESERVE, SHARE


def power_node(name: str, node_state: NodeState, plan: PowerPlan) -> Json:
    """As there, what is empty is left out."""
    bound = [part for part in plan.parts if part.profile]
    ranged = {
        part: f"{_limits(clock for *_, clock in part.clocks)} || {part.cpus}" for part in bound
    }
    # There a profile is a pool, so one that only reclaimed work has is listed as a workload.
    own = [part for part in bound if part.pool not in (SHARE, RESERVE)]
    shared = [f"{part.profile} || {ranged[part]}" for part in bound if part.pool == SHARE]
    unaffected = node_state.topology.cpus - CpuSet.union(part.cpus for part in bound)
    spec = {
        "nodeName": name,
        "powerProfiles": list(_profiles(node_state, {part.profile for part in own})),
        "powerWorkloads": [
            f"{p.profile if p.pool == DEDICATED else p.pool}: {p.profile} || {p.cpus}" for p in own
        ],
        "powerContainers": list(_containers(name, node_state)),
        "sharedPool": "".join(shared),
        "reservedPools": [ranged[part] for part in bound if part.pool == RESERVE],
        "unaffectedCores": str(unaffected),
    }
    return {
        "apiVersion": POWER_API,
        "kind": Kind.POWER_NODE.value,
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {key: value for key, value in spec.items() if value},
    }


def _profiles(node_state: NodeState, in_use: set[str]) -> Iterator[str]:
    objects = node_state.allocatable.node_config.power_objects
    listed = in_use.union(*(config.built_in for config in objects.configs))
    listed.update(profile.name for profile in objects.profiles if not profile.shared)
    for name, profile in sorted(objects.all_profiles().items()):
        if name in listed and (found := resolve(profile, node_state.topology)).clocks:
            clocks = [clock for _, clock in found.clocks]
            yield f"{name}: {_limits(clocks)} || {clocks[0].epp}"


def _containers(node: str, node_state: NodeState) -> Iterator[Json]:
    for name, allocation in sorted(node_state.allocations.items()):
        for profile, cpus in profile_parts(node_state, allocation):
            if not cpus & offered(node_state.allocatable, profile).able:
                continue
            yield {
                "name": name,
                "pod": name,
                "exclusiveCpus": list(cpus),
                "powerProfile": profile,
                "workload": f"{profile}-{node}",
            }


def _limits(clocks: Iterable[PolicySettings]) -> str:
    low, high = overall(clocks)
    return f"{high or 0} || {low or 0}"
