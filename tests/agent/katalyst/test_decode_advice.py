"""Outside advice, on 2 NUMA nodes of 8 CPUs with 2 reserved on node 0."""

import pytest

from corelot.agent.katalyst.decode_advice import decode_advice
from corelot.agent.katalyst.messages import CalculationEntries, ExtraEntry, ExtraValues, FeatureGate
from corelot.agent.state import reclaim as lending
from corelot.allocate.pools.advice import BadAdviceError, StaleAdviceError
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.katalyst import entry, pod, pool, reported, response
from tests.support.machines import dedicated, even, request


def machine(*more, lend=True):
    """db.0 is on node 0, and near.0 on node 1."""
    return running(
        workload("db", dedicated(4, lend=lend, numa="bind")),
        workload("near", request(cpu=3, numa="bind")),
        workload("web", request(cpu=1)),
        workload("batch", request("reclaimed")),
        workload("logs", request("system")),
        *more,
    )


STATE = machine()
SOUND = {
    **pool("reserve", ("R", 2)),
    **pool("share", ("S", 2)),
    **pool("share-NUMA1", ("N", 2, 1)),
    **pool("reclaim", ("B", 2), ("Y", 2, 0)),
    **pod("db.0", "dedicated", ("X", 2, 0), ("Y", 2, 0)),
    **pod("near.0", "share-NUMA1"),
    **pod("web.0", "share"),
    **pod("batch.0", "reclaim"),
    **pod("logs.0", "reserve"),
}


def advised(*changes, state=STATE, without=(), **more):
    sound = {key: each for key, each in SOUND.items() if key not in without}
    return lending.advised(
        state,
        decode_advice(response(sound, *changes, **more), state.node_state, reported(state)[1]),
    )


def cpus(state, name):
    return state.placement(f"{name}.0").cpus


def test_entries_overlap_only_in_blocks_with_one_id():
    state = advised()
    assert cpus(state, "db") == cpus(STATE, "db")
    assert [len(cpus(state, name)) for name in ("web", "batch")] == [4, 4]
    assert len(cpus(state, "batch") & cpus(state, "db")) == 2
    assert cpus(state, "batch").isdisjoint(cpus(state, "web"))
    assert state.pools.keys() == {"reserve", "share", "reclaim"}
    state = advised(pool("reclaim", ("B", 2), ("S", 2)))
    assert len(cpus(state, "batch") & cpus(state, "web")) == 2
    assert cpus(state, "batch").isdisjoint(cpus(state, "db"))


def test_fresh_ids_in_another_order_change_nothing():
    state = advised()
    again = advised(
        pool("reclaim", ("a", 2, 0), ("z", 2)),
        pod("db.0", "dedicated", ("a", 2, 0), ("b", 2, 0)),
        state=state,
    )
    assert again is state


def test_lending_that_was_not_allowed_is_dropped_and_the_rest_applies():
    state = advised(state=machine(lend=False))
    assert len(cpus(state, "batch")) == 2
    assert cpus(state, "batch").isdisjoint(cpus(state, "db"))


@pytest.mark.parametrize("reclaim", [{}, pool("reclaim"), pool("reclaim", ("B", 0))])
def test_a_missing_or_empty_reclaim_pool_gets_the_rest(reclaim):
    state = advised(reclaim, without=["reclaim"])
    assert cpus(state, "batch") == state.node_state.unallocated - state.pools["share"]
    assert len(cpus(state, "batch")) == 6


def test_advice_can_make_a_pool_and_one_that_it_no_longer_names_vanishes():
    name = "isolation-web-1f3a"
    state = advised(pool(name, ("I", 1)), pod("web.0", name))
    assert (state.placement("web.0").pool, len(cpus(state, "web"))) == (name, 1)
    assert advised(pool(name, ("I", 1)), pod("web.0", ""), state=state) is state
    assert name not in advised(state=state).pools


def test_the_fallback_owner_runs_on_all_shared_pools():
    state = advised(pool("other", ("O", 2)), pod("web.0", "fallback"))
    assert cpus(state, "web") == state.pools["share"] | state.pools["other"]


@pytest.mark.parametrize("name", ["interrupt", "mine-NUMA1"])
def test_a_users_pool_may_have_a_name_that_means_more_to_katalyst(name):
    before = machine(workload("odd", request(pool=name)))
    state = advised(pool(name, ("M", 1)), pod("odd.0", name), state=before)
    assert (state.placement("odd.0").pool, len(cpus(state, "odd"))) == (name, 1)


def test_what_does_not_concern_us_is_passed_over():
    quota = ExtraEntry("kubepods/besteffort", ExtraValues({"cgroup_config": '{"cpu_quota":1}'}))
    gates = {"feature_gate_quota_ctrl_knob": FeatureGate(type="CPU")}
    state = advised()
    gone = pod("gone.0", "nowhere")
    assert advised(gone, state=state, extra_entries=[quota], supported_gates=gates) is state


