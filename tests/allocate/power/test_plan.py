import pytest
from hypothesis import given, settings, strategies as st

from corelot.allocate.allocatable import Allocatable
from corelot.allocate.node_state import NodeState
from corelot.allocate.power.object_index import PowerObjectIndex
from corelot.allocate.power.plan import NO_PLAN
from corelot.formats.report.power import power_entry
from corelot.model.node import HOSTNAME_LABEL, Node, NodeAttributes
from corelot.model.power import (
    CStates,
    IdleStates,
    PowerConfig,
    PowerObjects,
    PowerProfile,
    PowerWorkload,
    Speed,
    Uncore,
    UncoreLimits,
)
from corelot.model.topology import PREFERENCES
from tests.support.machines import cpus, dedicated, even, holding
from tests.support.power import FAST, SLOW, clocked, cpus_by_profile, plan_of, powered

ACTIVE = {"governors": ("performance", "powersave"), "preferences": PREFERENCES}


def clock_of(profile, **scaling):
    [part] = plan_of(powered(clocked(**scaling), {"name": "p", **profile}, share="p")).parts
    [(_, _, clock)] = part.clocks
    return clock


def for_all(name, profile, **more):
    return PowerWorkload(name=name, profile=profile, selector=(), **more)


def test_a_profile_alone_changes_no_cpu():
    assert plan_of(powered(clocked())) is NO_PLAN
    plan = plan_of(holding(powered(clocked(), SLOW), db=dedicated(2)))
    assert ([part.clocks for part in plan.parts], plan.idle, plan.uncore) == ([(), ()], (), ())


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("performance", (3400, 3600)),
        ("balance-performance", (2800, 3000)),
        ("balance-power", (2200, 2400)),
    ],
)
def test_the_built_in_profiles(name, limits):
    entry = power_entry(plan_of(powered(clocked(), share=name)))["power"]
    assert entry == {name: {"cpus": "0-15", "min_mhz": limits[0], "max_mhz": limits[1]}}


def test_each_kind_of_core_resolves_for_itself():
    hybrid = clocked(ranges={"0-7": (400, 4800), "8-15": (400, 3500)})
    node_state = powered(hybrid, {"name": "p", "min": "50%", "max": "4GHz"}, share="p")
    assert power_entry(plan_of(node_state))["power"]["p"] == {
        "cpus": "0-15",
        "min_mhz": 1950,
        "max_mhz": 4000,
        "ranges": [
            {"cpus": "0-7", "min_mhz": 2600, "max_mhz": 4000},
            {"cpus": "8-15", "min_mhz": 1950, "max_mhz": 3500},
        ],
    }


def test_a_preference_brings_the_governor_that_allows_it_or_is_dropped():
    assert clock_of({"epp": "power"}, **ACTIVE).governor == "powersave"
    assert clock_of({"epp": "performance"}, **ACTIVE).governor == ""
    without = clock_of({"epp": "power"}, **{**ACTIVE, "preferences": ()})
    assert (without.governor, without.epp) == ("", "")


def test_an_impossible_binding_is_left_out_and_the_others_stay():
    node_state = powered(
        clocked(), SLOW, {"name": "p", "max": "5GHz"}, reserved="0", share="p", reserve="slow"
    )
    [fault] = plan_of(node_state).faults
    assert fault.subject == "power.share"
    assert "5000 MHz is outside the hardware's 1200-3600 MHz" in fault.cause
    assert cpus_by_profile(node_state) == {"slow": "0"}


def test_profiles_follow_the_pools_and_reclaim_has_only_what_is_its_alone():
    node_state = powered(clocked(), SLOW, FAST, share="fast", reclaim="slow")
    node_state = holding(node_state, db=dedicated(2, lend=True))
    pools = {"share": "2-3", "isolation-web.0": "4", "reclaim": "0-15"}
    assert cpus_by_profile(node_state, pools) == {"fast": "2-4", "slow": "0,5-8,10-15"}
    assert cpus_by_profile(node_state.without("db"), pools) == {"fast": "2-4", "slow": "0-1,5-15"}


def test_a_sibling_in_no_pool_gets_the_profile_of_its_core():
    node_state = powered(clocked(), SLOW, FAST, share="slow", reclaim="fast")
    pools = {"share": "0", "reclaim": "1-7,9-15"}
    assert cpus_by_profile(node_state, pools) == {"slow": "0,8", "fast": "1-7,9-15"}


