"""From pods to allocations, and from allocations to what each container gets."""

from contextlib import closing
from itertools import combinations

import pytest
from hypothesis import given, settings, strategies as st

from corelot.advise.usage import Sample, Usage
from corelot.agent.state.advice_step import AdviceStep
from corelot.agent.state.after_restart import recover
from corelot.agent.store.state_store import Store
from corelot.allocate.power.admission import profile_parts
from corelot.formats.kubernetes.scheduler_contract import (
    NUMA_ASSIGNMENT,
    OPT_OUT,
    PRIVILEGED,
    write_assignment,
)
from corelot.host.linux.cgroup.files import NO_QUOTA
from corelot.kube.agent.container_resources import ContainerResources, Namespaces
from corelot.kube.agent.transitions import is_held_back
from corelot.model.cpuset import CpuSet
from tests.support.kube_node import NOTHING_RESERVED, Machine
from tests.support.machines import cpus, even
from tests.support.pods import container, pod, sidecar


def test_an_init_container_runs_on_the_cpus_of_its_app():
    machine = Machine().bind(pod("p", container("app", 2), init=[container("setup", 1)]), {0: 2000})
    setup = machine.start("p", "setup")
    machine.stop(setup)
    assert len(setup.resources.cpus) == 1
    assert setup.resources.cpus <= machine.start("p").resources.cpus == machine.held("p")
    assert len(machine.held("p")) == 2


def test_the_app_stays_exclusive_when_a_larger_init_container_is_removed():
    machine = Machine().bind(pod("p", container("app", 2), init=[container("setup", 4)]), {0: 4000})
    other = machine.bind(pod("other", scheduler="other")).start("other")
    setup = machine.start("p", "setup")
    app = machine.start("p")
    before = app.resources.cpus
    machine.stop(setup)
    assert (len(setup.resources.cpus), len(before), app.resources.cpus) == (4, 2, before)
    assert other.resources.cpus.isdisjoint(before)


def test_two_bound_pods_with_init_containers_both_run():
    machine = Machine(even(cores=16))
    for node, name in enumerate("ab"):
        value = pod(name, container("app", 26), init=[container("setup", 1)], numa="bind")
        machine.bind(value, {node: 26_000}).stop(machine.start(name, "setup"))
        resources = machine.start(name).resources
        assert (len(resources.cpus), resources.mems) == (26, cpus(str(node)))


def test_whole_cpus_are_a_containers_own_and_the_others_share():
    value = pod(
        "p",
        container("app", 4),
        container("log", "100m"),
        init=[sidecar("proxy", 1)],
        scheduler="other",
    )
    value["spec"]["overhead"] = {"cpu": "250m"}
    machine = Machine().bind(value)
    got = {
        name: machine.start("p", name, quota=10_000).resources
        for name in ("proxy", "app", "log", "debug")
    }
    assert [len(got[name].cpus) for name in ("proxy", "app")] == [1, 4]
    assert got["proxy"].cpus | got["app"].cpus == machine.held("p")
    assert got["log"].cpus == got["debug"].cpus == cpus("0-15") - machine.held("p")
    assert (got["app"].quota, got["log"].quota) == (NO_QUOTA, 10_000)
    assert machine.state.node_state.demand.millicores == 350


def test_in_a_pod_that_asks_to_be_dedicated_fractions_share_the_rest_of_its_own():
    parts = container("app", 2), container("log", "500m")
    init = sidecar("proxy", 1), container("setup", 3), sidecar("stats", "500m")
    machine = Machine().bind(pod("p", *parts, init=init, qos="dedicated"), {0: 4000})
    got = {
        n: machine.start("p", n).resources.cpus
        for n in ("proxy", "setup", "stats", "app", "log", "debug")
    }
    assert [len(got[name]) for name in ("proxy", "app", "log")] == [1, 2, 1]
    assert got["proxy"] | got["app"] | got["log"] == machine.held("p")
    assert got["log"] == got["stats"] == got["debug"]
    assert got["setup"] == machine.held("p") - got["proxy"]


def test_each_container_gets_the_power_profile_that_it_requests():
    parts = container("plain", 3), container("fast", 2), container("log", "100m")
    parts[1]["resources"]["limits"] = {
        **parts[1]["resources"]["limits"],
        "power.intel.com/performance": "2",
    }
    machine = Machine(resources=(("power.intel.com/performance", 8),)).bind(pod("p", *parts))
    state = machine.state.node_state
    profiled = profile_parts(state, state.allocations["default/p"])
    assert profiled == [("performance", machine.start("p", "fast").resources.cpus)]


