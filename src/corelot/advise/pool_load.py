"""A machine as an advisor sees it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from corelot.advise.pool_sizing import Load
from corelot.advise.usage import Sample, Usage, total
from corelot.allocate.node_state import Ledger
from corelot.allocate.pools.layout import Pools
from corelot.model.quantity import MILLI
from corelot.model.workload import SHARE


class Situation(Struct, frozen=True, kw_only=True):
    ledger: Ledger
    pools: Pools = {}
    ramping: frozenset[str] = frozenset()
    overlap: bool = True
    """Whether reclaimed work may run on the shared pools."""
    immovable: frozenset[str] = frozenset()
    """Instances that are never isolated."""


class Part(NamedTuple):
    """The members of a pool that are bound to one NUMA node, or those that are bound to none."""

    pool: str
    node: int | None = None


def loads(situation: Situation, sample: Sample, moved: Mapping[str, str]) -> dict[Part, Load]:
    """Sum the shared work by part. `moved` has the instances that are outside their own pools."""
    ledger = situation.ledger
    members: defaultdict[Part, list[tuple[float, Usage | None, bool]]] = defaultdict(list)
    for name, grant in ledger.grants.items():
        if grant.request.emulator:
            members[Part(SHARE)].append((0.0, sample.emulators.get(name), False))
        if not ledger.shares(grant.request):
            continue
        pool, usage = moved.get(name, grant.request.pool), sample.instances.get(name)
        ramping, due = name in situation.ramping, grant.millicores
        nodes = [node for node in due if node in ledger.cells]
        if not nodes:
            members[Part(pool)].append((grant.request.millicores / MILLI, usage, ramping))
        for node in nodes:
            fraction = due[node] / sum(due.values()) if any(due.values()) else 1 / len(due)
            members[Part(pool, node)].append(
                (due[node] / MILLI, usage and usage * fraction, ramping)
            )
    # Other processes run wherever there is room, so `share` keeps that room for them.
    if any(usage for _, usage, _ in members.get(Part(SHARE), ())):
        members[Part(SHARE)].append((0.0, Usage(sample.unmanaged), False))
    return {part: _load(each) for part, each in members.items()}


def _load(members: list[tuple[float, Usage | None, bool]]) -> Load:
    measured = [usage for _, usage, _ in members if usage]
    return Load(
        requested=sum(request for request, _, _ in members),
        usage=total(measured) if measured else None,
        unmeasured=sum(request for request, usage, _ in members if not usage),
        expected=sum(max(request - use.cpu, 0) for request, use, new in members if use and new),
    )
