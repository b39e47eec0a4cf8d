"""Deal out the places of equal instances anew, so that each workload gets a share of every zone.

Instances with the same needs, request and priority can change places without any node noticing.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from msgspec.structs import replace

from corelot.auction.types import Bidder, Item, Result


def deal(result: Result, items: Mapping[str, Item], bidders: Sequence[Bidder]) -> Result:
    zones = {bidder.name: bidder.traits.zone for bidder in bidders}
    equals: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name in result.awards:
        workload = items[name].workload
        equals[workload.needs, workload.request, workload.priority].append(name)
    heirs: dict[str, str] = {}
    for names in equals.values():
        if 1 < len({items[name].workload.name for name in names}) < len(names):
            places = _interleaved(names, lambda name: result.awards[name].node)
            places = _interleaved(places, lambda name: zones[result.awards[name].node])
            by_workload = sorted(names, key=lambda name: items[name].workload.name)
            heirs.update(zip(places, by_workload, strict=True))
    if not heirs:
        return result
    ledgers = {
        node: replace(ledger, grants={heirs.get(n, n): g for n, g in ledger.grants.items()})
        for node, ledger in result.ledgers.items()
    }
    awards = {heirs.get(name, name): award for name, award in result.awards.items()}
    return Result(awards, result.refusals, ledgers)


def _interleaved(names: Sequence[str], group_of: Callable[[str], str]) -> list[str]:
    """Reorder so that each group keeps its own order, and is spaced evenly over the whole."""
    sizes, seen = Counter(map(group_of, names)), Counter[str]()
    positions = {}
    for name in names:
        group = group_of(name)
        positions[name] = (seen[group] + 0.5) / sizes[group], group
        seen[group] += 1
    return sorted(names, key=positions.__getitem__)