@pytest.mark.parametrize(
    ("keys", "enough"), [({"numa": "exclusive"}, 8), ({"whole_cores": "true"}, 2)]
)
def test_a_pod_must_request_all_of_its_whole_cores_or_nodes(keys, enough):
    machine = Machine().bind(pod("small", container("app", 1), **keys))
    assert machine.message("small").endswith(f"so request {enough}")
    assert len(machine.bind(pod("p", container("app", enough), **keys)).held("p")) == enough


def test_a_pod_that_shrinks_to_a_refused_size_keeps_no_more_than_it_requests():
    machine = Machine().bind(pod("p", container("app", 8), numa="exclusive"))
    machine.start("p")
    machine.bind(pod("p", container("app", 1), numa="exclusive"))
    assert (len(machine.held("p")), machine.message("p")[-9:]) == (0, "request 8")


def test_cpus_follow_the_devices_until_a_container_runs():
    machine = Machine().bind(pod("p", container("app", 2)), {0: 2000})
    machine.devices = {"p": cpus("1")}
    app = machine.settle().start("p")
    machine.devices = {"p": cpus("0")}
    assert machine.settle().held("p") == app.resources.cpus <= cpus("4-7,12-15")


def test_single_never_spans_numa_nodes():
    machine = Machine().bind(pod("p", container("app", 10), numa="single"), {0: 8000, 1: 2000})
    assert "10 free CPUs and 32Mi of memory on one NUMA node" in machine.message("p")


def test_a_plain_guaranteed_pod_runs_in_share_until_there_is_room():
    machine = Machine().bind(pod("a", container("app", 10))).bind(pod("b", container("app", 10)))
    app = machine.start("b")
    assert not is_held_back(machine.state.instances["default/b"], machine.pods["b"])
    assert (app.resources.cpus, machine.message("b")[:8]) == (
        cpus("0-15") - machine.held("a"),
        "needs 10",
    )
    del machine.pods["a"]
    assert len(machine.settle().held("b")) == len(app.resources.cpus) == 10


def test_system_and_opting_out_take_the_administrators_label():
    machine = Machine().bind(pod("db", container("app", 4))).bind(pod("p", qos="system"))
    free = machine.bind(pod("free", annotations={OPT_OUT: "true"})).start("free", opts_out=True)
    assert PRIVILEGED in machine.message("p")
    assert free.resources.cpus == cpus("0-15") - machine.held("db")
    machine.namespaces.labels["default"] = {PRIVILEGED: "true"}
    assert not machine.settle().message("p")
    assert not machine.start("free", "other", opts_out=True).resources.cpus


def test_only_the_selected_namespaces_are_pinned():
    machine = Machine()
    machine.namespaces = Namespaces({}, {"pin": "yes"})
    assert not machine.bind(pod("p", container("app", 2)), {0: 2000}).held("p")
    machine.namespaces.labels["default"] = {"pin": "yes"}
    assert len(machine.settle().held("p")) == 2


@settings(max_examples=30)
@given(st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=2, max_size=4))
def test_resizing_moves_no_cpu_that_a_container_keeps(sizes):
    def sized(counts):
        return pod("p", *map(container, "abc", counts))

    machine = Machine().bind(sized(sizes[0]), {0: 1000})
    running = [machine.start("p", name, quota=100_000) for name in "abc"]
    for counts in sizes[1:]:
        before = [each.resources.cpus for each in running]
        machine.bind(sized(counts), {0: 1000})
        after = [each.resources.cpus for each in running]
        assert tuple(map(len, after)) == counts
        assert all(old <= new or new <= old for old, new in zip(before, after, strict=True))
        assert all(one.isdisjoint(other) for one, other in combinations(after, 2))
        assert CpuSet.union(after) == machine.held("p")
        assert {each.resources.quota for each in running} == {NO_QUOTA}


def test_a_resize_that_does_not_fit_waits_for_room():
    machine = Machine()
    for name in "ab":
        machine.bind(pod(name, container("app", 4), numa="bind"), {0: 4000})
    app = machine.start("a")
    machine.bind(pod("a", container("app", 6), numa="bind"), {0: 4000})
    assert (len(app.resources.cpus), machine.message("a")[:17]) == (4, "cannot be changed")
    machine.bind(pod("b", container("app", 2), numa="bind"), {0: 4000})
    assert (len(app.resources.cpus), machine.message("a")) == (6, "")


