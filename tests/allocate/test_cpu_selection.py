import json
from functools import cache

import pytest
from hypothesis import given, strategies as st

from corelot.allocate import cpu_selection
from corelot.allocate.admission import admit
from corelot.allocate.cpu_selection import TopologyMasks
from corelot.model.cpuset import CpuSet
from tests.support.machines import cpus, dedicated, even, from_rows, node_state_of, topologies
from tests.support.needs import shared

ALGORITHMS = ["packed", "distributed", "pool-topology", "numa-balance", "numa-balance-threads"]


@cache
def vectors():
    return json.loads(shared("vectors/cpu-selection.json").read_text())


def select(case):
    rows, options = vectors()["topologies"][case["topology"]], case["options"]
    if case["algorithm"] == "numa-balance-threads":  # The same rule, blind to siblings.
        rows = [[cpu, cpu, *rest] for cpu, _, *rest in rows]
    asked = TopologyMasks(from_rows(rows)), cpus(case["available"]), case["count"]
    by_cache = options.get("align_llc", False)
    match case["algorithm"]:
        case "packed" if options.get("spread"):
            return cpu_selection.spread(*asked)
        case "packed":
            return cpu_selection.packed(*asked, by_cache=by_cache)
        case "distributed":
            return cpu_selection.distributed(*asked, group=options["group_size"])
        case "pool-topology":
            return cpu_selection.for_bound_block(*asked, by_cache=by_cache)
    return cpu_selection.numa_balanced(*asked)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_chooses_what_the_kubelet_and_katalyst_choose(algorithm):
    cases = [case for case in vectors()["cases"] if case["algorithm"] == algorithm]
    assert cases
    for case in cases:
        if "error" in case:
            with pytest.raises(ValueError, match="cannot choose"):
                select(case)
    solvable = [case for case in cases if "expected" in case]
    assert {c["id"]: str(select(c)) for c in solvable} == {c["id"]: c["expected"] for c in solvable}


def test_admission_gives_the_kubelets_cpus_too():
    """The CPUs that are not available are reserved here, so only CPU 0 makes a difference."""
    wanted, found = {}, {}
    for case in vectors()["cases"]:
        options = case["options"]
        if case["algorithm"] not in ("packed", "distributed") or not case.get("expected"):
            continue
        if options.get("group_size", 1) > 1:  # Whole cores also change what is on offer.
            continue
        topology = from_rows(vectors()["topologies"][case["topology"]])
        node_state = node_state_of(topology, str(topology.cpus - cpus(case["available"])))
        way = "cache" if options.get("align_llc") else case["algorithm"]
        way = "spread" if options.get("spread") else way
        chosen = admit(node_state, dedicated(case["count"], selection=way)).cpus
        core_zero = topology.with_siblings(cpus("0"))
        if way == "spread":  # The kubelet takes siblings before it goes to another socket.
            cores = topology.with_siblings(node_state.unallocated)
            assert topology.with_siblings(chosen) == cores or all(
                len(core & chosen) <= 1 for core in topology.cores
            )
        elif cpus(case["expected"]) & core_zero and len(node_state.unallocated) > case["count"]:
            assert chosen.isdisjoint(core_zero) or node_state.unallocated - core_zero <= chosen
        else:
            found[case["id"]], wanted[case["id"]] = str(chosen), case["expected"]
    assert len(wanted) > 12
    assert found == wanted


def test_uneven_cores_never_yield_a_cpu_that_is_not_free():
    assert vectors()["uneven_cases"]
    for case in vectors()["uneven_cases"]:
        chosen = select(case)
        assert len(chosen) == case["count"]
        assert chosen <= cpus(case["available"])


@given(topologies(), st.data())
def test_every_way_gives_the_count_from_the_free_cpus(topology, data):
    free = CpuSet.of(data.draw(st.sets(st.sampled_from(list(topology.cpus)))))
    asked = TopologyMasks(topology), free, data.draw(st.integers(0, len(free)))
    for chosen in (
        cpu_selection.packed(*asked),
        cpu_selection.packed(*asked, by_cache=True),
        cpu_selection.spread(*asked),
        cpu_selection.distributed(*asked),
        cpu_selection.distributed(*asked, group=2),
        cpu_selection.for_bound_block(*asked, by_cache=True),
        cpu_selection.numa_balanced(*asked),
        cpu_selection.least_useful(*asked),
    ):
        assert chosen <= free
        assert len(chosen) == asked[2]


def test_spread_avoids_siblings_that_are_numbered_side_by_side():
    topology = from_rows([(cpu, cpu // 2, 0, 0, 0) for cpu in range(8)])
    assert cpu_selection.spread(TopologyMasks(topology), topology.cpus, 3) == cpus("0,2,4")


def test_cache_alignment_survives_broken_cores():
    topology = from_rows([(cpu, cpu // 2, 0, 0, cpu // 8) for cpu in range(16)])
    assert cpu_selection.packed(
        TopologyMasks(topology), cpus("1,6-7,9-13"), 4, by_cache=True
    ) == cpus("10-13")


def test_distributing_over_many_nodes_tries_no_subsets():
    topology = even(nodes=64, cores=4)
    chosen = cpu_selection.distributed(TopologyMasks(topology), topology.cpus, 252, group=2)
    assert (
        sorted(len(chosen & node.cpus) for node in topology.numa) == [0] * 32 + [6] * 2 + [8] * 30
    )
