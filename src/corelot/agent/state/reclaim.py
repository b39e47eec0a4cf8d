"""What advice and the eviction manager do to the agent's state. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from corelot.advise.advisor import Recommendation
from corelot.advise.lending import Lender
from corelot.advise.pause_and_evict import EvictionDecision, EvictionInput
from corelot.advise.pool_load import SizingInput
from corelot.advise.usage import Sample, Usage
from corelot.agent.state.agent_state import JobLimits, State
from corelot.agent.state.instance import Phase, StopReason
from corelot.allocate.pools.advice import Advice
from corelot.allocate.pools.layout import lay_out
from corelot.allocate.pools.reclaim import ReclaimSuppression, suppressed, without_lenders
from corelot.allocate.pools.validate_advice import validate_advice
from corelot.model.cpuset import EMPTY
from corelot.model.quantity import MILLI
from corelot.model.workload import RECLAIM, SHARE, Qos

_HEADROOM_STEP = 250  # In millicores. Finer, and every twitch of a service would be a change.


def laid_out(state: State) -> State:
    node_state, advice, allocations = state.node_state, state.advice, state.allocations
    if advice.members:  # A name may come back as other work.
        members = {name: pool for name, pool in advice.members.items() if name in allocations}
        advice = replace(advice, members=members)
    pools = lay_out(node_state, {**state.pools, RECLAIM: state.lendable}, advice)
    lendable = pools[RECLAIM]
    if not state.settings.lending.overlap:
        requests = {name: each.request for name, each in allocations.items()}
        lenders = {
            advice.members.get(n, r.pool) for n, r in requests.items() if node_state.shares(r)
        }
        lenders |= {SHARE for request in requests.values() if request.also_shares}
        lendable = without_lenders(node_state, pools, lendable, lenders)
    pools[RECLAIM] = suppressed(node_state, pools, lendable, state.suppression)
    return replace(state, pools=pools, advice=advice, lendable=lendable)


def advised(state: State, advice: Advice) -> State:
    """Take all of the advice, or raise `BadAdviceError`."""
    valid = validate_advice(state.node_state, advice, state.advice.members, state.ramping)
    return state if valid == state.advice else laid_out(replace(state, advice=valid))


def with_headroom(state: State, millicores: int) -> State:
    if not state.advice.partial:
        millicores = min(millicores, len(state.lendable) * MILLI)
    withheld = max(len(state.node_state.reclaimable) * MILLI - millicores, 0)
    withheld -= withheld % _HEADROOM_STEP
    if withheld == state.node_state.withheld:
        return state
    return replace(state, node_state=replace(state.node_state, withheld=withheld))


def with_evictions(state: State, decision: EvictionDecision) -> State:
    """Suppress and evict. A gang goes as a whole, since it is of no use in part."""
    if state.settings.observe:
        return state
    for name, why in decision.evictions.items():
        workload = state.instances[name].workload
        for each in state.named(workload.name) if workload.gang else [name]:
            instance = state.instances[each]
            if instance.has_processes and not instance.ending:
                count = instance.evictions + 1
                evicted = replace(
                    instance, ending=StopReason.EVICT, evictions=count, evicted_for=why
                )
                state = state.with_instance(evicted)
    if decision.suppression == state.suppression:
        return state
    return laid_out(replace(state, suppression=decision.suppression))


def with_job_limits(state: State, limits: Mapping[str, JobLimits]) -> State:
    limits = limits if state.runs_trials else {}
    return state if limits == state.job_limits else replace(state, job_limits=limits)


def with_runaways(state: State, advice: Recommendation) -> State:
    if (advice.runaways, advice.demoted) == (state.runaways, state.demoted):
        return state
    return replace(state, runaways=advice.runaways, demoted=advice.demoted)


def unsuppressed(state: State) -> State:
    """Return the state that an agent leaves behind, in which nothing is held back."""
    free = replace(state, suppression=ReclaimSuppression(), job_limits={}, demoted={})
    return laid_out(replace(free, runs_trials=False))


def ramped_up(state: State, names: Collection[str]) -> State:
    changed = {name: replace(state.instances[name], ramping=False) for name in names}
    return replace(state, instances={**state.instances, **changed}) if changed else state


def released(state: State, names: Collection[str]) -> State:
    """Let evicted instances be admitted again; those of a gang only all together."""
    changed = {}
    for name in names:
        instance = state.instances[name]
        gang = state.named(instance.workload.name) if instance.workload.gang else ()
        if not any(
            n not in names and (state.instances[n].held or state.instances[n].ending) for n in gang
        ):
            changed[name] = replace(instance, held=False)
    return replace(state, instances={**state.instances, **changed}) if changed else state


def sizing_input_of(state: State) -> SizingInput:
    return SizingInput(
        node_state=state.node_state,
        pools=state.pools,
        ramping=state.ramping,
        overlap=state.settings.lending.overlap,
        unmanaged=frozenset(name for name, each in state.instances.items() if each.unmanaged),
        can_demote=state.can_demote,
    )


def eviction_input_of(state: State, sample: Sample) -> EvictionInput:
    batch, leaving = {}, []
    for name in state.reclaimed:
        if (instance := state.instances[name]).has_processes:
            if instance.ending:
                leaving.append(name)
            elif instance.phase is not Phase.INACTIVE:
                batch[name] = instance.workload.priority
    return EvictionInput(
        node_state=state.node_state,
        pools=state.pools,
        lendable=state.lendable,
        lenders=_lenders(state, sample),
        batch=batch,
        leaving=leaving,
        lasting=frozenset(name for name in batch if state.instances[name].is_external),
        evict_after=state.settings.lending.evict_after,
        runs_trials=state.runs_trials,
        harmful={name: each.harmful for name, each in state.job_limits.items() if each.harmful},
        services={
            name: state.cpus_of(name)
            for name, allocation in (state.allocations.items() if batch else ())
            if allocation.request.qos is not Qos.RECLAIMED
        },
    )


def usage_by_pool(state: State, sample: Sample) -> Mapping[str, Mapping[str, Usage]]:
    """Group the measured members of the shared pools."""
    pools: defaultdict[str, dict[str, Usage]] = defaultdict(dict)
    for name, usage in sample.instances.items():
        allocation = state.allocations.get(name)
        if allocation and state.node_state.shares(allocation.request):
            pools[state.advice.members.get(name, allocation.request.pool)][name] = usage
    for name, usage in sample.emulators.items():
        pools[SHARE][name] = usage
    return pools


def _lenders(state: State, sample: Sample) -> dict[str, Lender]:
    by_pool = usage_by_pool(state, sample)
    lenders = {pool: Lender(state.pools.get(pool, EMPTY), each) for pool, each in by_pool.items()}
    for name, allocation in state.allocations.items():
        if allocation.request.lend and name in sample.instances:
            lenders[name] = Lender(allocation.cpus, {name: sample.instances[name]})
    return {n: each for n, each in lenders.items() if not each.cpus.isdisjoint(state.lendable)}