def test_resized_to_a_fraction_it_is_shared_and_has_its_quota_again():
    machine = Machine().bind(pod("p", container("app", 2)), {0: 2000})
    app = machine.start("p", quota=200_000)
    machine.bind(pod("p", container("app", "1500m")), {0: 2000})
    assert (app.resources.cpus, app.resources.quota) == (cpus("0-15"), 150_000)


def test_a_pod_that_was_deleted_by_force_keeps_its_cpus_from_its_successor():
    machine = Machine().bind(pod("db", container("app", 6)), {0: 6000}, uid="first")
    old = machine.start("first")
    del machine.pods["first"]
    machine.bind(pod("db", container("app", 6)), {0: 6000}, uid="second")
    assert len(old.resources.cpus) == 6
    assert machine.held("db~second").isdisjoint(old.resources.cpus)
    machine.stop(old)
    assert [
        len(allocation.cpus) for allocation in machine.state.node_state.allocations.values()
    ] == [6]


def test_a_pod_holds_its_cpus_between_restarts_and_not_after_it_has_ended():
    value = pod("job", container("app", 2))
    machine = Machine().bind(value, {0: 2000})
    machine.stop(first := machine.start("job"))
    machine.stop(second := machine.start("job"))
    assert first.resources.cpus == second.resources.cpus == machine.held("job")
    assert not machine.bind({**value, "status": {"phase": "Succeeded"}}).state.instances


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        ({"corelot/cpu": "12"}, "ask for 12 CPUs, which is more than its containers request"),
        ({"corelot/cpu": "2.5"}, "ask for 2.5 CPUs"),
        ({"corelot/memory": "1Gi"}, "ask for 1Gi"),
        ({"corelot/power": "performance"}, "power.intel.com/performance"),
        ({"corelot/numa": "bnid"}, "corelot/numa"),
    ],
)
def test_annotations_that_ask_for_too_much_get_nothing(annotations, cause):
    machine = Machine().bind(pod("p", container("app", 2), annotations=annotations), {0: 2000})
    assert cause in machine.message("p")
    assert not machine.state.node_state.allocations
    assert machine.start("p", quota=200_000).resources == ContainerResources(
        cpus("0-15"), cpus(""), 1024, 200_000
    )


EDITS = st.fixed_dictionaries(
    {},
    optional={
        "qos": st.sampled_from(["dedicated", "shared", "reclaimed", "system"]),
        "numa": st.sampled_from(["bind", "exclusive"]),
        "pool": st.sampled_from(["web", "reclaim", "isolation-x"]),
        "cpu": st.sampled_from(["0", "1", "1500m", "99"]),
        **dict.fromkeys(("whole_cores", "lend", "gang", "invtsc"), st.just("true")),
        "power": st.sampled_from(["performance", "absent"]),
    },
)
PROMISES = st.dictionaries(st.integers(0, 2), st.sampled_from([0, 500, 3000, 99_000]), max_size=2)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9), EDITS, PROMISES), max_size=6))
def test_no_edit_of_any_pod_puts_another_on_dedicated_cpus(edits):
    machine, advice_step = Machine(), AdviceStep()
    for time, (name, cpu, annotations, numa_assignment) in enumerate(edits):
        machine.bind(pod(name, container("app", cpu), **annotations), numa_assignment)
        if name not in machine.running:
            machine.start(name)
        machine.state, _ = advice_step.step(machine.state, Sample(time=time))
        state = machine.settle().state
        assert machine.settle().state is state
        for uid, [each] in machine.running.items():
            assert each.resources.cpus
            others = (g for n, g in state.node_state.allocations.items() if n != f"default/{uid}")
            taken = CpuSet.union(
                allocation.cpus for allocation in others if not allocation.request.lend
            )
            assert each.resources.cpus.isdisjoint(taken) or not state.node_state.unallocated


def test_a_promise_for_more_than_the_request_gets_the_request():
    assert len(Machine().bind(pod("p", container("app", 2)), {0: 8000}).held("p")) == 2


@pytest.mark.parametrize(
    "text", ["{", write_assignment("n", {9: {"cpu": 2000}}), write_assignment("other", {})]
)
def test_an_assignment_that_cannot_be_kept_is_made_anew(text):
    value = pod("p", container("app", 2), annotations={NUMA_ASSIGNMENT: text}, numa="bind")
    assert len(Machine().bind(value).held("p")) == 2


