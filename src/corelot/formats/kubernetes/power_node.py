"""A power plan as a PowerNode object, in the strings of Intel's Power Manager."""

from collections.abc import Iterable, Iterator

from corelot.allocate.node_state import Ledger
from corelot.allocate.power.admission import offered
from corelot.allocate.power.plan import PowerPlan
from corelot.allocate.power.resolve_profile import Clock, resolve
from corelot.formats.kubernetes.index import POWER_API, Kind
from corelot.formats.kubernetes.power_objects import NAMESPACE
from corelot.formats.report.power import Json, overall
from corelot.model.cpuset import CpuSet
from corelot.model.workload import DEDICATED, RESERVE, SHARE


def power_node(name: str, ledger: Ledger, plan: PowerPlan) -> Json:
    """As there, what is empty is left out."""
    bound = [part for part in plan.parts if part.profile]
    ranged = {
        part: f"{_limits(clock for *_, clock in part.clocks)} || {part.cpus}" for part in bound
    }
    # There a profile is a pool, so one that only reclaimed work has is listed as a workload.
    own = [part for part in bound if part.pool not in (SHARE, RESERVE)]
    shared = [f"{part.profile} || {ranged[part]}" for part in bound if part.pool == SHARE]
    unaffected = ledger.capacity.topology.cpus - CpuSet.union(part.cpus for part in bound)
    spec = {
        "nodeName": name,
        "powerProfiles": list(_profiles(ledger, {part.profile for part in own})),
        "powerWorkloads": [
            f"{p.profile if p.pool == DEDICATED else p.pool}: {p.profile} || {p.cpus}" for p in own
        ],
        "powerContainers": list(_containers(name, ledger)),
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


def _profiles(ledger: Ledger, in_use: set[str]) -> Iterator[str]:
    objects = ledger.capacity.offer.power_objects
    listed = in_use.union(*(config.built_in for config in objects.configs))
    listed.update(profile.name for profile in objects.profiles if not profile.shared)
    for name, profile in sorted(objects.all_profiles().items()):
        if name in listed and (found := resolve(profile, ledger.capacity.topology)).clocks:
            clocks = [clock for _, clock in found.clocks]
            yield f"{name}: {_limits(clocks)} || {clocks[0].epp}"


def _containers(node: str, ledger: Ledger) -> Iterator[Json]:
    for name, grant in sorted(ledger.grants.items()):
        if (profile := grant.request.power) and grant.cpus & offered(ledger.capacity, profile).able:
            yield {
                "name": name,
                "pod": name,
                "exclusiveCpus": list(grant.cpus),
                "powerProfile": profile,
                "workload": f"{profile}-{node}",
            }


def _limits(clocks: Iterable[Clock]) -> str:
    low, high = overall(clocks)
    return f"{high or 0} || {low or 0}"
