"""What advice and the guard do to the agent's state. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from corelot.advise.eviction import Relief, Scene
from corelot.advise.interference import Host
from corelot.advise.pool_load import Situation
from corelot.advise.usage import Sample, Usage
from corelot.agent.state.agent_state import State
from corelot.agent.state.instance import Ending, Phase
from corelot.allocate.pools.advice import Advice
from corelot.allocate.pools.layout import lay_out
from corelot.allocate.pools.reclaim import Curbs, curbed, without_hosts
from corelot.allocate.pools.validate_advice import vet
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM, SHARE, Qos

_HEADROOM_STEP = 250  # In millicores. Finer, and every twitch of a service would be a change.


def laid_out(state: State) -> State:
    ledger, advice = state.ledger, state.advice
    if advice.members:  # A name may come back as other work.
        members = {name: pool for name, pool in advice.members.items() if name in ledger.grants}
        advice = replace(advice, members=members)
    pools = lay_out(ledger, {**state.pools, RECLAIM: state.lendable}, advice)
    lendable = pools[RECLAIM]
    if not state.settings.lending.overlap:
        shared = [(n, g.request) for n, g in ledger.grants.items() if ledger.shares(g.request)]
        hosts = {advice.members.get(name, request.pool) for name, request in shared}
        hosts |= {SHARE for grant in ledger.grants.values() if grant.request.emulator}
        lendable = without_hosts(ledger, pools, lendable, hosts)
    pools[RECLAIM] = curbed(ledger, pools, lendable, state.curbs)
    return replace(state, pools=pools, advice=advice, lendable=lendable)


def advised(state: State, advice: Advice) -> State:
    """Take all of the advice, or raise `BadAdviceError`."""
    vetted = vet(state.ledger, advice, state.advice.members, state.ramping)
    return state if vetted == state.advice else laid_out(replace(state, advice=vetted))


def with_headroom(state: State, millicores: int) -> State:
    if not state.advice.partial:
        millicores = min(millicores, len(state.lendable) * MILLI)
    withheld = max(len(state.ledger.reclaimable) * MILLI - millicores, 0)
    withheld -= withheld % _HEADROOM_STEP
    if withheld == state.ledger.withheld:
        return state
    return replace(state, ledger=replace(state.ledger, withheld=withheld))


def relieved(state: State, relief: Relief) -> State:
    """Curb and evict. A gang goes as a whole, since it is of no use in part."""
    if state.settings.observe:
        return state
    for name, why in relief.evictions.items():
        workload = state.instances[name].workload
        for each in state.named(workload.name) if workload.gang else [name]:
            instance = state.instances[each]
            if instance.process and not instance.ending:
                count = instance.evictions + 1
                evicted = replace(instance, ending=Ending.EVICT, evictions=count, evicted_for=why)
                state = state.with_instance(evicted)
    return state if relief.curbs == state.curbs else laid_out(replace(state, curbs=relief.curbs))


def uncurbed(state: State) -> State:
    return laid_out(replace(state, curbs=Curbs()))


def ramped_up(state: State, names: Collection[str]) -> State:
    changed = {name: replace(state.instances[name], ramping=False) for name in names}
    return replace(state, instances={**state.instances, **changed}) if changed else state


def released(state: State, names: Collection[str]) -> State:
    """Let evicted instances into the auction again; those of a gang only all together."""
    changed = {}
    for name in names:
        instance = state.instances[name]
        gang = state.named(instance.workload.name) if instance.workload.gang else ()
        if not any(
            n not in names and (state.instances[n].held or state.instances[n].ending) for n in gang
        ):
            changed[name] = replace(instance, held=False)
    return replace(state, instances={**state.instances, **changed}) if changed else state


def situation_of(state: State) -> Situation:
    return Situation(
        ledger=state.ledger,
        pools=state.pools,
        ramping=state.ramping,
        overlap=state.settings.lending.overlap,
        immovable=frozenset(name for name, each in state.instances.items() if each.unmanaged),
    )


def scene_of(state: State, sample: Sample) -> Scene:
    batch, leaving = {}, []
    for name, grant in state.ledger.grants.items():
        if grant.request.qos is Qos.RECLAIMED and (instance := state.instances[name]).process:
            if instance.ending:
                leaving.append(name)
            elif instance.phase is not Phase.INACTIVE:
                batch[name] = instance.workload.priority
    return Scene(
        ledger=state.ledger,
        pools=state.pools,
        lendable=state.lendable,
        hosts=_hosts(state, sample),
        batch=batch,
        leaving=leaving,
        lasting=frozenset(name for name in batch if state.instances[name].unit),
        evict_after=state.settings.lending.evict_after,
    )


def usage_by_pool(state: State, sample: Sample) -> Mapping[str, Mapping[str, Usage]]:
    """Group the measured members of the shared pools."""
    pools: defaultdict[str, dict[str, Usage]] = defaultdict(dict)
    for name, usage in sample.instances.items():
        if (grant := state.ledger.grants.get(name)) and state.ledger.shares(grant.request):
            pools[state.advice.members.get(name, grant.request.pool)][name] = usage
    for name, usage in sample.emulators.items():
        pools[SHARE][name] = usage
    return pools


def _hosts(state: State, sample: Sample) -> dict[str, Host]:
    by_pool = usage_by_pool(state, sample)
    hosts = {pool: Host(state.pools.get(pool, EMPTY), each) for pool, each in by_pool.items()}
    for name, grant in state.ledger.grants.items():
        if grant.request.lend and name in sample.instances:
            hosts[name] = Host(grant.cpus, {name: sample.instances[name]})
    return {name: host for name, host in hosts.items() if not host.cpus.isdisjoint(state.lendable)}
