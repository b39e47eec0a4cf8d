"""The whole scheduler against a stand-in API server. The lab tests use the real one."""

import asyncio

import pytest

from corelot.daemon.metrics import exposition
from corelot.kube.client.api import ApiError, now
from corelot.kube.scheduler.scheduler import Scheduler, SchedulerOptions
from tests.lab.kube_cluster import (
    batch,
    bound_to_numa,
    budget,
    gang,
    node,
    node_of,
    numa_assignment_of,
    pod,
    refusal_of,
    topology,
)
from tests.support.api_server import ApiServer
from tests.support.clock import SkippingLoop


class Cluster(ApiServer):
    """Time passes only in `wait`."""

    def __init__(self, runner):
        super().__init__()
        self._runner, self.leads, self._task = runner, True, None

    def wait(self, **options):
        if not self._task:
            self.scheduler = Scheduler(self, SchedulerOptions(**options), "me", lambda: self.leads)
            self._task = self._runner.get_loop().create_task(self.scheduler.run())
        self._runner.run(asyncio.sleep(10))
        assert not self._task.done(), self._task.result()

    def outcomes(self, *names):
        self.wait()
        return [node_of(self.pod(name)) or refusal_of(self.pod(name)) for name in names]


@pytest.fixture
def cluster():
    with asyncio.Runner(loop_factory=SkippingLoop) as runner:
        yield Cluster(runner)


def test_a_pod_is_told_why_it_waits_and_is_bound_when_room_appears(cluster):
    cluster.put(node("a", 4), pod("theirs", 3, scheduler="other", nodeName="a"), pod("web", 2))
    assert cluster.outcomes("web")[0].startswith("cpu: needs 2 CPUs in a shared pool; 1 left")
    cluster.delete_pod("theirs")
    assert cluster.outcomes("web") == ["a"]
    assert cluster.events == [("web", "FailedScheduling"), ("web", "Scheduled")]


def test_pods_of_other_schedulers_and_gated_ones_are_left_alone(cluster):
    gated = pod("gated", schedulingGates=[{"name": "wait"}])
    cluster.put(node("a"), pod("foreign", scheduler="other"), gated)
    assert cluster.outcomes("foreign", "gated") == [None, None]
    cluster.put(pod("gated"))
    assert cluster.outcomes("foreign", "gated") == [None, "a"]


def test_no_node_is_given_more_than_it_has(cluster):
    names = [f"p{number}" for number in range(10)]
    cluster.put(node("a", 4), node("b", 4), *map(pod, names))
    found = cluster.outcomes(*names)
    assert (found.count("a"), found.count("b"), cluster.scheduler.waiting) == (4, 4, 2)


def test_a_pod_to_pin_waits_for_an_agent_and_gets_a_numa_node_with_room(cluster):
    cluster.put(node("a", 8), bound_to_numa("one", 3), bound_to_numa("two", 3))
    assert cluster.outcomes("one")[0].startswith("agent: ")
    cluster.put(topology("a", 4, 4))
    assert cluster.outcomes("one", "two") == ["a", "a"]
    assert sorted(
        numa for name in ("one", "two") for numa in numa_assignment_of(cluster.pod(name))
    ) == [
        "0",
        "1",
    ]


def test_the_node_selector_keeps_pods_off_other_nodes(cluster):
    cluster.put(node("large", 64), node("ours", 2, {"pool": "x"}), pod("web"))
    cluster.wait(node_selector={"pool": "x"})
    assert cluster.outcomes("web") == ["ours"]


@pytest.mark.parametrize("error", [ApiError("denied", 403), ApiError("no answer")])
def test_a_bind_that_fails_is_tried_again(cluster, error):
    cluster.bind_errors = [error, error]
    cluster.put(node("a"), pod("web"))
    assert (cluster.outcomes("web"), cluster.binds) == (["a"], 3)


