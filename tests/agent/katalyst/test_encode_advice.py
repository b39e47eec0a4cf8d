"""Our advisor's answers: to a plugin that reports as Katalyst's does, and to our own."""

import json
from itertools import count

import pytest
from hypothesis import given, settings, strategies as st

from corelot.advise.advisor import Advisor
from corelot.advise.usage import Sample, Usage
from corelot.agent.katalyst import checkpoint, messages as m
from corelot.agent.katalyst.advisor_state import read_report
from corelot.agent.katalyst.codec import decode, encode
from corelot.agent.katalyst.decode_advice import decode_advice
from corelot.agent.katalyst.encode_advice import encode_advice
from corelot.agent.state import reclaim, transitions
from corelot.model.errors import InputError
from corelot.model.workload import Qos, Request
from tests.support.agents import running
from tests.support.clusters import workload
from tests.support.katalyst import block_ids, reported, sizes
from tests.support.machines import even, requests, topologies

INIT, MAIN, SIDECAR, _ = m.ContainerType


def container(qos, owner, cpus=0, kind=MAIN, on=None, **annotations):
    metadata = m.ContainerMetadata(
        container_type=kind,
        qos_level=qos and f"{qos}_cores",
        request_cpus=cpus,
        annotations=annotations,
    )
    return m.ContainerAllocation(metadata, m.AllocationInfo(owner=owner, assignments=on or {}))


def pools(**assignments):
    return {name: {"": container("", name, on=on)} for name, on in assignments.items()}


def answer(entries, *, samples=({},), overlap=False, topology=None, batch=True):
    if not isinstance(entries, m.AdviceRequest):
        groups = {**pools(reserve={0: "0,8"}), **entries}
        groups |= {"job": {"app": container("reclaimed", "reclaim")}} if batch else {}
        entries = m.AdviceRequest({key: m.ContainerAllocations(g) for key, g in groups.items()})
    surveyed = read_report(entries, topology or even(), overlap=overlap)
    advisor, ids = Advisor(), map(str, count())
    for second, usages in enumerate(samples):
        verdict = advisor.advise(surveyed.sizing_input, Sample(time=second, instances=usages))
    return decode(m.AdviceResponse, encode(encode_advice(surveyed, verdict, lambda: next(ids))))


def owners(advice, uid):
    return {name: each.owner for name, each in advice.entries[uid].entries.items()}


def test_sidecars_count_and_follow_their_main_container_and_init_containers_do_not_count():
    pod = {
        "a-proxy": container("shared", "", 1, SIDECAR),
        "app": container("shared", "front", 2, cpuset_pool="front"),
        "setup": container("shared", "", 8, INIT),
    }
    advice = answer({"uid": pod})
    assert sizes(advice, "front") == {-1: 3}
    assert owners(advice, "uid") == dict.fromkeys(pod, "front")
    assert sizes(advice, "uid", "app") == {}
    assert sizes(advice, "reserve") == {-1: 2}


@pytest.mark.parametrize("lend", [False, True])
def test_the_containers_of_a_dedicated_pod_repeat_its_blocks(lend):
    on, notes = {0: "1,9", 1: "4-5,12-13"}, {"corelot/lend": "true"} if lend else {}
    pod = {
        "app": container("dedicated", "dedicated", 6, on=on, **notes),
        "proxy": container("dedicated", "dedicated", 1, SIDECAR, on=on),
    }
    advice = answer({"uid": pod})
    assert sizes(advice, "uid", "app") == {0: 2, 1: 4}
    assert (ids := block_ids(advice, "uid", "app")) == block_ids(advice, "uid", "proxy")
    assert ids & block_ids(advice, "reclaim") == (ids if lend else set())
    [block] = advice.entries["uid"].entries["app"].by_node[0].blocks
    targets = [m.OverlapTarget("", "uid", "proxy", 0), m.OverlapTarget("reclaim", "", "", 1)]
    assert block.overlap_targets == targets[: 1 + lend]


@pytest.mark.parametrize("overlap", [False, True])
def test_reclaim_gets_the_rest_and_overlaps_if_it_may(overlap):
    advice = answer({"uid": {"app": container("shared", "share", 4)}}, overlap=overlap)
    assert sizes(advice, "reclaim") == {-1: 14 if overlap else 10}
    assert (block_ids(advice, "share") <= block_ids(advice, "reclaim")) == overlap
    assert advice.reclaim_overlaps_shared == overlap


@pytest.mark.parametrize("hint", [{}, {"numa_hint": "1"}])
def test_bound_work_gets_a_pool_on_its_node(hint):
    owner = "" if hint else "share-NUMA1"
    advice = answer({"uid": {"app": container("shared", owner, 3, numa_binding="true", **hint)}})
    assert owners(advice, "uid") == {"app": "share-NUMA1"}
    assert sizes(advice, "share-NUMA1") == {1: 3}
    assert "share" not in advice.entries


