"""Whatever is measured on whatever machine, the advisor's advice is sound."""

from hypothesis import given, strategies as st
from msgspec.structs import replace

from corelot.advise.usage import Usage
from corelot.agent.katalyst.encode_advice import all_blocks
from corelot.agent.state import reclaim
from corelot.allocate.node_state import Allocation
from corelot.auction.node_fit import fit
from corelot.model.cpuset import CpuSet
from tests.support.clusters import workload
from tests.support.machines import requests, topologies
from tests.support.simulation import Simulation

usages = st.none() | st.builds(Usage, st.floats(0, 20), st.sampled_from([0, 0.5, 30]))


@given(
    topologies(), st.lists(st.tuples(requests, usages), max_size=8), st.booleans(), st.booleans()
)
def test_exclusive_cpus_stay_exclusive_and_services_keep_cpus(topology, work, overlap, ramps):
    simulation, uses = Simulation(topology, overlap=overlap, ramp_up=5 * ramps), {}
    for number, (wanted, usage) in enumerate(work):
        if isinstance(fit(simulation.state.node_state, wanted), Allocation):
            simulation.apply(workload(f"w{number}", wanted))
            uses[f"w{number}"] = usage
            check(simulation.state)
        state = simulation.run(4, **uses).state
        check(state)
        # What we would tell another plugin, we would take from another advisor.
        advice, inputs = simulation.verdict.advice, reclaim.sizing_input_of(state)
        for has_reclaimed in (False, True):
            blocks = all_blocks(advice, inputs, (), has_reclaimed=has_reclaimed)
            check(reclaim.advised(state, replace(advice, blocks=tuple(blocks))))


def check(state):
    node_state = state.node_state
    held = CpuSet.union(allocation.cpus for allocation in node_state.allocations.values())
    assert state.pools["reclaim"] <= node_state.reclaimable
    for name, allocation in node_state.allocations.items():
        if node_state.shares(allocation.request):
            placed = state.placement(name)
            assert placed.cpus
            assert placed.cpus.isdisjoint(held)
            assert not placed.degraded
    assert reclaim.laid_out(state).pools == state.pools