@pytest.mark.parametrize(
    ("scheduler", "pool"), [("corelot", "isolation-default/noisy"), ("other", "share")]
)
def test_only_pods_that_ask_for_corelot_are_isolated(scheduler, pool):
    machine, advice_step = Machine().bind(pod("noisy", scheduler=scheduler)), AdviceStep()
    state = machine.bind(pod("quiet", container("app", 1, limit=False))).state
    usage = {"default/noisy": Usage(15, 5), "default/quiet": Usage(0.5, 0.5)}
    for second in range(5):
        state, _ = advice_step.step(state, Sample(time=second, instances=usage))
    assert state.placement("default/noisy").pool == pool


def test_a_pause_that_the_last_release_left_in_the_runtime_ends():
    machine = Machine().bind(pod("batch", container("app", "500m"), qos="reclaimed"))
    app = machine.start("batch", quota=1000)
    assert (app.resources.shares, app.resources.quota) == (2, 50_000)


def test_a_new_agent_has_the_same_allocations_and_nothing_to_change(tmp_path):
    machine = Machine().bind(pod("db", container("app", 3)), {1: 3000}).bind(pod("web"))
    machine.start("db")
    with closing(Store(tmp_path / "state.db")) as store:
        store.save(machine.state)
        stored = store.load()
    before = machine.state.node_state.allocations
    machine.state = state = recover(stored, NOTHING_RESERVED, even(), node="n", boot="boot")
    assert machine.settle().state is state
    assert state.node_state.allocations == before


def test_the_quota_of_a_pod_is_worked_out_as_the_kubelet_does():
    def limit(*containers, init=(), **spec):
        value = pod("p", *containers, init=init)
        value["spec"] |= spec
        return Machine().bind(value).pods["p"].template.requests.cpu_limit

    one, two = container("one", 1), container("two", 2)
    assert limit(one, two, overhead={"cpu": "250m"}) == 3250
    assert limit(one, init=[sidecar("s", 1), container("setup", 4)]) == 5000
    assert limit(one, container("open", 1, limit=False)) == 0
    assert limit(container("open"), resources={"limits": {"cpu": "6"}}) == 6000


def test_plan_takes_a_pod_that_opts_out(plan):
    nodes = {"nodes": [{"name": "n", "machine": "sockets=1 cores=2"}]}
    assert "p" in plan(nodes, pod("p", annotations={OPT_OUT: "true"}))["placed"]


def test_a_pod_with_unreadable_metadata_still_counts_with_its_requests():
    value = pod("p", container("app", 4), scheduler="other", pool="a\0b")
    assert Machine().bind(value).state.node_state.demand.millicores == 4000


def with_source(url, *addresses):
    value = pod("p", container("app", "500m"), latency=f'{{target: 2ms, probe: "{url}"}}')
    machine = Machine().bind({**value, "status": {"podIPs": [{"ip": each} for each in addresses]}})
    return machine.state.instances["default/p"]


@pytest.mark.parametrize(
    ("written", "addresses", "asked"),
    [
        ("http://localhost:8080/a?b", ["10.1.2.3"], "http://10.1.2.3:8080/a?b"),
        ("redis://127.0.0.1", ["fd00::5"], "redis://[fd00::5]"),
        ("tcp://10.1.2.3:5432", ["fd00::5", "10.1.2.3"], "tcp://10.1.2.3:5432"),
        ("http://localhost", [], None),
    ],
)
def test_a_pods_latency_is_asked_for_at_its_own_address(written, addresses, asked):
    instance = with_source(written, *addresses)
    latency = instance.workload.latency
    assert (instance.message, latency and latency.probe) == ("", asked)


@pytest.mark.parametrize("url", ["http://192.0.2.1/", "http://db.example", "tcp://127.0.0.2:22"])
def test_any_other_source_is_refused(url):
    instance = with_source(url, "10.1.2.3")
    assert ("only be the pod itself" in instance.message, instance.workload.latency) == (True, None)


def test_an_address_that_a_pod_has_lost_is_asked_no_more():
    value = pod("p", container("app", "500m"), latency='{target: 2ms, probe: "tcp://10.1.2.3:80"}')
    machine = Machine().bind({**value, "status": {"podIPs": [{"ip": "10.1.2.3"}]}})
    assert machine.state.instances["default/p"].workload.latency
    machine.bind({**value, "status": {"podIPs": [{"ip": "10.1.2.4"}]}})
    assert machine.state.instances["default/p"].workload.latency is None