def test_a_shared_policy_goes_to_dedicated_work_even_if_that_has_no_profile():
    machine = clocked(even(nodes=1, cores=12, threads=1), policies=["0-3", "4-7", "8-11"])
    node_state = powered(machine, SLOW, FAST, share="fast")
    node_state = holding(node_state, a=dedicated(1, power="slow"), b=dedicated(1))
    assert cpus_by_profile(node_state) == {"slow": "0-3", "fast": "8-11"}
    assert [warning.partition(", but sha")[0] for warning in plan_of(node_state).warnings] == [
        "CPU 0,2-3 should have the profile fast",
        "CPU 5-7 should have the profile fast",
    ]


def test_of_two_dedicated_profiles_on_one_policy_the_faster_counts():
    node_state = powered(clocked(even(nodes=1, cores=2, threads=1), policies=["0-1"]), SLOW, FAST)
    node_state = holding(node_state, a=dedicated(1, power="slow"), b=dedicated(1, power="fast"))
    assert cpus_by_profile(node_state) == {"fast": "0-1"}


@pytest.mark.parametrize(("created", "winner"), [("", "fast"), ("2024-01-01T00:00:00Z", "slow")])
def test_of_two_shared_workloads_the_older_counts_or_else_the_first_by_name(created, winner):
    rivals = [for_all("b", "slow", created=created), for_all("a", "fast")]
    plans = [plan_of(powered(clocked(), SLOW, FAST, objects=o)) for o in (rivals, rivals[::-1])]
    assert plans[0] == plans[1]
    assert [part.profile for part in plans[0].parts] == [winner]
    assert plans[0].warnings[0].startswith("conflict: PowerWorkload/")


def test_a_cpus_own_idle_states_replace_its_pools():
    off, on, deep = (
        IdleStates(states=(pair,)) for pair in [("C6", False), ("C6", True), ("C8", False)]
    )
    cstates = CStates(name="n", shared=off, by_profile=(("fast", deep),), by_cpu=((5, on),))
    shared = for_all("w", "slow", reserved=((cpus("15"), ""),))
    node_state = powered(clocked(), SLOW, FAST, objects=[cstates, shared])
    plan = plan_of(holding(node_state, db=dedicated(2, power="fast")))
    assert {str(c): each for c, each in plan.idle} == {"5": on, "1,9": deep, "0,2-4,6-8,10-14": off}


_names, _profile_names = st.sampled_from("uvwx"), st.sampled_from(["p", "q", "performance", "gone"])
_idle = st.booleans().map(lambda allowed: IdleStates(states=(("C6", allowed),)))
_speeds = st.integers(10, 40).map(lambda tenths: Speed(khz=tenths * 100_000))


def _objects_for(node, selectors):
    """Objects that select only this node, and the profiles that only they bind."""
    own_profile = st.just(f"of-{node}")
    workload = {"name": _names.map(node.__add__), "profile": _profile_names | own_profile}
    reserved = st.tuples(st.tuples(st.just(cpus("0-2")), _profile_names | st.just("")))
    return st.lists(
        st.builds(PowerWorkload, **workload, selector=st.sampled_from(selectors), reserved=reserved)
        | st.builds(PowerWorkload, **workload, node=st.just(node), cpus=st.just(cpus("6-7")))
        | st.builds(PowerConfig, name=st.just(node), selector=st.sampled_from(selectors))
        | st.builds(PowerProfile, name=own_profile, max=_speeds, shared=st.booleans())
        | st.builds(CStates, name=st.just(node), shared=_idle)
        | st.builds(
            Uncore, name=st.just(node), limits=st.tuples(st.builds(UncoreLimits, max=_speeds))
        ),
        max_size=6,
    )


_ours = _objects_for("here", [((HOSTNAME_LABEL, "here"),), (("rack", "1"),), ()])
_theirs = _objects_for("there", [((HOSTNAME_LABEL, "there"),), (("rack", "1"), ("ssd", "yes"))])


@settings(max_examples=60)
@given(_ours, _theirs, _theirs)
def test_objects_that_select_only_other_nodes_never_change_a_plan(ours, before, after):
    node = Node(name="here", topology=clocked(), attributes=NodeAttributes(labels={"rack": "1"}))
    common = [PowerProfile(name=name, max=Speed(percent=50), shared=name == "q") for name in "pq"]

    def plan_with(theirs):
        node_config = PowerObjectIndex(PowerObjects.of([*common, *ours, *theirs])).config_of(node)
        empty = NodeState.empty(Allocatable.of(node.topology, node_config))
        return plan_of(holding(empty, db=dedicated(2, power="p")))

    assert plan_with(before) == plan_with([]) == plan_with([*before, *after]) == plan_with(after)
