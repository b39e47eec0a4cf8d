"""A plan: seat what runs, empty the drained nodes, and auction the rest."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from corelot.allocate.node_state import Ledger
from corelot.allocate.placement import Placement, place_all
from corelot.allocate.pools.layout import Pools, lay_out
from corelot.allocate.power.plan import PowerPlan, plan_power
from corelot.allocate.preemption import admitting, choose_victims, reason_for_eviction
from corelot.auction.batch import hold_auction
from corelot.auction.existing import seat
from corelot.auction.filters import mismatch
from corelot.auction.order import lots
from corelot.auction.tsc_rates import with_rates
from corelot.auction.types import Bidder, Item, Result, Running
from corelot.model.errors import InputError, suggest
from corelot.model.node import Node
from corelot.model.refusal import Reason, Refusal
from corelot.model.settings import Rules
from corelot.model.workload import Qos, Workload

_NOT_FOR_ROOM = Reason.MAX_STARTING, Reason.NOT_MIGRATABLE


@dataclass(frozen=True)
class Question:
    bidders: Sequence[Bidder]
    rules: Rules
    items: Mapping[str, Item]
    """What is auctioned: the instances that are not running, and those that have to move."""
    running: Mapping[str, Running]
    drained: Sequence[Bidder]
    misfits: Mapping[str, str]
    """What is wrong with each running instance that its node would not admit."""

    def item(self, name: str) -> Item:
        return self.items.get(name) or self.running[name].item

    def moved_from(self, name: str) -> str | None:
        return self.running[name].node if name in self.items and name in self.running else None

    @property
    def ended(self) -> list[str]:
        """The instances that end with a drained node, because they belong to it."""
        return [n for node in self.drained for n in node.ledger.grants if n not in self.items]


@dataclass(frozen=True)
class Outcome:
    """One node after the auction."""

    bidder: Bidder
    ledger: Ledger
    pools: Pools
    placements: Mapping[str, Placement]
    power: PowerPlan


@dataclass(frozen=True)
class Plan:
    question: Question
    result: Result
    nodes: Sequence[Outcome]


def pose(
    nodes: Sequence[Node],
    running: Sequence[Running],
    wanted: Iterable[Item],
    rules: Rules,
    drain: Collection[str] = (),
) -> Question:
    """`drain` names nodes and zones."""
    gone = {name for each in drain for name in _nodes_called(each, nodes)}
    bidders, misfits = seat(nodes, running)
    by_name = {each.item.name: each for each in running}
    items = {each.item.name: each.item for each in running if each.node in gone and each.movable}
    for item in wanted:
        if item.name not in by_name and not _belongs_to(item, gone):
            items[item.name] = item
    staying = [bidder for bidder in bidders if bidder.name not in gone]
    # A VM that runs has its rate, or has none, for life.
    if new := [i for i in items.values() if i.workload.lacks_rate and i.name not in by_name]:
        items.update((item.name, item) for item in with_rates(new, staying, rules))
    return Question(
        bidders=staying,
        rules=rules,
        items=items,
        running=by_name,
        drained=[bidder for bidder in bidders if bidder.name in gone],
        misfits={name: why for name, why in misfits.items() if by_name[name].node not in gone},
    )


def answer(question: Question) -> Plan:
    result = _auction(question)
    if victims := _victims(question, result):
        question = _evicting(question, victims)
        result = _auction(question)
        for name in victims.keys() & result.refusals.keys():
            result.refusals[name] = _evicted_for(victims[name])
    outcomes = []
    for bidder in question.bidders:
        ledger = result.ledgers[bidder.name]
        pools = lay_out(ledger, {})
        placements = place_all(ledger, pools)
        outcomes.append(Outcome(bidder, ledger, pools, placements, plan_power(ledger, pools)))
    return Plan(question, result, outcomes)


def _auction(question: Question) -> Result:
    stuck = _immobile(question)
    items = (item for name, item in question.items.items() if name not in stuck)
    result = hold_auction(items, question.bidders, question.rules)
    result.refusals.update(stuck)
    return result


def _victims(question: Question, result: Result) -> dict[str, str]:
    """Return the running work that an agent would evict, with the service that it goes for."""
    evictable: dict[str, dict[str, Workload]] = {}
    for name, each in question.running.items():
        workload = each.item.workload
        ours = not (each.item.pod or workload.launch.unit or name in question.items)
        if ours and workload.request.qos is Qos.RECLAIMED:
            evictable.setdefault(each.node, {})[name] = workload
    hosts = [bidder for bidder in question.bidders if bidder.name in evictable]
    ledgers = {}
    for host in hosts:  # New reclaimed work only has what the refused services left.
        ledger = result.ledgers[host.name]
        new = ledger.grants.keys() - host.ledger.grants.keys()
        ledgers[host.name] = ledger.without_all(
            name for name in new if ledger.grants[name].request.qos is Qos.RECLAIMED
        )
    refused = (
        question.items[n] for n, r in result.refusals.items() if r.reason not in _NOT_FOR_ROOM
    )
    victims: dict[str, str] = {}
    for lot in lots(refused) if hosts else ():
        workload = lot[0].workload
        if lot[0].pod or workload.request.qos is Qos.RECLAIMED:
            continue
        admitted = admitting({item.name: item.workload.request for item in lot})
        suitable = [h.name for h in hosts if not mismatch(h.name, h.traits, workload.needs)]
        # Earlier victims may have left more room than their service takes.
        node = next((node for node in suitable if admitted(ledgers[node])), None)
        for host_name in suitable if node is None else ():
            left = {n: each for n, each in evictable[host_name].items() if n not in victims}
            if chosen := choose_victims(ledgers[host_name], left, admitted):
                victims |= dict.fromkeys(chosen, lot[0].name)
                node, ledgers[host_name] = host_name, ledgers[host_name].without_all(chosen)
                break
        if node is not None:
            ledgers[node] = admitted(ledgers[node]) or ledgers[node]
    return victims


def _evicting(question: Question, victims: Collection[str]) -> Question:
    """Return the question with the victims off their nodes, and in the auction."""
    bidders = [
        structs.replace(b, ledger=b.ledger.without_all(b.ledger.grants.keys() & victims))
        for b in question.bidders
    ]
    return replace(
        question,
        bidders=bidders,
        items={**question.items, **{name: question.running[name].item for name in victims}},
        misfits={name: why for name, why in question.misfits.items() if name not in victims},
    )


def _evicted_for(service: str) -> Refusal:
    return Refusal(Reason.EVICTED, lambda: f"evicted, because {reason_for_eviction(service)}")


def _immobile(question: Question) -> dict[str, Refusal]:
    """Return the VMs that a drain cannot move."""

    def refusal(why: str) -> Refusal:
        return Refusal(Reason.NOT_MIGRATABLE, lambda: f"cannot leave its node, because {why}")

    drained = (name for node in question.drained for name in node.ledger.grants)
    moving = {name: question.items[name].workload for name in drained if name in question.items}
    return {name: refusal(each.immobility) for name, each in moving.items() if each.immobility}


def _nodes_called(name: str, nodes: Sequence[Node]) -> list[str]:
    by_name = [node.name for node in nodes if node.name == name]
    by_zone = [node.name for node in nodes if name and node.traits.zone == name]
    if by_name and by_zone and by_name != by_zone:
        raise InputError(f"--drain {name}: both a node and a zone have this name; rename one")
    if not by_name and not by_zone:
        zones = dict.fromkeys(node.traits.zone for node in nodes if node.traits.zone)
        advice = suggest(name, [*zones, *(node.name for node in nodes)])
        raise InputError(f"--drain {name}: there is no such node or zone; {advice}")
    return by_name or by_zone


def _belongs_to(item: Item, nodes: Collection[str]) -> bool:
    """Tell whether it is a fixture of one of these nodes, and so not wanted without it."""
    if not item.fixture:
        return False
    terms = item.workload.needs.terms or ()
    pins = (each for term in terms for each in term if each.key is None)
    return any(name in nodes for pin in pins for name in pin.values)
