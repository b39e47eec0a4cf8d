"""A plan: account for what runs, empty the drained nodes, and auction the rest."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from corelot.allocate.node_state import NodeState
from corelot.allocate.placement import Placement, place_all
from corelot.allocate.pools.layout import Pools, lay_out
from corelot.allocate.power.periods import with_pods
from corelot.allocate.power.plan import PowerPlan, plan_power
from corelot.allocate.preemption import admitting, choose_victims, reason_for_eviction
from corelot.auction.batch import hold_auction
from corelot.auction.node_filters import mismatch
from corelot.auction.order import ordered_groups_of
from corelot.auction.running_instances import account_running
from corelot.auction.tsc_rates import with_rates
from corelot.auction.types import AuctionResult, NodeInfo, PendingInstance, RunningInstance
from corelot.model.errors import InputError, suggest
from corelot.model.node import Node
from corelot.model.power import Period
from corelot.model.refusal import Reason, Refusal
from corelot.model.settings import AuctionConfig
from corelot.model.workload import Qos, Workload

_NOT_FOR_ROOM = Reason.MAX_STARTING, Reason.NOT_MIGRATABLE, Reason.DISRUPTION_BUDGET


@dataclass(frozen=True)
class PlanInput:
    """The nodes, what runs on them, and what is to be placed."""

    node_infos: Sequence[NodeInfo]
    auction: AuctionConfig
    items: Mapping[str, PendingInstance]
    """What is auctioned: the instances that are not running, and those that have to move."""
    running: Mapping[str, RunningInstance]
    drained: Sequence[NodeInfo]
    misfits: Mapping[str, str]
    """What is wrong with each running instance that its node would not admit."""
    periods: Mapping[str, Period] = field(default_factory=dict)
    """The one in force on each node that has a schedule."""

    def item(self, name: str) -> PendingInstance:
        return self.items.get(name) or self.running[name].item

    def moved_from(self, name: str) -> str | None:
        return self.running[name].node if name in self.items and name in self.running else None

    @property
    def ended(self) -> list[str]:
        """The instances that end with a drained node, because they belong to it."""
        return [
            n for node in self.drained for n in node.node_state.allocations if n not in self.items
        ]


@dataclass(frozen=True)
class NodeResult:
    """One node after the auction."""

    node_info: NodeInfo
    node_state: NodeState
    pools: Pools
    placements: Mapping[str, Placement]
    power: PowerPlan
    period: Period | None = None


@dataclass(frozen=True)
class Plan:
    """An auction's result, with each node's pools and power."""

    plan_input: PlanInput
    result: AuctionResult
    nodes: Sequence[NodeResult]


def build_plan_input(
    nodes: Sequence[Node],
    running: Sequence[RunningInstance],
    wanted: Iterable[PendingInstance],
    config: AuctionConfig,
    drain: Collection[str] = (),
) -> PlanInput:
    """`drain` names nodes and zones."""
    gone = {name for each in drain for name in _nodes_called(each, nodes)}
    node_infos, misfits = account_running(nodes, running)
    by_name = {each.item.name: each for each in running}
    items = {each.item.name: each.item for each in running if each.node in gone and each.movable}
    for item in wanted:
        if item.name not in by_name and not _belongs_to(item, gone):
            items[item.name] = item
    staying = [each for each in node_infos if each.name not in gone]
    # A VM that runs has its rate, or has none, for life.
    if new := [i for i in items.values() if i.workload.lacks_rate and i.name not in by_name]:
        items.update((item.name, item) for item in with_rates(new, staying, config))
    return PlanInput(
        node_infos=staying,
        auction=config,
        items=items,
        running=by_name,
        drained=[each for each in node_infos if each.name in gone],
        misfits={name: why for name, why in misfits.items() if by_name[name].node not in gone},
    )


def make_plan(given: PlanInput) -> Plan:
    result = _auction(given)
    if victims := _victims(given, result):
        given = _evicting(given, victims)
        result = _auction(given)
        for name in victims.keys() & result.refusals.keys():
            result.refusals[name] = _evicted_for(victims[name])
    outcomes = []
    for info in given.node_infos:
        state = result.node_states[info.name]
        pools = lay_out(state, {})
        placements = place_all(state, pools)
        if period := given.periods.get(info.name):
            pods = {name: given.item(name).pod for name in state.allocations}
            period = with_pods(period, {name: pod.label_map for name, pod in pods.items() if pod})
        power = plan_power(state, pools, period)
        outcomes.append(NodeResult(info, state, pools, placements, power, period))
    return Plan(given, result, outcomes)


def _auction(given: PlanInput) -> AuctionResult:
    stuck = _immobile(given)
    items = (item for name, item in given.items.items() if name not in stuck)
    result = hold_auction(items, given.node_infos, given.auction)
    result.refusals.update(stuck)
    return result


def _victims(given: PlanInput, result: AuctionResult) -> dict[str, str]:
    """Return the running work that an agent would evict, with the service that it goes for."""
    evictable: dict[str, dict[str, Workload]] = {}
    for name, each in given.running.items():
        workload = each.item.workload
        ours = not (each.item.pod or workload.launch.is_external or name in given.items)
        if ours and workload.request.qos is Qos.RECLAIMED:
            evictable.setdefault(each.node, {})[name] = workload
    nodes = [each for each in given.node_infos if each.name in evictable]
    states = {}
    for info in nodes:  # New reclaimed work only has what the refused services left.
        state = result.node_states[info.name]
        new = state.allocations.keys() - info.node_state.allocations.keys()
        states[info.name] = state.without_all(
            name for name in new if state.allocations[name].request.qos is Qos.RECLAIMED
        )
    refused = (given.items[n] for n, r in result.refusals.items() if r.reason not in _NOT_FOR_ROOM)
    victims: dict[str, str] = {}
    for group in ordered_groups_of(refused) if nodes else ():
        workload = group[0].workload
        if group[0].pod or workload.request.qos is Qos.RECLAIMED:
            continue
        admitted = admitting({item.name: item.workload.request for item in group})
        suitable = [
            h.name for h in nodes if not mismatch(h.name, h.attributes, workload.constraints)
        ]
        # Earlier victims may have left more room than their service takes.
        node = next((node for node in suitable if admitted(states[node])), None)
        for host_name in suitable if node is None else ():
            left = {n: each for n, each in evictable[host_name].items() if n not in victims}
            if chosen := choose_victims(states[host_name], left, admitted):
                victims |= dict.fromkeys(chosen, group[0].name)
                node, states[host_name] = host_name, states[host_name].without_all(chosen)
                break
        if node is not None:
            states[node] = admitted(states[node]) or states[node]
    return victims


def _evicting(given: PlanInput, victims: Collection[str]) -> PlanInput:
    """Return the input with the victims off their nodes, and in the auction."""
    node_infos = [
        structs.replace(
            each,
            node_state=each.node_state.without_all(each.node_state.allocations.keys() & victims),
        )
        for each in given.node_infos
    ]
    return replace(
        given,
        node_infos=node_infos,
        items={**given.items, **{name: given.running[name].item for name in victims}},
        misfits={name: why for name, why in given.misfits.items() if name not in victims},
    )


def _evicted_for(service: str) -> Refusal:
    return Refusal(Reason.EVICTED, lambda: f"evicted, because {reason_for_eviction(service)}")


def _immobile(given: PlanInput) -> dict[str, Refusal]:
    """Return the VMs and pods that a drain cannot move."""

    def refusal(reason: Reason, why: str) -> Refusal:
        return Refusal(reason, lambda: f"cannot leave its node, because {why}")

    stuck = {}
    for name in (name for node in given.drained for name in node.node_state.allocations):
        if name not in given.items:
            continue
        if why := given.items[name].workload.not_migratable_reason:
            stuck[name] = refusal(Reason.NOT_MIGRATABLE, why)
        elif why := given.running[name].eviction_forbidden:
            stuck[name] = refusal(Reason.DISRUPTION_BUDGET, why)
    return stuck


def _nodes_called(name: str, nodes: Sequence[Node]) -> list[str]:
    by_name = [node.name for node in nodes if node.name == name]
    by_zone = [node.name for node in nodes if name and node.attributes.zone == name]
    if by_name and by_zone and by_name != by_zone:
        raise InputError(f"--drain {name}: both a node and a zone have this name; rename one")
    if not by_name and not by_zone:
        zones = dict.fromkeys(node.attributes.zone for node in nodes if node.attributes.zone)
        advice = suggest(name, [*zones, *(node.name for node in nodes)])
        raise InputError(f"--drain {name}: there is no such node or zone; {advice}")
    return by_name or by_zone


def _belongs_to(item: PendingInstance, nodes: Collection[str]) -> bool:
    """Tell whether it is bound to one of these nodes, and so not wanted without it."""
    if not item.node_bound:
        return False
    terms = item.workload.constraints.terms or ()
    pins = (each for term in terms for each in term if each.key is None)
    return any(name in nodes for pin in pins for name in pin.values)
