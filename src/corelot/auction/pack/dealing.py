"""Deal out the places of equal instances anew, so that each workload gets a share of every zone.

Instances with the same needs, request and priority can change places without any node noticing.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from msgspec.structs import replace

from corelot.auction.types import AuctionResult, NodeInfo, PendingInstance


def rebalance_zones(
    result: AuctionResult, items: Mapping[str, PendingInstance], node_infos: Sequence[NodeInfo]
) -> AuctionResult:
    zones = {node_info.name: node_info.attributes.zone for node_info in node_infos}
    equals: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name in result.assignments:
        workload = items[name].workload
        equals[workload.constraints, workload.request, workload.priority].append(name)
    heirs: dict[str, str] = {}
    for names in equals.values():
        if 1 < len({items[name].workload.name for name in names}) < len(names):
            places = _interleaved(names, lambda name: result.assignments[name].node)
            places = _interleaved(places, lambda name: zones[result.assignments[name].node])
            by_workload = sorted(names, key=lambda name: items[name].workload.name)
            heirs.update(zip(places, by_workload, strict=True))
    if not heirs:
        return result
    node_states = {
        node: replace(
            node_state, allocations={heirs.get(n, n): g for n, g in node_state.allocations.items()}
        )
        for node, node_state in result.node_states.items()
    }
    assignments = {
        heirs.get(name, name): assignment for name, assignment in result.assignments.items()
    }
    return AuctionResult(assignments, result.refusals, node_states)


def _interleaved(names: Sequence[str], group_of: Callable[[str], str]) -> list[str]:
    """Reorder so that each group keeps its own order, and is spaced evenly over the whole."""
    sizes, seen = Counter(map(group_of, names)), Counter[str]()
    positions = {}
    for name in names:
        group = group_of(name)
        positions[name] = (seen[group] + 0.5) / sizes[group], group
        seen[group] += 1
    return sorted(names, key=positions.__getitem__)