def test_nothing_is_bound_without_the_lease(cluster):
    cluster.leads = False
    cluster.put(node("a"), pod("web"))
    assert (cluster.outcomes("web"), cluster.binds) == ([None], 0)
    cluster.leads = True
    assert cluster.outcomes("web") == ["a"]


def test_a_pod_whose_requests_cannot_be_read_fills_its_node(cluster):
    odd = pod("odd", "many", scheduler="other", nodeName="large")
    cluster.put(node("large", 64), node("small", 2), odd, pod("one", 2), pod("two", 2))
    first, second = sorted(cluster.outcomes("one", "two"), reverse=True)
    assert (first, second[:5]) == ("small", "cpu: ")


@pytest.mark.parametrize("key", ["corelot/priority", "corelot/limits", "corelot/nmua"])
def test_an_annotation_that_it_cannot_follow_keeps_the_pod_waiting(cluster, key):
    cluster.put(node("a"), pod("web", annotations={key: "9"}))
    [why] = cluster.outcomes("web")
    assert why.startswith("unsupported: ")
    assert key in why


def test_metrics_count_binds_and_waiting_pods(cluster):
    cluster.put(node("a", 2), pod("fits", 1), pod("vast", 9))
    cluster.wait()
    values = {each.name: each.value for each in cluster.scheduler.metrics()}
    assert values["scheduler_binds_total"] == {"bound": 1, "failed": 0}
    assert (values["scheduler_waiting"], values["scheduler_pending_pods"]) == (1, {"cpu": 1})
    assert b"corelot_scheduler_latency_seconds_count 1.0" in exposition(cluster.scheduler.metrics())


def test_a_bound_pod_keeps_what_its_valid_annotations_gave_it(cluster):
    whole = pod("whole", 8, guaranteed=True, annotations={"corelot/numa": "exclusive"})
    cluster.put(node("a", 8), topology("a", 8), whole)
    assert cluster.outcomes("whole") == ["a"]
    cluster.pod("whole")["metadata"]["annotations"]["corelot/limits"] = "{cpu: 1}"
    cluster.put(cluster.pod("whole"), pod("web", 2))
    assert cluster.outcomes("web")[0].startswith("cpu: ")


def test_room_that_preemption_has_freed_is_kept_for_the_nominated_pod(cluster):
    daemon = pod("daemon", 1, scheduler="other") | {"status": {"nominatedNodeName": "a"}}
    cluster.put(node("a", 4), pod("old", 3, nodeName="a"), daemon, pod("web"))
    assert cluster.outcomes("web")[0].startswith("cpu: ")
    cluster.delete_pod("daemon")
    assert cluster.outcomes("web") == ["a"]


def test_a_node_whose_agent_is_silent_takes_no_pod_to_pin(cluster):
    cluster.put(node("a"), topology("a", 8, heartbeat=now()), bound_to_numa("one", 1))
    cluster.put(node("b"), topology("b", 8, heartbeat="2020-01-01T00:00:00Z"))
    assert cluster.outcomes("one") == ["a"]
    for _ in range(3):
        cluster.wait()
    cluster.put(bound_to_numa("two", 1))
    assert "2 without an agent" in cluster.outcomes("two")[0]
    cluster.put(topology("b", 8, heartbeat="2020-01-01T00:00:10Z"))  # Its clock is wrong.
    assert cluster.outcomes("two") == ["b"]


def test_whole_cores_are_counted_as_the_agent_has_split_them(cluster):
    published = topology("a", 4, threads_per_core=2)
    published["zones"][0]["attributes"] = [{"name": "corelot/cores", "value": "0,2 1,3"}]
    promise = '{"node": "a", "numa": {"0": {"cpu": 2000}}, "cpus": "0-1"}'
    split = pod(
        "split",
        2,
        guaranteed=True,
        annotations={"scheduler.corelot/promise": promise},
        nodeName="a",
    )
    whole = pod("whole", 2, guaranteed=True, annotations={"corelot/whole-cores": "true"})
    cluster.put(node("a", 4), published, split, whole)
    assert "in whole cores; 0 can be had" in cluster.outcomes("whole")[0]
    split["metadata"]["annotations"]["scheduler.corelot/promise"] = promise.replace("0-1", "0,2")
    cluster.put(split)
    assert cluster.outcomes("whole") == ["a"]