def test_without_reclaimed_pods_the_spare_cpus_belong_to_share():
    pods = {f"uid{n}": {"app": container("shared", "share")} for n in range(20)}
    advice = answer(pods, batch=False)
    assert (sizes(advice, "share"), sizes(advice, "reclaim")) == ({-1: 13}, {-1: 1})
    assert block_ids(advice, "share").isdisjoint(block_ids(advice, "reclaim"))


def test_beside_dedicated_pods_too():
    pods = {f"uid{n}": {"app": container("shared", "share")} for n in range(20)}
    for node, held in enumerate(("1,9", "4,12")):
        pods[f"db{node}"] = {"app": container("dedicated", "dedicated", on={node: held})}
    advice = answer(pods, batch=False)
    assert [sum(sizes(advice, pool).values()) for pool in ("share", "reclaim")] == [9, 1]


def test_a_reclaimed_pod_that_is_not_reported_still_keeps_the_spare_cpus_for_reclaim():
    state = running(
        workload("web", Request(millicores=1000)), workload("job", Request(qos=Qos.RECLAIMED))
    )
    pods = checkpoint.made_up_identities(state)
    told, untold = (
        answer(checkpoint.advice_request(state, each), topology=state.topology)
        for each in (pods, {"web.0": pods["web.0"]})
    )
    assert sizes(untold, "reclaim") == sizes(told, "reclaim") != {-1: 1}


@pytest.mark.parametrize("batch", [False, True])
def test_unbound_pods_get_no_block_of_a_bound_pool(batch):
    bound = container("shared", "share-NUMA1", 3, numa_binding="true")
    advice = answer(
        {"a": {"app": bound}, "b": {"app": container("shared", "share", 2)}}, batch=batch
    )
    assert (sizes(advice, "share").keys(), sizes(advice, "share-NUMA1").keys()) == ({-1}, {1})
    assert sizes(advice, "share-NUMA1")[1] == (3 if batch else 7)


def test_a_container_that_was_never_described_is_judged_by_its_owner():
    advice = answer(
        {
            "a": {"app": container("", "dedicated", on={1: "4"})},
            "b": {"app": container("", "reclaim")},
            "c": {"app": container("", "front")},
        }
    )
    assert [owners(advice, uid)["app"] for uid in "abc"] == ["dedicated", "reclaim", "front"]
    assert (sizes(advice, "a", "app"), sizes(advice, "front")) == ({1: 1}, {-1: 1})


def test_the_interrupt_pool_is_named_and_its_cpus_are_not_given_away():
    advice = answer(pools(interrupt={1: "7,15"}))
    assert (sizes(advice, "interrupt"), sizes(advice, "reclaim")) == ({}, {-1: 12})
    assert sizes(advice, "reserve") == {-1: 2}


def test_a_noisy_pod_is_isolated():
    entries = {uid: {"app": container("shared", "share", 1)} for uid in ("calm", "noisy")}
    advice = answer(entries, samples=[{"calm": Usage(0.5, 0.5), "noisy": Usage(4, 2)}] * 4)
    assert owners(advice, "noisy") == {"app": "isolation-noisy"}
    assert block_ids(advice, "isolation-noisy").isdisjoint(block_ids(advice, "share"))


def test_headroom_is_divided_as_the_reclaim_pool_is():
    entries = {"uid": {"app": container("shared", "share", 6)}}
    [extra] = answer(
        {**entries, **pools(reclaim={0: "1-2", 1: "4-7,12-13"})}, overlap=True
    ).extra_entries
    assert json.loads(extra.result.values["cpu_numa_headroom"]) == {"0": 2.0, "1": 6.0}


@pytest.mark.parametrize(
    ("pod", "cause"),
    [
        (container("dedicated", "dedicated", on={0: "16"}), "has the CPUs 16"),
        (container("dedicated", "dedicated", on={0: "3-1"}), "the entry 'uid': the range 3-1"),
        (container("golden", "share"), "unknown QoS level 'golden_cores'"),
        (container("shared", "share", numa_hint="5"), "unknown NUMA node 5"),
    ],
)
def test_a_report_that_makes_no_sense_is_refused(pod, cause):
    with pytest.raises(InputError, match=cause):
        answer({"uid": {"app": pod}})


@settings(max_examples=settings().max_examples // 2)
@given(topologies(), st.lists(requests, max_size=8), st.booleans())
def test_our_plugin_takes_whatever_our_advisor_says(topology, wanted, overlap):
    state = running(topology=topology)
    for number, request in enumerate(wanted):
        state, _ = transitions.apply(state, [workload(f"w{number}", request)])
        state = transitions.admit_queued(state, [f"w{number}.0"])
    advice = answer(checkpoint.advice_request(*reported(state)), topology=topology, overlap=overlap)
    after = reclaim.advised(state, decode_advice(advice, state.node_state, reported(state)[1]))
    for name in state.node_state.allocations:
        assert after.placement(name).degraded == state.placement(name).degraded