BAD = {
    "the pool reserve must be one block": pool("reserve", ("R", 1), ("Q", 1)),
    "must be one block, under NUMA key -1": pool("reserve", ("R", 2, 0)),
    "block R of reclaim and reserve": pool("reclaim", ("R", 2)),
    "pool reserve has the owner 'share'": {"reserve": pool("share", ("R", 2))["share"]},
    "pool new has the owner 'share'": {"new": pool("share", ("Q", 1))["share"]},
    "block S has sizes 2 and 3": pool("reclaim", ("S", 3)),
    "block S is under NUMA keys -1 and 1": pool("reclaim", ("S", 2, 1)),
    "beyond an int64": pool("share", ("S", 2**63)),
    "'' cannot be the id of a block": pool("share", ("", 2)),
    "cannot be the name of a pool": pool("a\x1b[2J", ("Q", 1)),
    "block S of share is on NUMA node 7": pool("share", ("S", 2, 7)),
    "is on NUMA node -2": pool("share", ("S", 2, -2)),
    "block S of share needs 3 CPUs; NUMA node 0 has 2 left": pool("share", ("S", 3, 0)),
    "block S of share needs 7 CPUs; the machine has 6 left": pool("share", ("S", 7)),
    "the pool idle has no CPUs": pool("idle", ("Q", 0)),
    "the pool bare has no CPUs": pool("bare"),
    "the pool interrupt, and this machine has none": pool("interrupt"),
    "'dedicated' is no pool": pool("dedicated", ("Q", 1)),
    "only shared pools are NUMA-bound": pool("reserve-NUMA1", ("Q", 1, 1)),
    "share-NUMA1 has block N under NUMA key 0": pool("share-NUMA1", ("N", 2, 0)),
    "web.0 is in the pool nowhere": pod("web.0", "nowhere"),
    "web.0 is shared work, and cannot be in the pool reclaim": pod("web.0", "reclaim"),
    "batch.0 is reclaimed work, and cannot be in 'share'": pod("batch.0", "share"),
    "logs.0 is system work": pod("logs.0", "share"),
    "near.0 is bound to NUMA node 1, and has no owner": pod("near.0", ""),
    "near.0 is in share-NUMA0, and is not bound": pod("near.0", "share-NUMA0"),
}
STALE = {
    "gives the pool reserve 3 CPUs, and that has 2": pool("reserve", ("R", 3)),
    "dedicated CPUs for 'gone.0/main'": pod("gone.0", "dedicated", ("Q", 1, 1)),
    "dedicated CPUs for 'db.0/side'": {
        "db.0": CalculationEntries({**SOUND["db.0"].entries, "side": entry("dedicated")})
    },
    "gives db.0 2 CPUs, and that holds 4": pod("db.0", "dedicated", ("Y", 2, 0)),
    "db.0 is dedicated work, and has the owner 'share'": pod("db.0", "share"),
    "web.0 is shared work, and has the owner 'dedicated'": pod("web.0", "dedicated"),
}


@pytest.mark.parametrize("cause", [*BAD, *STALE])
def test_invalid_advice_is_refused_with_its_cause(cause):
    with pytest.raises(BadAdviceError, match=cause) as refusal:
        advised({**BAD, **STALE}[cause])
    assert isinstance(refusal.value, StaleAdviceError) == (cause in STALE)


@pytest.mark.parametrize("name", ["db.0", "near.0"])
def test_advice_from_before_dedicated_or_bound_work_came_is_stale(name):
    with pytest.raises(StaleAdviceError, match=f"does not know the .* instance {name}"):
        advised(without=[name])


def test_bound_work_must_be_as_it_was_when_we_asked():
    asked = machine(workload("left", request(numa="bind"))).node_state
    with pytest.raises(StaleAdviceError, match="since it was asked for"):
        decode_advice(response(SOUND), STATE.node_state, reported(STATE)[1], asked)


def test_reserve_is_on_both_sides_or_on_neither():
    with pytest.raises(BadAdviceError, match="lacks the pool reserve"):
        advised(without=["reserve"])
    small = running(topology=even(1, 2)).node_state
    assert decode_advice(response(), small, {}).blocks == ()
    with pytest.raises(BadAdviceError, match="no CPU is reserved"):
        decode_advice(response(pool("reserve", ("R", 0))), small, {})


def test_a_mandatory_feature_gate_voids_the_advice():
    with pytest.raises(BadAdviceError, match="feature gate 'new'"):
        advised(supported_gates={"new": FeatureGate("new", "CPU", True)})