def test_a_plain_guaranteed_pod_may_use_nodes_without_an_agent(cluster):
    cluster.put(node("a", 2), topology("a", 2), node("plain", 2))
    cluster.put(*(pod(name, 2, guaranteed=True) for name in "xy"))
    assert sorted(cluster.outcomes("x", "y")) == ["a", "plain"]


def test_a_gang_is_bound_whole_or_not_at_all(cluster):
    members = gang(4, 6, 5)
    names = [each["metadata"]["name"] for each in members]
    cluster.put(node("a"), node("b"), node("c"), *members[:3])
    assert set(cluster.outcomes(*names[:3])) == {"gang: only 3 pods of its gang of 4 are there"}
    cluster.put(*members[3:])
    cluster.wait()
    assert "only 3 of its gang of 4 fit" in cluster.outcomes("mpi3")[0]
    cluster.barred = {"mpi2"}
    cluster.put(node("d"))
    cluster.wait()
    assert cluster.binds == 0
    cluster.barred = set()
    cluster.wait()
    cluster.wait()
    assert sorted(cluster.outcomes(*names[:4])) == list("abcd")
    cluster.put(node("e"))
    assert cluster.outcomes("mpi4") == ["e"]


@pytest.mark.parametrize(("job", "outcome"), [("same", "a"), ("next", "gang: only 1 pods")])
def test_the_pods_of_a_job_that_have_succeeded_count_for_its_gang(cluster, job, outcome):
    *done, last = members = gang(3, 1, 4)
    for each in members:
        owner = {"kind": "Job", "name": job if each is last else "same", "controller": True}
        each["metadata"]["ownerReferences"] = [owner]
    cluster.put(node("a"), last, *({**each, "status": {"phase": "Succeeded"}} for each in done))
    assert cluster.outcomes("mpi3")[0].startswith(outcome)


def test_a_pod_that_never_preempts_has_nothing_evicted(cluster):
    db = pod("db", preemptionPolicy="Never")
    cluster.put(node("a", memory="10Gi"), topology("a", 8), batch("x", "10Gi", nodeName="a"), db)
    assert cluster.outcomes("db")[0].startswith("memory:")
    assert "deletionTimestamp" not in cluster.pod("x")["metadata"]


def test_a_gang_takes_its_size_from_its_pod_group(cluster):
    cluster.put(node("a"), *gang("", 1, 2))
    assert "there is no PodGroup mpi" in cluster.outcomes("mpi0")[0]
    cluster.put({"kind": "PodGroup", "metadata": {"name": "mpi"}, "spec": {"minMember": 2}})
    assert cluster.outcomes("mpi0", "mpi1") == ["a", "a"]


def test_reclaimed_pods_are_evicted_for_others_within_their_budget(cluster):
    def ending():
        return [n for n in "xyz" if "deletionTimestamp" in cluster.pod(n)["metadata"]]

    db = pod("db", 2, guaranteed=True)
    db["spec"]["containers"][0]["resources"]["limits"]["memory"] = "15Gi"
    cluster.put(node("a", memory="32Gi"), topology("a", 8), budget(1), db)
    cluster.put(*(batch(name, "10Gi", nodeName="a") for name in "xyz"))
    assert (cluster.outcomes("db")[0][:7], ending()) == ("memory:", [])
    cluster.put(budget(3), batch("next", "10Gi"))
    cluster.wait()
    first, second = ending()
    cluster.delete_pod(first)
    assert cluster.outcomes("next")[0].startswith("memory:")
    cluster.delete_pod(second)
    assert cluster.outcomes("db") == ["a"]
